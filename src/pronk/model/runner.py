"""The seam between the engine and the back ends: a flat batch of tokens over a paged KV cache."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 32  # positions


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a page table. A page id is below `n_pages` and means nothing in another group."""

    layers: tuple[int, ...]
    window: int | None  # pages wholly before the window are never read, so they may be freed
    n_pages: int
    page_bytes: int


@dataclass(frozen=True)
class RunnerSpec:
    """All that the engine knows of a model."""

    vocab_size: int
    width: int
    context: int  # the most positions in one sequence
    max_tokens: int  # in one batch
    max_outputs: int  # rows that one batch may ask for
    cache_groups: tuple[CacheGroup, ...]  # empty if the runner keeps a contiguous cache for each sequence
    depth: int = 1  # batches of disjoint sequences that may be in flight
    short_context: int | None = None  # LongRoPE: a request longer than this runs wholly with `Chunk.long`
    adapts: bool = False  # it honours `Chunk.adapter`


@runtime_checkable
class Keyed(Protocol):
    """A `Chunk.adapter` that gives the prefix cache something to hold in its place."""

    def prefix_key(self, end: int) -> Hashable:
        """Equal keys mean that equal tokens before position `end` leave equal values in the cache."""


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. Whatever was cached at `start` or later is replaced."""

    sequence: int  # names a contiguous cache; paged runners ignore it
    tokens: Sequence[int]
    start: int  # the position of the first token
    # For each cache group, array("i"): entry n is the page of positions n * PAGE_SIZE onwards. It reaches the
    # chunk's last token; entries before the window may be stale.
    pages: Sequence[array[int]]
    n_outputs: int  # results are wanted for this many of the last tokens
    long: bool = False
    adapter: Hashable = None  # a `Blend`, or None for the base model; it is part of the prefix key
    scalings: NDArray[np.float32] | None = None  # X-LoRA: [tokens, slots, adapters], in place of the blend's weights


class Cut(NamedTuple):
    """A draw that looks only at a row's greatest logits, as they are. Temperature 0 takes the first greatest."""

    temperature: float
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float


@dataclass(slots=True)
class Batch:
    """One step. In each layer, every chunk's keys are cached before any chunk attends."""

    chunks: Sequence[Chunk]
    want_hidden: bool = False  # the final normed hidden states instead of logits
    hidden: NDArray[np.float32] | None = None  # [tokens, width], for a runner that starts past the first layer
    cuts: Sequence[Cut] | None = None  # one for each chunk; a GPU may then change logits that these cannot reach


class Pending(Protocol):
    def result(self) -> NDArray[np.float32]:
        """The wanted rows in chunk order, [outputs, vocab or width]; or [tokens, width] short of the last layer.

        Rows are contiguous but may be spaced apart. The caller may change them, until the next `submit`.
        """


@dataclass(slots=True)
class Finished:
    """The `Pending` of a runner that computes inside `submit`."""

    rows: NDArray[np.float32]

    def result(self) -> NDArray[np.float32]:
        return self.rows


class Runner(Protocol):
    """Runs a range of a model's layers. One thread calls it at a time."""

    @property
    def spec(self) -> RunnerSpec: ...

    def submit(self, batch: Batch) -> Pending:
        """If this is interrupted, the chunks' positions hold rubbish and everything else is unharmed."""

    def release(self, sequence: int) -> None:
        """Drop a sequence's contiguous cache, if the runner keeps such."""
