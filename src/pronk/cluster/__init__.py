"""One model over the machines of a Ray cluster: replicas for more requests, and stages for more layers.

with load_cluster("model.gguf", address="auto", replicas=4, stages=2) as model:
    model.generate("Once upon a time")
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from pronk.api.options import LoadOptions
from pronk.cluster.session import LOCAL, connect

if TYPE_CHECKING:
    from pronk.cluster.model import ClusterModel


@contextmanager
def load_cluster(
    source: str | Path,
    *,
    address: str = LOCAL,
    replicas: int = 1,
    stages: int = 1,
    stall_seconds: int = 120,
    **options: Unpack[LoadOptions],
) -> Iterator[ClusterModel]:
    """`pronk.load`, onto `replicas` times `stages` workers. The options hold for each worker.

    `address` is HOST:PORT, "auto" for the cluster that this machine is part of, or "local" to start one on loopback.
    If this process has joined a cluster already, that one is used.

    A replica restarts if one of its workers does not answer, or one of its steps does not end, for `stall_seconds`.
    """
    from pronk.cluster.plan import Plan

    plan = Plan.checked(source, replicas, stages, stall_seconds, options)
    with connect(address):
        from pronk.cluster.model import ClusterModel
        from pronk.cluster.slots import reserve

        with reserve(plan) as slots, ClusterModel(plan, slots) as model:
            yield model
