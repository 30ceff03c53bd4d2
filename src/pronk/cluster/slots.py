"""Reserve room on the cluster for every worker, and start workers in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RaySystemError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pronk.cluster.plan import Plan
from pronk.cluster.session import ClusterError

_RESERVE_SECONDS = 5


class WorkerLostError(ClusterError):
    """A worker's process or node died, or it hung. Its KV cache is gone."""


@dataclass(frozen=True)
class Slot:
    """One worker's cores. They stay reserved when it dies, and Ray moves them if their node does."""

    group: PlacementGroup
    index: int
    threads: int
    gpus: int

    def start(self, kind: type) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self.group, self.index)
        options = {"num_cpus": 1, "num_gpus": self.gpus, "enable_task_events": False}  # a record of every step is slow
        actor = ray.remote(concurrency_groups={"pulse": 1})(kind)  # type: ignore[call-overload]
        return actor.options(scheduling_strategy=strategy, **options).remote()


@contextmanager
def reserve(plan: Plan) -> Iterator[list[Slot]]:
    count, gpus = plan.replicas * plan.stages, int(plan.needs_gpu)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    cores = [int(node.get("CPU", 0)) for node in nodes]
    cores_by_card = [int(node.get("CPU", 0) // node["GPU"]) for node in nodes if node.get("GPU")]
    share = max(1, min(cores_by_card, default=1)) if gpus else even_share(cores, count)
    threads = plan.options.get("threads") or share

    def shortage() -> ClusterError:
        free, needs = ray.available_resources(), f"{threads} CPUs" + " and a GPU" * gpus
        has = f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs free on {len(nodes)} nodes"
        return ClusterError(
            f"too few resources: {count} workers need {needs} each, but the cluster has {has}; "
            "ask for fewer replicas, stages or threads"
        )

    fitting = (min(node.get("CPU", 0) // threads, node.get("GPU", 0) if gpus else count) for node in nodes)
    if sum(fitting) < count:  # told at once, without waiting for Ray
        raise shortage()
    group = placement_group([{"CPU": threads} | ({"GPU": 1} if gpus else {})] * count, strategy="SPREAD")
    try:
        if not group.wait(_RESERVE_SECONDS):
            raise shortage()
        yield [Slot(group, index, threads, gpus) for index in range(count)]
    finally:
        remove_placement_group(group)


def even_share(cores: list[int], count: int) -> int:
    """The most threads that each of `count` workers can have, on nodes with these numbers of cores."""
    fitting = (n for n in range(1, max(cores, default=0) + 1) if sum(each // n for each in cores) >= count)
    return max(fitting, default=1)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raises what a worker raised, without Ray's wrapping; or `WorkerLostError`."""
    try:
        yield
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if not isinstance(cause, RayError):
            raise cause from None
        summary = " ".join(str(cause).split())[:300]
        if isinstance(cause, RaySystemError):  # such as a message that the worker cannot unpickle
            raise ClusterError(f"Ray failed: {summary}") from None
        raise WorkerLostError(f"a worker was lost: {summary}") from None
