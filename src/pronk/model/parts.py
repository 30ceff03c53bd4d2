"""A loaded model as plain data. Architectures differ only in which parts they have and how those are set."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from typing import Any, TypeVar

from pronk.quant.tensor import Tensor

Site = tuple[str, int | None]  # a linear map's role and layer


class Activation(Enum):
    SILU = "silu"
    GELU_TANH = "gelu_tanh"
    RELU = "relu"


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm, or LayerNorm if `centred`. A gain narrower than the input normalises each head by itself."""

    gain: Tensor  # [width]; any offset, such as Gemma's 1, is already added
    eps: float
    centred: bool = False
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Linear:
    """`weight @ x + bias`. Rows of q and k are always in Hugging Face's order, whatever the file's."""

    role: str  # GGUF's word: attn_q, attn_k, attn_v, attn_output, ffn_gate, ffn_up, ffn_down, ffn_gate_inp, output...
    layer: int | None  # None for the embedding (role token_embd) and the head (role output)
    module: str  # Hugging Face's path, such as model.layers.0.self_attn.q_proj; parts of a fused module share it
    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    expert: int | None = None
    adaptable: bool = False  # a batch's adapters may change its result

    @property
    def site(self) -> Site:
        return self.role, self.layer


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Pair i is elements i and i + len(frequencies) of a head; any elements past those stay."""

    frequencies: tuple[float, ...]  # radians per position, with any scaling applied
    magnitude: float = 1.0  # multiplies both cosine and sine
    long_frequencies: tuple[float, ...] | None = None  # LongRoPE: for requests longer than `Decoder.short_context`


@dataclass(frozen=True)
class Heads:
    """The shape and settings of one layer's attention."""

    n_heads: int
    n_kv_heads: int
    size: int
    scale: float  # of the scores
    window: int | None = None  # position q sees keys q - window < k <= q
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)


@dataclass(frozen=True, eq=False)
class Attention:
    heads: Heads
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    rope: Rope | None
    q_norm: Norm | None = None
    k_norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class FeedForward:
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` without a gate."""

    activation: Activation
    gate: Linear | None
    up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class Mixture:
    """Each token goes to the `top_k` experts that the softmax of `router` favours, weighted by it."""

    router: Linear
    experts: tuple[FeedForward, ...]  # alike in shapes and weight formats
    top_k: int
    renormalise: bool  # the chosen weights are scaled to sum to 1
    averaged: bool = False  # AnyMoE: a token's scores are the mean of the router's over its sequence so far


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward | Mixture
    attention_out_norm: Norm | None = None  # applied before the residual is added, as in Gemma
    feed_forward_out_norm: Norm | None = None

    @property
    def n_running_sums(self) -> int:
        """The float32 values that `Ops.running_mean` keeps for each position, beside the keys and values."""
        block = self.feed_forward
        return len(block.experts) if isinstance(block, Mixture) and block.averaged else 0


@dataclass(frozen=True, eq=False)
class Decoder:
    embedding: Linear  # [vocab, width]
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear  # when tied, `head.weight is embedding.weight`
    context: int  # the most positions that the model is made for
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    short_context: int | None = None  # LongRoPE only

    @property
    def vocab_size(self) -> int:
        return self.head.weight.n_rows

    @property
    def width(self) -> int:
        return self.embedding.weight.n_columns


Part = TypeVar("Part")
Whole = TypeVar("Whole")


def find(whole: object, kind: type[Part]) -> Iterator[Part]:
    """Every `kind` inside `whole`, in the order of the fields. A tied tensor comes once per use."""
    stack = [whole]  # not recursion, which is slow over the tens of thousands of parts in a mixture
    while stack:
        if isinstance(node := stack.pop(), kind):
            yield node
        elif isinstance(node, tuple):
            stack += reversed(node)
        elif _has_parts(node):
            stack += reversed(vars(node).values())


def rewrite(whole: Whole, kind: type[Part], change: Callable[[Part], Part]) -> Whole:
    """A copy of `whole` with `change` applied to every `kind` inside it."""
    node: Any = whole
    if isinstance(node, kind):
        node = change(node)
    elif isinstance(node, tuple):
        node = tuple(rewrite(part, kind, change) for part in node)
    elif _has_parts(node):
        node = replace(node, **{f.name: rewrite(getattr(node, f.name), kind, change) for f in fields(node)})
    copy: Whole = node
    return copy


def _has_parts(value: object) -> bool:
    return is_dataclass(value) and not isinstance(value, (Tensor, Rope, Heads))
