"""Run a folder in llama.onnx's layout: an embedding, a graph for each layer, a norm and a head."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.backends.onnx.facts import Facts
from pronk.backends.onnx.layout import LAYER, LAYER_INPUTS, LAYER_OUTPUTS, Layout
from pronk.backends.onnx.outline import Outline, dtype_of, read_outline, shape_of
from pronk.backends.onnx.pool import LOADING_COPIES, Call, Pool, open_graph
from pronk.backends.onnx.runner import Floats, GraphRunner, Work
from pronk.backends.onnx.session import Runtime
from pronk.errors import ModelFileError
from pronk.model.runner import RunnerSpec

_PASTS = LAYER_INPUTS[3:]
_NORM, _HEAD = -2, -1
_STEP_TOKENS, _STEP_OUTPUTS = 128, 16
_PROCESS_BYTES = 190_000_000  # Python, its libraries, the sampler's compiler and the sessions
_BYTES_PER_PIECE = 600  # of the tokenizer


class Parts:
    """The graphs' outlines, and the sizes that they declare."""

    def __init__(self, layout: Layout, facts: Facts) -> None:
        self.outlines = [read_outline(path) for path in layout.graphs]
        embed, *layers, norm, head = self.outlines
        if len(layers) < (facts.n_layers or 0):
            missing = embed.path.with_name(LAYER.format(len(layers)))
            raise ModelFileError(f"{missing}: missing; config.json expects {facts.n_layers} layers")
        embed.expect(["input"], ["embed"])
        for layer in layers:
            layer.expect(LAYER_INPUTS, LAYER_OUTPUTS)
            if dtype_of(layer.inputs["attn_mask"]).kind != "f":
                raise ModelFileError(f"{layer.path}: input 'attn_mask' is added to the scores, so it should be a float")
        for graph in (norm, head):
            graph.expect(["input"], ["output"])
        self.n_layers = len(layers)
        self.dtypes = [{name: dtype_of(value) for name, value in each.inputs.items()} for each in self.outlines]
        table = max((weight.shape for weight in embed.weights.values()), key=prod, default=(0,))
        self.vocab_size = _size(head, [*shape_of(head.outputs["output"])[-1:], table[0]], "the vocabulary's size")
        self.width = _size(embed, [*shape_of(embed.outputs["embed"])[-1:], table[-1]], "the width")
        self.empty_pasts = [self._empty_past(layer) for layer in layers]
        self.empty_past = self.empty_pasts[0]

    def _empty_past(self, layer: Outline) -> NDArray[Any]:
        _, n_heads, _, head_size = (shape_of(past := layer.inputs[_PASTS[0]]) + [0] * 4)[:4]
        n_heads = _size(layer, [n_heads], f"the number of heads, as axis 1 of {_PASTS[0]}")
        return np.zeros((1, n_heads, 0, head_size or self.width // n_heads), dtype_of(past))


def _size(graph: Outline, candidates: list[int], what: str) -> int:
    if not any(candidates):
        raise ModelFileError(f"{graph.path}: expected it to declare {what}")
    return next(size for size in candidates if size)


class SplitRunner(GraphRunner):
    """A step goes graph by graph through all its chunks, so that each graph is loaded once for the whole batch."""

    def __init__(self, layout: Layout, facts: Facts, runtime: Runtime, context: int, memory_limit: int | None) -> None:
        self._parts = parts = Parts(layout, facts)
        short_context = facts.short_context if context > (facts.short_context or 0) else None
        sizes = parts.vocab_size, parts.width, context, max(_STEP_TOKENS, (short_context or 0) + 1), _STEP_OUTPUTS
        super().__init__(RunnerSpec(*sizes, cache_groups=(), short_context=short_context), layout.graphs[-1])
        self._position_bytes = sum(2 * past.itemsize * past.shape[1] * past.shape[3] for past in parts.empty_pasts)
        other_bytes = _PROCESS_BYTES + _BYTES_PER_PIECE * parts.vocab_size
        self._most_step_bytes = 0
        self.pool: Pool | None = None
        if memory_limit is not None and memory_limit < other_bytes + self._unpooled_bytes():
            self.pool = Pool(parts.outlines, runtime, memory_limit, other_bytes)
        else:
            self._calls = [open_graph(path, runtime, runtime.options(takes_turns=True)) for path in layout.graphs]

    def _unpooled_bytes(self) -> int:
        """Ordinary sessions, which are faster, with a cache of the full context. They widen float16 weights."""
        sizes = [
            sum(weight.n_bytes * (2 if weight.dtype == np.float16 else 1) for weight in outline.weights.values())
            for outline in self._parts.outlines
        ]
        scratch = self._parts.n_layers * self._step_bytes(self.spec.max_tokens, self.spec.context)
        return sum(sizes) + LOADING_COPIES * max(sizes) + self.spec.context * self._position_bytes + scratch

    def _step_bytes(self, n_tokens: int, n_positions: int) -> int:
        """A generous guess at one layer's activations: its scores, repeated keys and values, and inner rows."""
        n_heads: int = -(-self.spec.width // self._parts.empty_past.shape[3])
        return 4 * (3 * n_heads * n_tokens * n_positions + (4 * n_positions + 24 * n_tokens) * self.spec.width)

    def _run(self, works: list[Work], want_hidden: bool) -> list[Floats]:
        if self.pool:
            ends = {cache: len(cache.tokens) for cache in [*self._caches.values(), *self._released]}
            ends |= {work.cache: work.end for work in works}
            step = max(self._step_bytes(len(work.tokens), work.end) for work in works)
            self._most_step_bytes = max(self._most_step_bytes, step)  # ONNX Runtime's arena never shrinks
            self.pool.make_room(sum(ends.values()) * self._position_bytes + self._most_step_bytes)
        embed = self._open(0)
        states = [embed({"input": np.array([work.tokens])}, ["embed"])[0] for work in works]
        layer_inputs = [self._mask_and_positions(work) for work in works]
        for layer, empty in enumerate(self._parts.empty_pasts):
            call = self._open(1 + layer)
            for index, work in enumerate(works):
                pasts = [past[:, :, : work.start] for past in work.cache.tensors.get(layer, (empty, empty))]
                inputs = dict(zip(LAYER_INPUTS, [states[index], *layer_inputs[index], *pasts], strict=True))
                states[index], *work.cache.tensors[layer] = call(inputs, LAYER_OUTPUTS)
            del call  # before the next graph loads
        rows = np.concatenate([state[:, work.wanted] for state, work in zip(states, works, strict=True)], axis=1)
        if not rows.size:
            return []
        for index in (_NORM,) if want_hidden else (_NORM, _HEAD):
            (rows,) = self._open(index)({"input": rows}, ["output"])
        return [np.asarray(rows[0], np.float32)]

    def _mask_and_positions(self, work: Work) -> tuple[NDArray[Any], NDArray[Any]]:
        positions, dtype = np.arange(work.start, work.end), self._parts.dtypes[1]["attn_mask"]
        hidden = np.arange(work.end) > positions[:, None]
        return np.where(hidden, np.finfo(dtype).min, dtype.type(0))[None, None], positions[None]

    def _open(self, index: int) -> Call:
        call, dtypes = self.pool.open(index) if self.pool else self._calls[index], self._parts.dtypes[index]
        # ONNX Runtime reads and returns these arrays in place, so only a rewind copies a past.
        return lambda inputs, outputs: call({n: np.ascontiguousarray(x, dtypes[n]) for n, x in inputs.items()}, outputs)
