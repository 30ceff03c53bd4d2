"""X-LoRA over any runner that takes adapters: a scaling pass, the classifier, then the real pass."""

from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.checks import check_batch
from pronk.backends.common.dots import dots
from pronk.backends.common.settings import Settings
from pronk.errors import UnsupportedError
from pronk.jit import Body, Call, Ptr, Team, Val, f32, i64, kernel, loop, minimum, select, shared_team
from pronk.model.adapters.xlora import XLora
from pronk.model.runner import Batch, Chunk, Pending, Runner

Floats = NDArray[np.float32]

SCALING_PASS = "scaling pass"  # as `Chunk.adapter`: the results wanted are those of the first pass

_ROWS_AT_ONCE = 8


@dataclass(eq=False)
class Freeze:
    """As `Chunk.adapter`, for one request: tokens after `position` take its scalings, and skip the scaling pass."""

    position: int
    scalings: dict[int, Floats] = field(default_factory=dict)  # for each of the request's sequences

    def prefix_key(self, end: int) -> Hashable:
        return None if end <= self.position else object()  # each sequence must compute that position itself


class XLoraRunner:
    """Each pass has its own KV cache: a page here is two of the inner runner's, `n_pages` apart."""

    def __init__(self, xlora: XLora, settings: Settings, make: Callable[[Settings], Runner]) -> None:
        self._xlora, self._team = xlora, shared_team(settings.threads)
        self._inner = make(replace(settings, n_passes=2, max_outputs=settings.max_tokens))
        if not (inner := self._inner.spec).adapts:
            raise UnsupportedError("this device cannot run X-LoRA")
        groups = tuple(replace(g, n_pages=g.n_pages // 2, page_bytes=2 * g.page_bytes) for g in inner.cache_groups)
        max_outputs = min(settings.max_outputs, inner.max_outputs)
        self.spec = replace(inner, cache_groups=groups, max_tokens=inner.max_outputs, max_outputs=max_outputs, depth=1)

    def submit(self, batch: Batch) -> Pending:
        check_batch(batch, self.spec)
        firsts = [self._scaling_chunk(chunk) for chunk in batch.chunks]
        scalings = np.empty((0, self._xlora.n_slots, len(self._xlora.names)), np.float32)
        if needed := [first for first in firsts if first.tokens]:
            scalings = classify(self._xlora, self._inner.submit(Batch(needed, want_hidden=True)).result(), self._team)
        parts = np.split(scalings, np.cumsum([len(first.tokens) for first in firsts]))
        chunks = [self._real_chunk(chunk, part) for chunk, part in zip(batch.chunks, parts, strict=False)]
        return self._inner.submit(replace(batch, chunks=chunks))

    def release(self, sequence: int) -> None:
        """Pages are the engine's to reuse."""

    def _scaling_chunk(self, chunk: Chunk) -> Chunk:
        """The chunk's first tokens, as many as need their own scalings."""
        count = 0 if chunk.adapter == SCALING_PASS else len(chunk.tokens)
        if isinstance(chunk.adapter, Freeze):
            count = max(0, min(count, chunk.adapter.position + 1 - chunk.start))
        tables = zip(chunk.pages, self.spec.cache_groups, strict=True)
        pages = [array("i", (np.array(table, np.int32) + group.n_pages).tobytes()) for table, group in tables]
        return self._as_scaling_pass(replace(chunk, tokens=chunk.tokens[:count], pages=pages, n_outputs=count))

    def _as_scaling_pass(self, chunk: Chunk) -> Chunk:
        if not self._xlora.scaling_pass_value:
            return replace(chunk, adapter=None)
        return replace(chunk, adapter=self._xlora.blend, scalings=self._xlora.scaling_pass_scalings(len(chunk.tokens)))

    def _real_chunk(self, chunk: Chunk, scalings: Floats) -> Chunk:
        if chunk.adapter == SCALING_PASS:
            return self._as_scaling_pass(chunk)
        if isinstance(freeze := chunk.adapter, Freeze):
            if chunk.start <= freeze.position < chunk.start + len(scalings):
                freeze.scalings[chunk.sequence] = scalings[-1].copy()
            if n_later := len(chunk.tokens) - len(scalings):
                scalings = np.concatenate([scalings, [freeze.scalings[chunk.sequence]] * n_later])
        return replace(chunk, adapter=self._xlora.blend, scalings=scalings)


def classify(xlora: XLora, hidden: Floats, team: Team) -> Floats:
    """From the scaling pass's hidden states to [tokens, slots, adapters]."""
    x = np.ascontiguousarray(hidden)
    for n, (weights, bias) in enumerate(xlora.layers, 1):
        out = np.empty((len(x), len(weights)), np.float32)
        layer = _dense(weights.shape[1], xlora.has_relu and n < len(xlora.layers))
        team.call(Call(layer, [weights, bias, len(weights), x, len(x), out], -(-len(weights) // _ROWS_AT_ONCE)))
        x = out
    return xlora.scalings(x)


@kernel(f32.ptr, f32.ptr, i64, f32.ptr, i64, f32.ptr)
def _dense(width: int, relu: bool) -> Body:
    """An item is a few of the weights' rows. NumPy's product would give a token other bits in another batch."""

    def body(item: Val, weights: Ptr, bias: Ptr, height: Val, x: Ptr, n_tokens: Val, out: Ptr) -> None:
        rows = [minimum(item * _ROWS_AT_ONCE + n, height - 1) for n in range(_ROWS_AT_ONCE)]
        with loop(0, n_tokens) as token:
            (products,) = dots([x + token * width], [weights + row * width for row in rows], width)
            for row, product in zip(rows, products, strict=True):
                y = product + bias[row]
                out[token * height + row] = select(y < 0.0, 0.0, y) if relu else y

    return body
