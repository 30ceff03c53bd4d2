"""Record the decoder's operations, for back ends that compile and fuse them at load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pronk.errors import UnsupportedError
from pronk.model.parts import Activation, Heads, Linear, Norm, Rope


@dataclass(eq=False)
class Node:
    """One call of `Ops`: the method's name, the values it took, and its other arguments in order."""

    op: str
    inputs: tuple[Node, ...]
    settings: tuple[Any, ...]
    width: int
    uses: list[Node] = field(default_factory=list)  # in running order

    def feeds_only(self, *ops: str) -> bool:
        return bool(self.uses) and all(use.op in ops for use in self.uses)


class Recorder:
    """`Ops` whose values and routings are nodes."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def _record(self, op: str, inputs: Sequence[Node | None], *settings: object, width: int | None = None) -> Node:
        given = tuple(node for node in inputs if node)
        node = Node(op, given, settings, width or given[0].width)
        for source in given:
            source.uses.append(node)
        self.nodes.append(node)
        return node

    def embed(self, table: Linear, scale: float) -> Node:
        return self._record("embed", [], table, scale, width=table.weight.n_columns)

    def norm(self, x: Node, norm: Norm) -> Node:
        return self._record("norm", [x], norm)

    def linear(self, x: Node, linear: Linear) -> Node:
        return self._record("linear", [x], linear, width=linear.weight.n_rows)

    def low_rank(self, y: Node, x: Node | None, linear: Linear) -> Node:
        return self._record("low_rank", [y, x], linear)

    def add(self, x: Node, y: Node) -> Node:
        return self._record("add", [x, y])

    def activate(self, x: Node, activation: Activation, times: Node | None) -> Node:
        return self._record("activate", [x, times], activation)

    def softcap(self, x: Node, cap: float) -> Node:
        return self._record("softcap", [x], cap)

    def rope(self, x: Node, rope: Rope, head_size: int) -> Node:
        return self._record("rope", [x], rope, head_size)

    def attention(self, q: Node, k: Node, v: Node, heads: Heads, layer: int) -> Node:
        return self._record("attention", [q, k, v], heads, layer)

    def running_mean(self, x: Node, layer: int) -> Node:
        return self._record("running_mean", [x], layer)

    def route(self, scores: Node, top_k: int, renormalise: bool) -> Node:
        return self._record("route", [scores], top_k, renormalise)

    def dispatch(self, x: Node, routing: Node) -> Node:
        return self._record("dispatch", [x, routing])

    def expert_linear(self, x: Node, experts: Sequence[Linear], routing: Node) -> Node:
        return self._record("expert_linear", [x, routing], tuple(experts), width=experts[0].weight.n_rows)

    def combine(self, x: Node, routing: Node) -> Node:
        return self._record("combine", [x, routing])

    def keep_outputs(self, x: Node) -> Node:
        return self._record("keep_outputs", [x])


@dataclass(frozen=True)
class Graph:
    """A stretch of the decoder, such as one layer: one value goes in, and the last node comes out."""

    input: Node
    nodes: list[Node]

    def visit(self, visitor: object, back_end: str) -> None:
        """Give each node to the visitor's method `_{op}`. An operation that has none is refused by name."""
        for node in self.nodes:
            if not hasattr(visitor, "_" + node.op):
                raise UnsupportedError(f"the {back_end} back end lacks {node.op}, an operation that this model needs")
            getattr(visitor, "_" + node.op)(node)


def record(width: int, stretch: Callable[[Recorder, Node], object]) -> Graph:
    recorder, x = Recorder(), Node("input", (), (), width)
    stretch(recorder, x)
    return Graph(x, recorder.nodes)
