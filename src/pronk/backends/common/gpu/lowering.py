"""Turn recorded operations into launches, working back from the result.

A dense layer takes six for a token: q, k and v with their norm; head norms, RoPE and the cache; attention; its output
with the residual; gate and up with their norm and activation; down with the residual. A long context adds `Merge`.
A device that `fuses` makes one of the second and third, and lets products apply adapters and choose experts.
"""

from dataclasses import dataclass
from typing import Any

from pronk.backends.common.gpu import kernels as k
from pronk.backends.common.gpu.adapters import AdapterStore
from pronk.backends.common.gpu.buffers import Pool, Value
from pronk.backends.common.gpu.cache import Cache
from pronk.backends.common.gpu.device import Device
from pronk.backends.common.gpu.kernels import Element, Launch, Memory, Rows
from pronk.backends.common.gpu.step import MAX_SUMMARIES, N_OUTPUTS, N_TOKENS, Shape
from pronk.backends.common.gpu.weights import Matrix, Weights
from pronk.backends.common.graph import Graph, Node
from pronk.errors import UnsupportedError
from pronk.model.parts import Activation, Linear, Norm, Rope
from pronk.model.runner import RunnerSpec

TOKENS, OUTPUTS = Rows(N_TOKENS), Rows(N_OUTPUTS)
_PRODUCTS = ("linear", "expert_linear")


@dataclass(frozen=True)
class Workspace:
    """What the programs of one runner share."""

    device: Device
    spec: RunnerSpec
    weights: Weights
    cache: Cache
    adapters: AdapterStore
    pool: Pool
    turns: dict[Rope, k.Turn]


@dataclass(frozen=True)
class _Routing:
    tokens: Rows
    copies: Rows
    chosen: Memory
    shares: Memory
    members: Memory | None
    scores: Memory
    route: k.Route | None  # if it is left to the first product
    list_words: int


