import pytest

from pronk.engine.lookup import PromptLookup

SOURCE = [*range(100, 110), 7, *range(110, 120), 7, *range(120, 160)]


def guesses_after(reply):
    lookup = PromptLookup(tokens := [*SOURCE, 1])
    for token in reply:
        tokens.append(token)
        matches = lookup.follow()
    return [token for token, _ in lookup.guesses(3)] if matches else None


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ([100], None),
        ([100, 101], [102, 103, 104]),
        ([100, 101, 9], None),
        ([*range(100, 110), 8], [110, 111, 112]),
        ([*range(100, 110), 8, 9], None),
        ([*range(100, 110), 8, 9, 112], [113, 114, 115]),
        ([*range(100, 110), 8, *range(110, 119)], [119, 8, 120]),
        ([5, 6, 5, 6], [5, 6, 5]),
    ],
    ids=["too short", "a match", "a miss", "an edit", "two edits", "picked up nearby", "the edit again", "a cycle"],
)
def test_guesses(reply, expected):
    assert guesses_after(reply) == expected
