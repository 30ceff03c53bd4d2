"""The decoder's operations as ONNX nodes. Apart from MatMulNBits for quantized weights, all are standard operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import numpy as np

from pronk.backends.onnx.graph import CONTRIB, GraphBuilder, element_type
from pronk.backends.onnx.weights import block_streams, float_stream
from pronk.errors import UnsupportedError
from pronk.model.parts import Activation, Heads, Linear, Norm, Rope
from pronk.quant.formats import F16, F32, Q8_0, BlockFormat, WeightFormat
from pronk.quant.tensor import Tensor

Float = type[np.float16] | type[np.float32]

HIDDEN_SCORE = -1e30  # finite, so that a row of padding gives no NaN
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level
_END = 1 << 62


class Value(NamedTuple):
    name: str  # [batch * tokens, width]
    dtype: Float = np.float32


@dataclass
class GraphOps:
    """With float16 weights only the products and the KV cache are float16: some models' residuals overflow it."""

    graph: GraphBuilder
    form: WeightFormat
    short_context: int | None = None
    tokens: str = ""  # [batch, tokens]
    positions: str = ""  # likewise
    mask: str = ""  # [batch, 1, tokens, all positions] in float32, to add to the scores
    remember: Callable[[int, str, str], Sequence[str]] | None = None  # a layer's new keys and values -> all of them
    _weight_names: dict[Tensor, str] = field(default_factory=dict)

    @property
    def dtype(self) -> Float:
        return np.float16 if self.form is F16 else np.float32

    def cast(self, x: Value, dtype: Float = np.float32) -> str:
        return x.name if x.dtype is dtype else self.graph.node("Cast", x.name, to=element_type(dtype))

    def embed(self, table: Linear, scale: float) -> Value:
        node, width = self.graph.node, table.weight.n_columns
        if isinstance(self.form, BlockFormat):
            codes, scales = (node("Gather", name, self.tokens) for name in self._blocks(table, Q8_0))
            levels = node("Sub", node("Cast", codes, to=element_type(np.float32)), float(Q8_0.zero))
            padded = node("Reshape", node("Mul", levels, node("Unsqueeze", scales, [-1])), [0, 0, -1])
            rows = node("Slice", padded, [0], [width], [-1])
        else:
            rows = node("Gather", self._floats(table), self.tokens)
        x = Value(node("Reshape", rows, [-1, width]), self.dtype)
        return x if scale == 1 else Value(node("Mul", self.cast(x), scale))

    def norm(self, x: Value, norm: Norm) -> Value:
        node = self.graph.node
        parts = node("Reshape", self.cast(x), [-1, norm.gain.n_columns])
        if norm.centred:
            bias = [self._vector(norm.bias)] if norm.bias else []
            parts = node("LayerNormalization", parts, self._vector(norm.gain), *bias, epsilon=norm.eps)
        else:  # in the form that ONNX Runtime fuses
            mean_square = node("ReduceMean", node("Pow", parts, 2.0), [-1])
            parts = node("Div", parts, node("Sqrt", node("Add", mean_square, norm.eps)))
            parts = node("Mul", parts, self._vector(norm.gain))
            parts = node("Add", parts, self._vector(norm.bias)) if norm.bias else parts
        return Value(node("Reshape", parts, node("Shape", x.name)))

    def linear(self, x: Value, linear: Linear) -> Value:
        node, rows = self.graph.node, self.cast(x, self.dtype)
        if isinstance(self.form, BlockFormat):
            form = Q8_0 if linear.layer is None else self.form  # the head loses most by 4 bits
            sizes = {"K": linear.weight.n_columns, "N": linear.weight.n_rows, "bits": form.bits}
            settings = {"block_size": form.block, "accuracy_level": _INT8_ACTIVATIONS}
            y = Value(node("MatMulNBits", rows, *self._blocks(linear, form), domain=CONTRIB, **sizes, **settings))
        else:
            y = Value(node("Gemm", rows, self._floats(linear), transB=1), self.dtype)
        return self.add(y, Value(self._vector(linear.bias))) if linear.bias else y

    def add(self, x: Value, y: Value) -> Value:
        return Value(self.graph.node("Add", self.cast(x), self.cast(y)))

    def activate(self, x: Value, activation: Activation, times: Value | None) -> Value:
        node, rows = self.graph.node, self.cast(x)
        match activation:
            case Activation.SILU:
                y = node("Mul", rows, node("Sigmoid", rows))
            case Activation.GELU_TANH:
                y = node("Gelu", rows, approximate="tanh")
            case Activation.RELU:
                y = node("Relu", rows)
        return Value(y if times is None else node("Mul", y, self.cast(times)))

    def softcap(self, x: Value, cap: float) -> Value:
        node = self.graph.node
        return Value(node("Mul", node("Tanh", node("Div", self.cast(x), float(cap))), float(cap)))

    def rope(self, x: Value, rope: Rope, head_size: int) -> Value:
        node, half = self.graph.node, len(rope.frequencies)
        frequencies: object = rope.frequencies
        if rope.long_frequencies:
            is_long = node("GreaterOrEqual", node("ReduceMax", self.positions), self.short_context)
            frequencies = node("Where", node("Reshape", is_long, [1]), rope.long_frequencies, rope.frequencies)
        positions = node("Reshape", node("Cast", self.positions, to=element_type(np.float32)), [-1, 1, 1])
        angles = node("Mul", positions, frequencies)
        cos, sin = (node("Mul", node(turn, angles), float(rope.magnitude)) for turn in ("Cos", "Sin"))
        heads = node("Reshape", self.cast(x), [0, -1, head_size])
        a, b = (node("Slice", heads, [start], [start + half], [-1]) for start in (0, half))
        parts = [
            node("Sub", node("Mul", a, cos), node("Mul", b, sin)),
            node("Add", node("Mul", a, sin), node("Mul", b, cos)),
            *([node("Slice", heads, [2 * half], [_END], [-1])] if 2 * half < head_size else []),
        ]
        return Value(node("Reshape", node("Concat", *parts, axis=-1), [0, -1]))

    def attention(self, q: Value, k: Value, v: Value, heads: Heads, layer: int) -> Value:
        node, dtype = self.graph.node, self.dtype
        batch, n_tokens = node("Shape", self.positions, end=1), node("Shape", self.positions, start=1)

        def by_head(x: Value, n_heads: int) -> str:
            """[batch * tokens, heads * size] -> [batch, heads, tokens, size]"""
            shape = node("Concat", batch, n_tokens, [n_heads, heads.size], axis=0)
            return node("Transpose", node("Reshape", self.cast(x, dtype), shape), perm=[0, 2, 1, 3])

        def regroup(x: str, n_heads: int, last: str | list[int]) -> str:
            """Heads that share keys are stacked as rows of one product, so the cache is never repeated."""
            return node("Reshape", x, node("Concat", batch, [n_heads, -1], last, axis=0))

        assert self.remember
        keys, values = self.remember(layer, by_head(k, heads.n_kv_heads), by_head(v, heads.n_kv_heads))
        n_keys = node("Shape", self.mask, start=-1)
        queries = by_head(Value(node("Mul", self.cast(q), float(heads.scale))), heads.n_heads)
        queries = regroup(queries, heads.n_kv_heads, [heads.size])
        scores = Value(node("MatMul", queries, node("Transpose", keys, perm=[0, 1, 3, 2])), dtype)
        if heads.softcap:
            scores = self.softcap(scores, heads.softcap)
        mask = self.mask
        if heads.window:
            mask = node("Where", node("Less", self.distances(n_keys), heads.window), mask, HIDDEN_SCORE)
        weights = Value(node("Softmax", node("Add", regroup(self.cast(scores), heads.n_heads, n_keys), mask), axis=-1))
        mixed = node("MatMul", regroup(self.cast(weights, dtype), heads.n_kv_heads, n_keys), values)
        mixed = node("Transpose", regroup(mixed, heads.n_heads, [heads.size]), perm=[0, 2, 1, 3])
        return Value(node("Reshape", mixed, [-1, heads.n_heads * heads.size]), dtype)

    def distances(self, n_keys: str) -> str:
        """[tokens, keys]: how far each key lies before each of the new tokens, which are the last."""
        node = self.graph.node
        total, new = node("Squeeze", n_keys), node("Squeeze", node("Shape", self.positions, start=1))
        queries = node("Unsqueeze", node("Range", node("Sub", total, new), total, 1), [1])
        return node("Sub", queries, node("Range", 0, total, 1))

    def keep_outputs(self, x: Value) -> Value:
        return x  # every layout's interface gives all rows

    def _refuse_experts(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError("a mixture of experts cannot be exported to ONNX")

    def _refuse_adapters(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError("adapters cannot be exported to ONNX unless they are merged into the weights")

    running_mean = route = dispatch = expert_linear = combine = _refuse_experts
    low_rank = _refuse_adapters

    def _name(self, tensor: Tensor) -> str:
        """Parts of a fused tensor have the same name, and a tied one is written once."""
        if tensor not in self._weight_names:
            taken = tensor.name in self._weight_names.values()
            self._weight_names[tensor] = f"{tensor.name}.{len(self._weight_names)}" if taken else tensor.name
        return self._weight_names[tensor]

    def _vector(self, tensor: Tensor) -> str:
        return self.graph.weight(self._name(tensor), float_stream(tensor, F32))

    def _floats(self, linear: Linear) -> str:
        return self.graph.weight(self._name(linear.weight), float_stream(linear.weight, self.form))

    def _blocks(self, linear: Linear, form: BlockFormat) -> list[str]:
        name, (codes, scales) = self._name(linear.weight), block_streams(linear.weight, form)
        return [self.graph.weight(name, codes), self.graph.weight(f"{name}.scales", scales)]
