"""What the runners of whole and split models share: a contiguous cache for each sequence."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.checks import check_batch
from pronk.errors import ModelFileError
from pronk.model.runner import Batch, Chunk, Finished, RunnerSpec

Floats = NDArray[np.float32]

_MOST_TOKENS = 1 << 24  # the size is only declared, and the sampler's memory follows it


@dataclass(eq=False)
class Cache:
    """Its tensors may hold positions past `tokens`, as after a rejected draft. Those count for nothing."""

    long: bool
    tokens: list[int] = field(default_factory=list)
    tensors: dict[Any, Any] = field(default_factory=dict)  # [..., positions, head size]
    binding: Any = None


@dataclass(frozen=True)
class Work:
    """Tokens to add to a cache."""

    cache: Cache
    start: int
    tokens: list[int]
    wanted: slice  # of the tokens

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class GraphRunner(ABC):
    """The last cache to be released passes to the next sequence, so each turn of a chat computes only what is new."""

    def __init__(self, spec: RunnerSpec, last_graph: Path) -> None:
        if spec.vocab_size > _MOST_TOKENS:
            raise ModelFileError(f"{last_graph}: a vocabulary of {spec.vocab_size:,} is more than {_MOST_TOKENS:,}")
        self.spec, self._last_graph = spec, last_graph
        self._caches: dict[int, Cache] = {}
        self._released: list[Cache] = []

    def submit(self, batch: Batch) -> Finished:
        _, n_outputs = check_batch(batch, self.spec)
        width = self.spec.width if batch.want_hidden else self.spec.vocab_size
        works = [work for chunk in batch.chunks for work in self._plan(chunk)]
        rows = self._run(works, batch.want_hidden) if works else []
        if sum(map(len, rows)) != n_outputs or any(part.shape[1:] != (width,) for part in rows):  # kernels trust them
            shapes = " and ".join(str(list(part.shape)) for part in rows[:3])
            raise ModelFileError(f"{self._last_graph}: gave {shapes}; expected {n_outputs} rows of {width}")
        for work in works:
            work.cache.tokens += work.tokens[: work.wanted.stop]
        if len(rows) == 1:
            return Finished(np.ascontiguousarray(rows[0]))
        return Finished(np.concatenate([np.empty((0, width), np.float32), *rows]))

    def release(self, sequence: int) -> None:
        if cache := self._caches.pop(sequence, None):
            self._released = [cache]

    @abstractmethod
    def _run(self, works: list[Work], want_hidden: bool) -> list[Floats]:
        """The wanted rows, in order."""

    def _plan(self, chunk: Chunk) -> Iterator[Work]:
        if chunk.sequence not in self._caches:
            self._caches[chunk.sequence] = self._released.pop() if self._released else Cache(chunk.long)
        cache, start, tokens = self._caches[chunk.sequence], chunk.start, list(chunk.tokens)
        if cache.long != chunk.long:
            cache.tokens, cache.long = [], chunk.long
        if start > len(cache.tokens):
            raise ValueError(f"a chunk starts at {start}, but its sequence has {len(cache.tokens)} positions")
        end, first_wanted = start + len(tokens), start + len(tokens) - chunk.n_outputs
        while start < min(first_wanted, len(cache.tokens)) and cache.tokens[start] == tokens[start - chunk.start]:
            start += 1
        if start < end:
            del cache.tokens[start:]
            # A LongRoPE graph chooses its frequencies by the length so far, which filler takes past the threshold.
            filler = [0] * ((self.spec.short_context or 0) + 1 - end) if chunk.long else []
            yield Work(cache, start, tokens[start - chunk.start :] + filler, slice(first_wanted - start, end - start))
