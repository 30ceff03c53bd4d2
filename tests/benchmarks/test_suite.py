"""The benchmark command's bookkeeping, with made-up seconds."""

import json
import re
from dataclasses import asdict

from benchmarks.race import Race, measure
from benchmarks.suite import runner, table


def seconds(*values):
    return iter(values).__next__


def test_the_peer_runs_at_its_best_and_the_trial_is_not_counted():
    theirs = {"slow": seconds(9, 8), "fast": seconds(5, 2, 12, 9)}
    result = measure(Race("work", seconds(100, 1, 2, 3), "peer", theirs, "floor", seconds(1, 0.5, 1, 3)), rounds=3)
    assert (result.peer, result.ratio, result.share) == ("peer, fast", 3, 0.5)


def test_a_setting_is_not_dropped_for_running_cold_or_for_another_that_is_missing():
    theirs = {"cold": seconds(9, 2, 2), "warm": seconds(3), "absent": lambda: __import__("absent_peer")}
    result = measure(Race("work", seconds(1, 1), "peer", theirs), rounds=1)
    assert (result.peer, result.ratio) == ("peer, cold", 2)


def test_pronk_runs_alone_without_its_peer():
    result = measure(Race("work", seconds(1, 2), "peer", {"": lambda: __import__("absent_peer")}, tokens=50), rounds=1)
    assert table.row("name", result) == "| `name` | work | 25 tok/s | peer (needs absent_peer) |  |  |  | 1 |"


def test_the_report_names_the_worst_first_and_the_failures():
    results = {
        name: measure(Race("", seconds(2, 2), "", {"": seconds(n)}, rounds=1)) for name, n in [("a", 4), ("b", 1)]
    }
    report = table.report(results | {"c": "a | b"})
    assert report.endswith("Lowest ratios: `b` 0.50x, `a` 2.00x.\n\nFailed: `c`.")
    assert len({line.count("|") for line in report.splitlines() if "|" in line}) == 1


def test_saved_rows_are_not_run_again(tmp_path):
    names, result = [name for group in runner.GROUPS for name in group], measure(Race("", seconds(2, 2), rounds=1))
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z-]+/(api|cli|server)/\S+", name) for name in names)
    records = [[names[0], "failed once"], *([name, asdict(result)] for name in names)]
    (path := tmp_path / "results").write_text("".join(json.dumps(record) + "\n" for record in records))
    runner.run_rows(names, path, threads=1, rounds=None)
    assert runner.read_results(path) == dict.fromkeys(names, result)
