import asyncio
from dataclasses import dataclass, field
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pronk.cluster import fleet, replica
from pronk.cluster.loop import Loop
from pronk.cluster.pipeline import split_layers
from pronk.cluster.plan import Plan
from pronk.cluster.routing import Prefixes, choose, prefix_keys
from pronk.cluster.session import ClusterError
from pronk.cluster.slots import WorkerLostError, even_share
from pronk.engine.request import Request
from pronk.errors import CancelledError


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=4, max_size=9), st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_no_split_leaves_the_fullest_worker_emptier(sizes, memories):
    def fullest(cuts):
        return max(sum(sizes[a:b]) / memory for (a, b), memory in zip(pairwise(cuts), memories, strict=True))

    ranges = split_layers(sizes, memories)
    assert all(ranges) and [layer for layers in ranges for layer in layers] == list(range(len(sizes)))
    every = ([0, *cuts, len(sizes)] for cuts in combinations(range(1, len(sizes)), len(memories) - 1))
    assert fullest([0, *(layers.stop for layers in ranges)]) == min(map(fullest, every))


@pytest.mark.parametrize(("cores", "count", "threads"), [([16], 2, 8), ([6, 6], 3, 3), ([32, 4], 2, 16), ([2], 5, 1)])
def test_workers_share_the_cores_but_none_spans_nodes(cores, count, threads):
    assert even_share(cores, count) == threads


@dataclass(eq=False)
class Replica:
    load: int
    prefixes: Prefixes = field(default_factory=lambda: Prefixes(4))


def test_the_longest_prefix_wins_until_its_replica_is_overloaded():
    idle, short, long = replicas = [Replica(0), Replica(1), Replica(2)]
    short.prefixes.add(prefix_keys(range(40), None))
    long.prefixes.add(prefix_keys(range(70), None))
    assert choose(replicas, prefix_keys(range(100), None)) is long
    assert choose(replicas, prefix_keys(range(1, 100), None)) is idle
    assert choose(replicas, prefix_keys(range(100), "an adapter")) is idle
    long.load = 3
    assert choose(replicas, prefix_keys(range(100), None)) is short


def test_tails_are_forgotten_first():
    prefixes, old, new = Prefixes(4), prefix_keys(range(96), None), prefix_keys(range(1, 65), None)
    prefixes.add(old)
    prefixes.add(new)
    assert (prefixes.n_held(old), prefixes.n_held(new)) == (2, 2)


def test_paths_are_anchored_but_the_template_is_left_to_the_front(tmp_path, monkeypatch):
    (tmp_path / "llama2").mkdir()
    monkeypatch.chdir(tmp_path)
    plan = Plan.checked("llama2", 1, 1, 120, {"template": "llama2", "merge": [("llama2", 0.5), "some/hub-id"]})
    assert (plan.source, plan.template) == (tmp_path / "llama2", "llama2")
    assert plan.options["merge"] == [(tmp_path / "llama2", 0.5), "some/hub-id"]


def test_work_that_starts_while_the_loop_closes_still_ends():
    async def linger():
        try:
            await asyncio.Event().wait()
        finally:  # the loop has listed the tasks to cancel, and has yet to stop
            late.append(loop.start(asyncio.Event().wait()))

    loop, late = Loop(), []
    early = loop.start(linger())
    loop.run(asyncio.sleep(0))
    loop.close()
    assert early.cancelled() and late[0].cancelled()
    with pytest.raises(CancelledError, match="closed"):
        loop.run(asyncio.sleep(0))


def test_a_request_that_reaches_a_replica_just_after_it_stopped_is_turned_away():
    async def arrive_late():
        stopped = replica.Replica(Plan.checked("model", 1, 1, 120, {}), [])
        stopped.stop()
        await asyncio.wait_for(stopped.answer(Request([1]), print, bool), 30)

    with pytest.raises(WorkerLostError):
        asyncio.run(arrive_late())


def test_requests_do_not_wait_for_ever_on_a_restart_that_never_ends(monkeypatch):
    monkeypatch.setattr(fleet, "START_SECONDS", 0)
    restarting = fleet.Fleet(Plan.checked("model", 1, 1, 1, {}), [None])
    with pytest.raises(ClusterError, match="none has restarted within 1 s"):
        asyncio.run(restarting.run(replica.Replica.describe))
