"""Every operation of a transformer in a few lines of float32 NumPy. Read it beside `model/decoder.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.blends import RowGroup
from pronk.model.parts import Activation, Heads, Linear, Norm, Rope
from pronk.model.softmax import softmax
from pronk.quant.decode import decode
from pronk.quant.tensor import Tensor

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]


class History(NamedTuple):
    """What some rows of a step may attend to: their own sequence's keys and values, [positions, kv heads * size]."""

    rows: slice
    positions: Ints
    keys: Floats
    values: Floats


class Choices(NamedTuple):
    experts: Ints  # [rows, top_k]
    weights: Floats


@dataclass
class NumpyOps:
    """One step. Each value is [rows, width], a row for each token."""

    tokens: Ints
    positions: Ints
    long: NDArray[np.bool_]  # for each row, whether LongRoPE's long frequencies apply
    outputs: Ints  # the rows whose result is wanted
    remember: Callable[[int, Floats, Floats], list[History]]  # adds a layer's new keys and values to the cache
    accumulate: Callable[[int, Floats], Floats]  # each row's sum with those before it, kept in a layer's cache
    floats: Callable[[Tensor], Floats]
    groups: Sequence[RowGroup] = ()  # the rows that have adapters
    kept_groups: Sequence[RowGroup] = ()  # the same, among the outputs
    attention_weights: list[Floats] | None = field(default=None)  # if a list, gains [heads, rows, keys] per layer

    def embed(self, table: Linear, scale: float) -> Floats:
        rows = np.concatenate([table.weight.read(token, token + 1) for token in self.tokens.tolist()])
        return decode(rows, table.weight.format) * np.float32(scale)

    def norm(self, x: Floats, norm: Norm) -> Floats:
        gain = self.floats(norm.gain)
        parts = x.reshape(-1, len(gain))
        if norm.centred:
            parts = parts - parts.mean(-1, keepdims=True)
        parts = parts / np.sqrt((parts * parts).mean(-1, keepdims=True) + np.float32(norm.eps)) * gain
        return np.reshape(parts + self.floats(norm.bias) if norm.bias else parts, x.shape)

    def linear(self, x: Floats, linear: Linear) -> Floats:
        y = x @ self.floats(linear.weight).T
        return y + self.floats(linear.bias) if linear.bias else y

    def low_rank(self, y: Floats, x: Floats | None, linear: Linear) -> Floats:
        y, bias = y.copy(), self.floats(linear.bias) if linear.bias else 0
        for group in self.groups:
            rows, weights = group.rows, np.array(group.weights)
            for n, adapter in enumerate(group.adapters):
                if update := adapter.updates.get(linear.site):
                    change = (update.down.T[self.tokens[rows]] if x is None else x[rows] @ update.down.T) @ update.up
                    if update.stretch is not None:
                        change += update.stretch * (y[rows] - bias)
                    y[rows] += weights[:, update.slot, n, None] * change
        return y

    def add(self, x: Floats, y: Floats) -> Floats:
        return x + y

    def activate(self, x: Floats, activation: Activation, times: Floats | None) -> Floats:
        match activation:
            case Activation.SILU:
                y = x / (1 + np.exp(-np.maximum(x, -88)))
            case Activation.GELU_TANH:
                y = 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
            case Activation.RELU:
                y = np.maximum(x, 0)
        return np.asarray(y if times is None else y * times)

    def softcap(self, x: Floats, cap: float) -> Floats:
        return np.asarray(cap * np.tanh(x / cap))

    def rope(self, x: Floats, rope: Rope, head_size: int) -> Floats:
        frequencies = np.where(self.long[:, None], rope.long_frequencies or rope.frequencies, rope.frequencies)
        angles = (self.positions[:, None] * frequencies)[:, None]
        cos, sin = ((rope.magnitude * turn(angles)).astype(np.float32) for turn in (np.cos, np.sin))
        half = len(rope.frequencies)
        a, b, rest = np.split(x.reshape(len(x), -1, head_size), [half, 2 * half], axis=-1)
        return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1).reshape(x.shape)

    def attention(self, q: Floats, k: Floats, v: Floats, heads: Heads, layer: int) -> Floats:
        def by_head(x: Floats) -> Floats:
            """[rows, heads * size] -> [kv heads, heads that share each, rows, size]"""
            return x.reshape(len(x), heads.n_kv_heads, -1, heads.size).transpose(1, 2, 0, 3)

        mixed = np.empty_like(q)
        for rows, key_positions, keys, values in self.remember(layer, k, v):
            scores = by_head(q[rows]) @ by_head(keys).swapaxes(-1, -2) * np.float32(heads.scale)
            if heads.softcap:
                scores = self.softcap(scores, heads.softcap)
            distance = self.positions[rows, None] - key_positions
            visible = (distance >= 0) & (distance < (heads.window or np.inf))
            weights = softmax(np.where(visible, scores, np.float32(-np.inf)))
            mixed[rows] = (weights @ by_head(values)).transpose(2, 0, 1, 3).reshape(-1, q.shape[1])
            if self.attention_weights is not None:
                self.attention_weights.append(weights.reshape(heads.n_heads, *distance.shape))
        return mixed

    def running_mean(self, x: Floats, layer: int) -> Floats:
        return np.asarray(self.accumulate(layer, x) / (self.positions[:, None] + 1), np.float32)

    def route(self, scores: Floats, top_k: int, renormalise: bool) -> Choices:
        experts = np.argsort(-scores, axis=-1, kind="stable")[:, :top_k]
        weights = np.take_along_axis(softmax(scores), experts, axis=-1)
        return Choices(experts, weights / weights.sum(-1, keepdims=True) if renormalise else weights)

    def dispatch(self, x: Floats, routing: Choices) -> Floats:
        return np.repeat(x, routing.experts.shape[1], axis=0)

    def expert_linear(self, x: Floats, experts: Sequence[Linear], routing: Choices) -> Floats:
        y = np.empty((len(x), experts[0].weight.n_rows), np.float32)
        for index in np.unique(routing.experts):
            chosen = routing.experts.ravel() == index
            y[chosen] = self.linear(x[chosen], experts[index])
        return y

    def combine(self, x: Floats, routing: Choices) -> Floats:
        return np.asarray((x.reshape(*routing.weights.shape, x.shape[1]) * routing.weights[..., None]).sum(1))

    def keep_outputs(self, x: Floats) -> Floats:
        self.groups = self.kept_groups
        return x[self.outputs]
