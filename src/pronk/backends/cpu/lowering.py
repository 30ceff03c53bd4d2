"""Turn recorded operations into kernel calls.

Three fusions matter. A norm, an activation or a gather is done while a product's input is quantized; products of
the same value share that input; and a residual is added as a product's result is stored.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.graph import Graph, Node
from pronk.backends.cpu.adapters import AdapterInputs
from pronk.backends.cpu.buffers import Buffer, CallList, Pool
from pronk.backends.cpu.cache import LayerCache
from pronk.backends.cpu.kernels import attention, experts, low_rank, pages, rope, rowwise
from pronk.backends.cpu.kernels.attention_span import summary_floats
from pronk.backends.cpu.kernels.embed import embed
from pronk.backends.cpu.kernels.inputs import Input, input_bytes
from pronk.backends.cpu.kernels.matmul import GROUP_WORDS, input_for, matmul
from pronk.backends.cpu.kernels.running_mean import running_mean
from pronk.backends.cpu.kernels.schedule import MAX_PARTIALS
from pronk.backends.cpu.kernels.unpack import ITEM_ROWS
from pronk.backends.cpu.step import Rows, StepInputs
from pronk.backends.cpu.weights import Weights, vectors
from pronk.jit import Call, Slot
from pronk.model.adapters.lora import MAX_BLEND_RANK
from pronk.model.parts import Linear, Norm

_PRODUCTS = ("linear", "expert_linear")


@dataclass(frozen=True)
class Workspace:
    """What the stretches of one runner share."""

    step: StepInputs
    weights: Weights
    caches: dict[int, LayerCache]
    pool: Pool
    adapters: AdapterInputs
    watched: dict[Norm, Buffer]  # norms whose results are also written here


@dataclass(frozen=True)
class _Recipe:
    """A row-wise operation that has not been given a place to write yet."""

    step: rowwise.Step
    x: Buffer
    rows: Rows
    y: Buffer | None = None
    gain: NDArray[np.float32] | None = None
    bias: NDArray[np.float32] | None = None
    sources: NDArray[np.int32] | None = None
    parts: int = 1


@dataclass(frozen=True)
class _Routing:
    tokens: Rows
    copies: Rows
    top_k: int
    sources: NDArray[np.int32]
    places: NDArray[np.int32]
    weights: NDArray[np.float32]


def lower(graph: Graph, space: Workspace, x: Buffer, out: Buffer) -> list[Call]:
    """The calls that compute `graph` from `x` into `out`, which may be the same buffer."""
    space.pool.recycle()
    return _Lowering(graph, space, x, out).run()


class _Lowering:
    """Has a method for each operation, named after it."""

    def __init__(self, graph: Graph, space: Workspace, x: Buffer, out: Buffer) -> None:
        self._graph, self._out = graph, out
        self._step, self._weights, self._caches, self._pool = space.step, space.weights, space.caches, space.pool
        self._adapters, self._watched = space.adapters, space.watched
        self._calls = CallList()
        self._buffers: dict[Node, Buffer] = {graph.input: x}
        self._recipes: dict[Node, _Recipe] = {}
        self._routings: dict[Node, _Routing] = {}
        self._inputs: dict[tuple[Node, Input], NDArray[np.uint8]] = {}

    def run(self) -> list[Call]:
        self._graph.visit(self, "CPU")
        return self._calls.calls

    def _place(self, node: Node, rows: Rows, over: Node | None = None) -> Buffer:
        """Where `node` is written: over an operand, if that is offered and nothing reads it later."""
        last = self._graph.nodes[-1]
        if node is last or (last.op == "low_rank" and node is last.inputs[0]):
            buffer = self._out
        elif over and over.uses[-1] is node:
            buffer = self._buffers[over]
        else:
            buffer = self._pool.buffer(rows, node.width)
        self._buffers[node] = buffer
        return buffer

    # Row-wise operations

    def _offer(self, node: Node, recipe: _Recipe, over: Node | None = None) -> None:
        if node.feeds_only(*_PRODUCTS) and recipe.parts == 1 and not over:
            self._recipes[node] = recipe
        else:
            self._cook(recipe, node.width, self._place(node, recipe.rows, over).memory, None)

    def _cook(self, recipe: _Recipe, width: int, out: NDArray[Any], form: Input | None) -> None:
        kernel = rowwise.rowwise(recipe.step, width // recipe.parts, recipe.parts, recipe.sources is not None, form)
        operands = [recipe.x.memory, recipe.y.memory if recipe.y else None, recipe.gain, recipe.bias, recipe.sources]
        args = [*operands, recipe.x.stride, out, recipe.rows.capacity]
        self._calls.add(Call(kernel, args, recipe.rows.count, recipe.parts), [out])

    def _recipe(self, node: Node, step: rowwise.Step, **more: Any) -> _Recipe:
        x, *y = (self._buffers[source] for source in node.inputs)
        return _Recipe(step, x, x.rows, y[0] if y else None, **more)

    def _norm(self, node: Node) -> None:
        (norm,) = node.settings
        step, parts = rowwise.Normalise(norm.eps, norm.centred, bool(norm.bias)), node.width // norm.gain.n_columns
        recipe = self._recipe(node, step, gain=vectors([norm.gain]), bias=vectors([norm.bias]), parts=parts)
        if norm in self._watched:
            self._cook(recipe, node.width, self._watched[norm].memory, None)
        self._offer(node, recipe)

    def _activate(self, node: Node) -> None:
        self._offer(node, self._recipe(node, rowwise.Activate(node.settings[0], gated=len(node.inputs) == 2)))

    def _softcap(self, node: Node) -> None:
        self._offer(node, self._recipe(node, rowwise.Softcap(*node.settings)), over=node.inputs[0])

    def _add(self, node: Node) -> None:
        x, y = node.inputs
        if y in self._buffers:
            self._offer(node, self._recipe(node, rowwise.Add()), over=x)
        else:
            addend = self._buffers[x]
            self._multiply(y, self._place(node, addend.rows, over=x), addend)

    def _keep_outputs(self, node: Node) -> None:
        x = self._buffers[node.inputs[0]]
        self._offer(node, _Recipe(rowwise.Copy(), x, self._step.output_rows, sources=self._step.outputs))

    # Products

    def _linear(self, node: Node) -> None:
        if not (len(node.uses) == 1 and node.uses[0].op == "add" and node.uses[0].inputs[1] is node):
            self._multiply(node, self._place(node, self._source(node.inputs[0]).rows), None)

    _expert_linear = _linear

    def _source(self, node: Node) -> _Recipe:
        return self._recipes.get(node) or _Recipe(rowwise.Copy(), self._buffers[node], self._buffers[node].rows)

    def _input(self, source: Node, form: Input) -> NDArray[np.uint8]:
        if (source, form) not in self._inputs:
            recipe = self._source(source)
            memory = self._pool.take((input_bytes(form, source.width, recipe.rows.capacity),), np.uint8)
            self._cook(recipe, source.width, memory, form)
            self._inputs[source, form] = memory
        return self._inputs[source, form]

    def _multiply(self, node: Node, out: Buffer, addend: Buffer | None) -> None:
        source = node.inputs[0]
        for sibling in source.uses:  # all their inputs first, so that the products can then overlap
            if sibling.op in _PRODUCTS:
                self._input(source, input_for(self._weights.matrix([each.weight for each in _linears(sibling)]).format))
        matrix, rows = self._weights.matrix([linear.weight for linear in _linears(node)]), out.rows
        n_items, bias = matrix.n_rows // ITEM_ROWS, vectors(linear.bias for linear in _linears(node))
        args = [
            *(matrix.address, n_items, matrix.n_columns, matrix.row_bytes, rows.groups),
            *(self._input(source, input_for(matrix.format)), rows.capacity),
            *(bias, addend.memory if addend else None, out.memory, out.stride),
        ]
        self._calls.add(Call(matmul(matrix.format), args, rows.n_groups, n_items), [out.memory])

    def _embed(self, node: Node) -> None:
        table, scale = node.settings
        matrix, out = self._weights.matrix([table.weight]), self._place(node, self._step.token_rows)
        args: list[Any] = [matrix.address, self._step.tokens, scale, out.memory, out.stride]
        self._calls.add(Call(embed(matrix.format, node.width), args, out.rows.count), [out.memory])

    def _low_rank(self, node: Node) -> None:
        """Changes the product's result in place."""
        (linear,), y = node.settings, self._buffers[node.inputs[0]]
        self._buffers[node] = y
        terms, site = self._adapters.terms[y.rows], self._adapters.sites[linear.site]
        inner = self._pool.take((y.rows.capacity * MAX_BLEND_RANK,), np.float32)
        if len(node.inputs) == 1:
            args: list[Any] = [terms.words, site, self._step.tokens, linear.weight.n_rows, inner]
            self._calls.add(Call(low_rank.shrink_tokens(), args, terms.count), [inner])
        else:
            x, kernel = self._buffers[node.inputs[1]], low_rank.shrink(linear.weight.n_columns)
            args = [terms.words, site, x.memory, x.stride, inner]
            self._calls.add(Call(kernel, args, terms.count, low_rank.RANK_PIECES), [inner])
        args = [terms.bounds, terms.words, site, inner, vectors([linear.bias]), y.memory, y.stride]
        n_items = -(-node.width // low_rank.COLUMNS)
        self._calls.add(Call(low_rank.expand(node.width), args, terms.n_groups, n_items), [y.memory])

    # Attention

    def _rope(self, node: Node) -> None:
        turns, head_size = node.settings
        x = self._buffers[node.inputs[0]]
        out = self._place(node, x.rows, over=node.inputs[0])
        args: list[Any] = [x.memory, self._step.angles(turns), out.memory, x.stride, node.width]
        self._calls.add(Call(rope.rotate(len(turns.frequencies), head_size), args, x.rows.count), [out.memory])

    def _attention(self, node: Node) -> None:
        heads, layer = node.settings
        q, k, v = (self._buffers[source] for source in node.inputs)
        cache, out = self._caches[layer], self._place(node, q.rows)
        work, batch = self._step.tasks[cache.group], (self._step.rows, self._step.chunks, cache.words)
        partials = self._pool.take((MAX_PARTIALS, heads.n_heads, summary_floats(heads.size)), np.float32)

        kernel = pages.remember(heads.n_kv_heads, cache.form)
        self._calls.add(
            Call(kernel, [k.memory, v.memory, k.stride, *batch], k.rows.count, heads.n_kv_heads), [cache.words]
        )
        args: list[Any] = [q.memory, out.memory, q.stride, work.tasks, work.n_tasks, *batch, partials]
        kernel = attention.attend(heads, cache.form)
        self._calls.add(Call(kernel, args, work.n_tasks, heads.n_kv_heads), [out.memory, partials])
        args = [work.merges, partials, out.memory, out.stride]
        self._calls.add(
            Call(attention.merge(heads.n_heads, heads.size), args, work.n_merges, heads.n_heads), [out.memory]
        )

    # Experts

    def _running_mean(self, node: Node) -> None:
        x, cache = self._buffers[node.inputs[0]], self._caches[node.settings[0]]
        out = self._place(node, x.rows, over=node.inputs[0])
        kernel = running_mean(node.width, cache.heads.n_kv_heads, cache.form)
        args: list[Any] = [
            x.memory,
            out.memory,
            x.stride,
            x.rows.count,
            self._step.rows,
            self._step.chunks,
            cache.words,
        ]
        self._calls.add(Call(kernel, args), [out.memory])

    def _route(self, node: Node) -> None:
        top_k, renormalise = node.settings
        scores, take = self._buffers[node.inputs[0]], self._pool.take
        n_choices = (scores.rows.capacity * top_k,)
        chosen, sources, places = (take(n_choices, np.int32) for _ in range(3))
        copies = Rows(*n_choices, Slot(), take((node.width, GROUP_WORDS), np.int64), Slot())
        self._routings[node] = routing = _Routing(
            scores.rows, copies, top_k, sources, places, take(n_choices, np.float32)
        )

        args: list[Any] = [scores.memory, scores.stride, chosen, routing.weights]
        kernel = experts.choose(node.width, top_k, renormalise)
        self._calls.add(Call(kernel, args, scores.rows.count), [chosen, routing.weights])
        args = [
            chosen,
            scores.rows.count,
            copies.groups,
            copies.n_groups.pointer,
            copies.count.pointer,
            sources,
            places,
        ]
        self._calls.add(Call(experts.sort_by_expert(node.width, top_k), args), [copies.groups, sources, places])

    def _dispatch(self, node: Node) -> None:
        x, routing = self._buffers[node.inputs[0]], self._routings[node.inputs[1]]
        self._offer(node, _Recipe(rowwise.Copy(), x, routing.copies, sources=routing.sources))

    def _combine(self, node: Node) -> None:
        x, routing = self._buffers[node.inputs[0]], self._routings[node.inputs[1]]
        out = self._place(node, routing.tokens)
        args: list[Any] = [x.memory, routing.places, routing.weights, out.memory, out.stride]
        self._calls.add(Call(experts.combine(node.width, routing.top_k), args, out.rows.count), [out.memory])


def _linears(node: Node) -> tuple[Linear, ...]:
    linears: tuple[Linear, ...] = node.settings if node.op == "linear" else node.settings[0]
    return linears
