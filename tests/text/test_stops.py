import random

import pytest

from pronk.errors import OptionError
from pronk.text.stops import StopFilter


@pytest.mark.parametrize(
    ("pieces", "stop", "shown", "matched"),
    [
        ([" Alice", "!"], "Alice:", [" ", "Alice!", ""], None),
        (["?\n"], "\n", ["?", ""], "\n"),
        (["a", "EN", "Db", "c"], "END", ["a", "", "", "", ""], "END"),
        (["a", "EN"], "END", ["a", "", "EN"], None),
        (["a"], "", ["a", ""], None),
    ],
)
def test_text_is_held_only_while_it_may_be_a_stop(pieces, stop, shown, matched):
    stops = StopFilter([stop])
    assert [*map(stops.push, pieces), stops.flush()] == shown
    assert stops.matched == matched


def test_any_cutting_agrees_with_a_plain_search():
    rng = random.Random(0)
    for _ in range(2000):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 6))) for _ in range(rng.randint(1, 5))]
        pieces = ["".join(rng.choices("abc", k=rng.randrange(5))) for _ in range(8)]
        text = "".join(pieces)
        ends = [(text.index(stop) + len(stop), text.index(stop), stop) for stop in stops if stop in text]
        _, start, first = min(ends, default=(0, len(text), None))
        stream = StopFilter(stops)
        assert "".join(map(stream.push, pieces)) + stream.flush() == text[:start]
        assert stream.matched == first


def test_huge_stops_are_refused():
    with pytest.raises(OptionError, match="100,000"):
        StopFilter(["x" * 100_001])
