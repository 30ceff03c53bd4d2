"""A LoRA adapter as plain data, already fitted to one base model, and what a request chooses of them."""

import os
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pronk.errors import OptionError
from pronk.model.parts import Decoder, Linear, Site, rewrite

# In one blend. Back ends size their buffers by these.
MAX_BLEND_ADAPTERS = 128
MAX_BLEND_RANK = 16384  # summed over its adapters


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
    identity: bytes = field(default_factory=lambda: os.urandom(16), init=False)  # outlives it, in cache keys

    @cached_property
    def roles(self) -> frozenset[str]:
        return frozenset(role for role, _ in self.updates)

    @property
    def n_bytes(self) -> int:
        return sum(update.down.nbytes + update.up.nbytes for update in self.updates.values())

    @cached_property
    def rank(self) -> int:
        """The largest of any update."""
        return max(len(update.down) for update in self.updates.values())


@dataclass(frozen=True)
class Blend:
    """What `Chunk.adapter` holds. The adapters apply one after another, in this order."""

    adapters: tuple[Adapter, ...]
    weights: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.adapters) > MAX_BLEND_ADAPTERS or sum(each.rank for each in self.adapters) > MAX_BLEND_RANK:
            limits = f"{MAX_BLEND_ADAPTERS} adapters, with ranks that sum to {MAX_BLEND_RANK:,}"
            raise OptionError(f"one request can use at most {limits}", "adapter")

    def prefix_key(self, end: int) -> Hashable:
        return tuple(adapter.identity for adapter in self.adapters), self.weights


def adaptable(decoder: Decoder, roles: Collection[str]) -> Decoder:
    """The same weights, but with `Ops.low_rank` after each linear map of these roles."""
    return rewrite(decoder, Linear, lambda linear: replace(linear, adaptable=linear.role in roles))
