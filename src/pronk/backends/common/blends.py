"""Which rows of a batch use which adapters: all that a back end needs for `Ops.low_rank`."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pronk.model.adapters.lora import Adapter, Blend
from pronk.model.runner import Batch


@dataclass
class RowGroup:
    """Rows with the same adapters. No row is in two groups, and the base model's rows are in none."""

    adapters: tuple[Adapter, ...]
    rows: list[int] = field(default_factory=list)
    weights: list[NDArray[np.float32]] = field(default_factory=list)  # for each row, [slots, adapters]


def adapted_roles(batch: Batch) -> frozenset[str]:
    """Run `adaptable(decoder, these)`, or more roles than these. If there are none, run the plain decoder."""
    roles: frozenset[str] = frozenset()
    for chunk in batch.chunks:
        if isinstance(chunk.adapter, Blend):
            roles = roles.union(*(adapter.roles for adapter in chunk.adapter.adapters))
    return roles


def group_rows(batch: Batch, kept: bool) -> list[RowGroup]:
    """Rows are numbered as they are before `Ops.keep_outputs`, or after it if `kept`."""
    groups: dict[tuple[Adapter, ...], RowGroup] = {}
    top = 0
    for chunk in batch.chunks:
        count, blend = chunk.n_outputs if kept else len(chunk.tokens), chunk.adapter
        if count and isinstance(blend, Blend):
            group = groups.setdefault(blend.adapters, RowGroup(blend.adapters))
            group.rows += range(top, top + count)
            if chunk.scalings is None:
                group.weights += [np.array([blend.weights], np.float32)] * count
            else:
                group.weights += list(chunk.scalings[-count:])
        top += count
    return list(groups.values())