class Lowering:
    """Gathers one program's `launches`. It has a method for each operation, named after it."""

    def __init__(self, space: Workspace, shape: Shape, step: Memory) -> None:
        self.launches: list[Launch] = []
        self._space, self._shape, self._step = space, shape, step
        space.pool.recycle()
        self.input = self._new(TOKENS, space.spec.width)

    def lower(self, graph: Graph, x: Value) -> Value:
        self._space.pool.recycle(keep=x.memory)
        self._values = {graph.input: x}
        self._routings: dict[Node, _Routing] = {}
        return self._value(graph.nodes[-1])

    def shortlist(self, logits: Value) -> Value:
        out = self._new(logits.rows, k.SHORTLIST_FLOATS)
        return self._launch(k.Shortlist(logits.rows, logits.width), out, x=logits.memory)

    def _value(self, node: Node) -> Value:
        if node not in self._values:
            if not hasattr(self, "_" + node.op):
                raise UnsupportedError(f"the GPU back ends lack {node.op}, an operation that this model needs")
            self._values[node] = getattr(self, "_" + node.op)(node)
        return self._values[node]

    def _count(self, rows: Rows) -> int:
        return (self._shape.n_tokens if rows.word == N_TOKENS else self._shape.n_outputs) * rows.copies

    def _capacity(self, rows: Rows) -> int:
        spec = self._space.spec
        return (spec.max_tokens if rows.word == N_TOKENS else spec.max_outputs) * rows.copies

    def _is_tiled(self, rows: Rows) -> bool:
        return self._count(Rows(rows.word)) > self._space.device.few_rows

    def _fuses(self, node: Node) -> bool:
        """Told without launching anything for the node."""
        while node not in self._values and node.op not in ("embed", "keep_outputs"):
            node = node.inputs[0]
        rows = self._values[node].rows if node in self._values else TOKENS if node.op == "embed" else OUTPUTS
        return self._space.device.fuses and not self._is_tiled(rows)

    def _without_adapters(self, node: Node) -> Node:
        """The product behind `node`, if that applies the adapters itself; or else `node`."""
        is_fused = node.op == "low_rank" and node.inputs[0].op == "linear" and self._fuses(node)
        return node.inputs[0] if is_fused else node

    def _new(self, rows: Rows, width: int, element: Element = "f32") -> Value:
        return Value(self._space.pool.take(self._capacity(rows) * k.stride(width), element, width), rows, width)

    def _place(self, node: Node, rows: Rows) -> Value:
        """Room for `node`, in a narrower type if tiled products are all that read it and they agree on one."""
        elements: set[Element] = {"f32"}
        if node.feeds_only(*_PRODUCTS) and self._is_tiled(rows):
            elements = {self._space.device.operand_element(_linears(use)[0].weight.format) for use in node.uses}
        return self._new(rows, node.width, elements.pop() if len(elements) == 1 else "f32")

    def _emit(self, kernel: k.Kernel, rows: Rows, **buffers: Memory | None) -> None:
        if count := self._count(rows):
            given = {name: memory for name, memory in buffers.items() if memory is not None}
            self.launches.append(Launch(kernel, {"step": self._step, **given}, count, self._shape.n_splits))

    def _launch(self, kernel: k.Kernel, out: Value, **buffers: Memory | None) -> Value:
        self._emit(kernel, out.rows, out=out.memory, **buffers)
        return out

    # Row-wise operations

    def _rowwise(self, node: Node, x: Value, steps: dict[str, Any], **buffers: Memory | None) -> Value:
        kernel = k.Rowwise(x.rows, x.width, **steps)
        return self._launch(kernel, self._place(node, x.rows), x=x.memory, **buffers)

    def _gain(self, norm: Norm | None, width: int) -> tuple[k.Normalise | None, Memory | None]:
        if not norm:
            return None, None
        if norm.gain.n_columns != width:
            raise UnsupportedError(f"a GPU cannot normalise {width} values in groups of {norm.gain.n_columns}")
        return k.Normalise(norm.eps, norm.centred, bool(norm.bias)), self._space.weights.vectors([norm.gain, norm.bias])

    def _norm(self, node: Node, residual: Value | None = None) -> Value:
        norm, gain = self._gain(node.settings[0], node.width)
        steps = {"norm": norm, "adds": bool(residual)}
        return self._rowwise(node, self._value(node.inputs[0]), steps, gain=gain, residual=residual and residual.memory)

    def _softcap(self, node: Node) -> Value:
        return self._rowwise(node, self._value(node.inputs[0]), {"softcap": node.settings[0]})

    def _add(self, node: Node) -> Value:
        residual, y = self._value(node.inputs[0]), self._without_adapters(node.inputs[1])
        if y.op == "linear":
            return self._multiply([y], [node], residual=residual)
        if y.op in ("norm", "combine"):
            return (self._norm if y.op == "norm" else self._combine)(y, residual)
        return self._rowwise(node, self._value(y), {"adds": True}, residual=residual.memory)

    def _activate(self, node: Node) -> Value:
        products = list(map(self._without_adapters, node.inputs))
        if all(each.op in _PRODUCTS for each in products):
            cuts = {tuple(slab.first for slab, _ in self._matrix(each)) for each in products}
            if len(cuts) == 1:
                return self._multiply(products, [node], activation=node.settings[0])
        x, *times = map(self._value, node.inputs)
        steps = {"activation": node.settings[0], "gated": bool(times)}
        return self._rowwise(node, x, steps, times=times[0].memory if times else None)

    def _keep_outputs(self, node: Node) -> Value:
        x = self._value(node.inputs[0])
        if self._shape.keeps_all:
            return Value(x.memory, OUTPUTS, x.width)
        return self._launch(k.Rowwise(OUTPUTS, x.width, gathers=True), self._new(OUTPUTS, x.width), x=x.memory)

    # Products

    def _matrix(self, node: Node) -> Matrix:
        return self._space.weights.matrix([linear.weight for linear in _linears(node)])

    def _embed(self, node: Node) -> Value:
        table, scale = node.settings
        out = self._new(TOKENS, node.width)
        for slab, memory in self._space.weights.matrix([table.weight]):
            self._launch(k.Embed(slab, scale), out, weights0=memory)
        return out

    def _linear(self, node: Node) -> Value:
        siblings = [use for use in node.inputs[0].uses if use.op == node.op]
        if any(len(self._matrix(sibling)) > 1 for sibling in siblings):
            siblings = [node]
        self._multiply(siblings, siblings)
        return self._values[node]

    _expert_linear = _linear

    def _multiply(
        self,
        products: list[Node],
        results: list[Node],
        activation: Activation | None = None,
        residual: Value | None = None,
    ) -> Value:
        """`products` share an input and are cut alike. There is a result for each, or one for them all."""
        source, *routes = products[0].inputs
        routing = self._routing(routes[0]) if routes else None
        spread = routing.copies.copies if routing and source.op == "dispatch" else 1
        route = routing.route if routing and source.op == "dispatch" else None
        source = source.inputs[0] if source.op == "dispatch" else source
        norm = gain = None
        if source.op == "norm" and not self._is_tiled(self._value(source.inputs[0]).rows):
            (norm, gain), source = self._gain(source.settings[0], source.width), source.inputs[0]
        x = self._value(source)
        rows = routing.copies if routing else x.rows

        buffers = {"x": x.memory, "gain": gain, "residual": residual and residual.memory}
        if routing:
            buffers |= {"members": routing.members} if self._is_tiled(rows) else {"chosen": routing.chosen}
        if routing and route:
            buffers |= {"scores": routing.scores, "shares": routing.shares}
        adapted = [n for n, each in enumerate(products) if each.uses and self._without_adapters(each.uses[0]) is each]
        if adapted:
            buffers |= self._shrink([_linears(products[n])[0] for n in adapted], x, rows, norm, gain)
        for n, result in enumerate(results):
            self._values[result] = self._place(result, rows)
            buffers[f"out{n}"] = self._values[result].memory
        biases = [self._space.weights.vectors([linear.bias for linear in _linears(node)]) for node in products]
        buffers |= {f"bias{n}": bias for n, bias in enumerate(biases)}
        for cut in zip(*map(self._matrix, products), strict=True):
            kernel = k.Product(
                rows,
                tuple(slab for slab, _ in cut),
                tuple(bias is not None for bias in biases),
                self._is_tiled(rows),
                norm,
                activation,
                gated=len(results) < len(products),
                adds=bool(residual),
                n_experts=len(_linears(products[0])) if routing else 0,
                spread=spread,
                list_words=routing.list_words if routing else 0,
                route=route,
                adapted=tuple(adapted),
                rank=self._shape.rank if adapted else 0,
            )
            self._emit(kernel, rows, **buffers, **{f"weights{n}": memory for n, (_, memory) in enumerate(cut)})
        return self._values[results[0]]

    # Adapters

    def _shrink(
        self, linears: list[Linear], x: Value | None, rows: Rows, norm: k.Normalise | None = None, gain: Memory = None
    ) -> dict[str, Memory]:
        """Returns the buffers that expanding takes."""
        adapters = {f"adapters{n}": self._space.adapters.memory(linear.site) for n, linear in enumerate(linears)}
        rank, n_columns = self._shape.rank, x.width if x else linears[0].weight.n_rows
        kernel, low = k.Shrink(rows, n_columns, rank, not x, norm, len(linears)), self._new(rows, len(linears) * rank)
        self._launch(kernel, low, x=x and x.memory, gain=gain, **adapters)
        return {"low": low.memory, **adapters}

    def _low_rank(self, node: Node) -> Value:
        (linear,), y = node.settings, self._value(node.inputs[0])
        if self._without_adapters(node) is not node:
            return y
        shrunk = self._shrink([linear], self._value(node.inputs[1]) if len(node.inputs) > 1 else None, y.rows)
        bias = self._space.weights.vectors([linear.bias])
        expand = k.Expand(y.rows, y.width, self._shape.rank, bias is not None)
        return self._launch(expand, y, x=shrunk.pop("low"), bias=bias, **shrunk)

    # Attention

    def _attention(self, node: Node) -> Value:
        (heads, layer), cache, shape = node.settings, self._space.cache, self._shape
        (q, q_norm, rope), (key, k_norm, _), (v, _, _) = (_unwrap(each, heads.size) for each in node.inputs)
        (q_step, q_gain), (k_step, k_gain) = self._gain(q_norm, heads.size), self._gain(k_norm, heads.size)
        pages, group = cache.buffers(layer), cache.group_of[layer]
        pages.pop("sums", None)
        inputs = {name: self._value(each).memory for name, each in (("q", q), ("k", key), ("v", v))}
        remember = k.Remember(heads, cache.kv_type, group, q_step, k_step, self._space.turns[rope] if rope else None)
        inputs |= {"q_gain": q_gain, "k_gain": k_gain}
        # Another token's keys would come from another workgroup, which one dispatch cannot wait for.
        if not (is_fused := shape.n_tokens == 1 and self._fuses(node)):
            inputs = {"q": self._launch(remember, self._new(TOKENS, node.width), **inputs, **pages).memory}

        split, out = shape.n_splits > 1, self._place(node, TOKENS)
        attend = k.Attend(heads, cache.kv_type, group, shape.task_rows, split, remember if is_fused else None)
        if not split:
            return self._launch(attend, out, **inputs, **pages)
        summaries = self._space.pool.take(MAX_SUMMARIES * heads.n_heads * k.summary_floats(heads.size))
        self._emit(attend, TOKENS, out=summaries, **inputs, **pages)
        return self._launch(k.Merge(heads.n_heads, heads.size), out, x=summaries)

    # Experts

    def _running_mean(self, node: Node) -> Value:
        (layer,), x, cache = node.settings, self._value(node.inputs[0]), self._space.cache
        kernel = k.RunningMean(x.width, cache.group_of[layer])
        return self._launch(kernel, self._new(TOKENS, x.width), x=x.memory, sums=cache.buffers(layer)["sums"])

    def _routing(self, node: Node) -> _Routing:
        if node not in self._routings:
            (top_k, renormalise), scores, take = node.settings, self._value(node.inputs[0]), self._space.pool.take
            copies, list_words = Rows(scores.rows.word, top_k), 1 + self._capacity(scores.rows)
            chosen, shares = take(self._capacity(copies), "i32"), take(self._capacity(copies))
            route = k.Route(scores.rows, node.width, top_k, renormalise)
            if not (is_fused := self._fuses(node)):
                self._emit(route, scores.rows, x=scores.memory, chosen=chosen, shares=shares)
            members = None
            if self._is_tiled(copies):
                members = take(node.width * list_words, "i32")
                self._emit(k.Enlist(copies, node.width, list_words), copies, chosen=chosen, members=members)
            left = route if is_fused else None
            self._routings[node] = _Routing(
                scores.rows, copies, chosen, shares, members, scores.memory, left, list_words
            )
        return self._routings[node]

    def _combine(self, node: Node, residual: Value | None = None) -> Value:
        x, routing = self._value(node.inputs[0]), self._routing(node.inputs[1])
        kernel = k.Combine(routing.tokens, x.width, routing.copies.copies, bool(residual))
        out = self._new(routing.tokens, x.width)
        return self._launch(kernel, out, x=x.memory, shares=routing.shares, residual=residual and residual.memory)


def _linears(node: Node) -> tuple[Linear, ...]:
    linears: tuple[Linear, ...] = node.settings if node.op == "linear" else node.settings[0]
    return linears


def _unwrap(node: Node, head_size: int) -> tuple[Node, Norm | None, Rope | None]:
    """What an input of attention was before any norm of each head, and any RoPE."""
    norm = rope = None
    if node.op == "rope":
        rope, node = node.settings[0], node.inputs[0]
    if node.op == "norm" and node.settings[0].gain.n_columns == head_size:
        norm, node = node.settings[0], node.inputs[0]
    return node, norm, rope
