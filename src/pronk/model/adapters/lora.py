"""A LoRA adapter as plain data, already fitted to one base model, and what a request chooses of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pronk.model.parts import Decoder, Linear, Site, rewrite


@dataclass(frozen=True, eq=False)
class LowRank:
    """One adapter's change to one linear map. At weight w, the map's result y becomes

    y + w * (x @ down.T @ up + stretch * (y - bias))

    Every scale is already in `up`. For the embedding, x is the token, one-hot. The arrays are contiguous.
    """

    down: NDArray[np.float32]  # [rank, in]
    up: NDArray[np.float32]  # [rank, out]
    stretch: NDArray[np.float32] | None = None  # [out]; DoRA only
    slot: int = 0  # which of a token's `Chunk.scalings` is w


@dataclass(frozen=True, eq=False)
class Adapter:
    """It never changes, so a back end may keep a copy for as long as the object lives."""

    updates: Mapping[Site, LowRank]

    @cached_property
    def roles(self) -> frozenset[str]:
        return frozenset(role for role, _ in self.updates)


@dataclass(frozen=True)
class Blend:
    """What `Chunk.adapter` holds. The adapters apply one after another, in this order."""

    adapters: tuple[Adapter, ...]
    weights: tuple[float, ...]


def adaptable(decoder: Decoder, roles: Collection[str]) -> Decoder:
    """The same weights, but with `Ops.low_rank` after each linear map of these roles."""
    return rewrite(decoder, Linear, lambda linear: replace(linear, adaptable=linear.role in roles))
