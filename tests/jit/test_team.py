import gc
import multiprocessing
import sys
import threading

import numpy as np
import pytest

from pronk import Error
from pronk.jit import Call, Plan, Slot, Team, current_isa, i64, kernel, shared_team, walk
from pronk.jit.cores import linux_cores


@kernel(i64.ptr, i64.ptr, i64)
def add_mirrored():
    def body(item, source, target, count):
        target[item] += source[count - 1 - item] % 1000003

    return body


@kernel(i64.ptr, i64)
def store():
    def body(_, target, value):
        target[0] = value

    return body


def chained_sums(team, n_calls):
    """Every item reads what another thread probably wrote in the call before."""
    got = np.arange(74).reshape(2, 37)
    want = got.copy()
    team.run(Plan([Call(add_mirrored(), [got[n % 2], got[1 - n % 2], 37], 37) for n in range(n_calls)]))
    for n in range(n_calls):
        want[1 - n % 2] += want[n % 2, ::-1] % 1000003
    assert np.array_equal(got, want)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_item_runs_once_and_after_the_calls_before_it(threads):
    team = Team(threads)
    for n_calls in (0, 1, 50, walk.MOST_RECORDS + 9):
        chained_sums(team, n_calls)


def test_a_kernel_can_set_the_count_of_a_later_call():
    count, wanted, ones, total = Slot(), Slot(), np.ones(9, np.int64), np.zeros(9, np.int64)
    plan = Plan([Call(store(), [count.pointer, wanted]), Call(add_mirrored(), [ones, total, 9], count, items_each=2)])
    for wanted.value in (4, 0, 1):
        shared_team(2).run(plan)
    assert total.tolist() == [2, 2, 1, 1, 1, 1, 1, 1, 0]


def test_helpers_end_with_their_team():
    before, team = set(threading.enumerate()), Team(3)
    chained_sums(team, 5)
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 2
    del team
    gc.collect()
    for helper in helpers:
        helper.join(30)
        assert not helper.is_alive()


def test_a_helper_may_be_the_one_that_drops_its_team():
    """As when the collector happens to run on it. Here it is just about to sleep."""
    teams, before, is_idle = [], set(threading.enumerate()), threading.Event()

    def drop_team(frame, event, function):
        if event == "c_call" and function.__name__ == "acquire" and is_idle.is_set():
            teams.clear()

    threading.setprofile(drop_team)
    try:
        teams.append(Team(2))
        chained_sums(teams[0], 5)
    finally:
        threading.setprofile(None)
    (helper,) = set(threading.enumerate()) - before
    team = teams[0]
    is_idle.set()
    team._wake()
    del team
    helper.join(10)
    assert not helper.is_alive()


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_team_works_in_a_forked_child():
    team = shared_team(2)
    chained_sums(team, 50)
    child = multiprocessing.get_context("fork").Process(target=chained_sums, args=(team, 50))
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({"cpu.max": "400000 100000"}, range(8), 4),
        ({"cpu.max": "max 100000"}, [2, 3], 2),
        ({"cpu.max": "50000 100000"}, range(8), 1),
        ({"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, range(8), 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, range(8), 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, range(16), 8),
    ],
)
def test_threads_default_to_the_physical_cores_within_the_quota(tmp_path, files, allowed, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": "0::/a/b"}
    files |= {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert linux_cores(set(allowed), tmp_path) == expected


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("PRONK_ISA", "mmx")
    with pytest.raises(Error, match=r"PRONK_ISA is 'mmx', but this processor runs .*portable"):
        current_isa()
