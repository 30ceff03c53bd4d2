"""Runners for successive ranges of layers, on any devices, as one Runner."""

from collections.abc import Sequence
from dataclasses import replace

from pronk.model.runner import Batch, CacheGroup, Pending, Runner, RunnerSpec


def chained_spec(specs: Sequence[RunnerSpec]) -> RunnerSpec:
    """A page number means the same page in every stage, so the cache is as large as the smallest."""
    groups = (
        CacheGroup(
            layers=tuple(layer for part in parts for layer in part.layers),
            window=parts[0].window,
            n_pages=min(part.n_pages for part in parts),
            page_bytes=sum(part.page_bytes for part in parts),
        )
        for parts in zip(*(spec.cache_groups for spec in specs), strict=True)
    )
    return replace(
        specs[0],
        context=min(spec.context for spec in specs),
        max_outputs=min(spec.max_outputs for spec in specs),
        cache_groups=tuple(groups),
        adapts=all(spec.adapts for spec in specs),
    )


class ChainRunner:
    def __init__(self, stages: Sequence[Runner]) -> None:
        self.stages, self.spec = stages, chained_spec([stage.spec for stage in stages])

    def submit(self, batch: Batch) -> Pending:
        for stage in self.stages[:-1]:
            batch = replace(batch, hidden=stage.submit(batch).result())
        return self.stages[-1].submit(batch)

    def release(self, sequence: int) -> None:
        for stage in self.stages:
            stage.release(sequence)
