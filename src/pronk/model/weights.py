"""Assemble a `Decoder` from a file's tensors, checking every shape so that kernels can trust them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pronk.errors import ModelFileError, UnsupportedError
from pronk.model.architectures import FEED_FORWARD, QKV, Architecture
from pronk.model.config import MAX_CONTEXT, Config
from pronk.model.parts import Attention, Decoder, FeedForward, Heads, Layer, Linear, Mixture, Norm
from pronk.quant.tensor import Tensor

_OUTER_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}


def assemble(
    architecture: Architecture, config: Config, tensors: Mapping[str, Tensor], where: str, *, gguf: bool
) -> Decoder:
    """`gguf` says whether the tensors follow GGUF's names and conventions, or Hugging Face's."""
    return _Assembler(architecture, config, tensors, where, gguf).decoder()


def interleaved_order(n_rows: int, head_size: int) -> NDArray[np.intp]:
    """For each row of q or k in a GGUF `llama`, where RoPE's pairs are adjacent, its row in Hugging Face."""
    return np.arange(n_rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def reorder(linear: Linear, order: NDArray[np.intp]) -> Linear:
    bias = linear.bias and Tensor.from_floats(linear.bias.name, linear.bias.to_floats()[order])
    return replace(linear, weight=linear.weight.reorder_rows(order), bias=bias)


class _Assembler:
    def __init__(
        self, architecture: Architecture, config: Config, tensors: Mapping[str, Tensor], where: str, gguf: bool
    ) -> None:
        self.architecture, self.config, self.tensors, self.where, self.gguf = architecture, config, tensors, where, gguf
        self.unused = set(tensors)
        self.rope = config.rope.build()
        self.local_rope = config.local_rope.build() if config.local_rope else self.rope
        width, queries, keys = config.width, config.n_heads * config.head_size, config.n_kv_heads * config.head_size
        inner = config.expert_width or config.inner_width
        self.shapes = {
            **{"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)},
            **{"attn_output": (width, queries), "ffn_gate_inp": (config.n_experts or 0, width)},
            **{"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)},
        }

    def decoder(self) -> Decoder:
        config, rope = self.config, self.config.rope
        embedding, head = self._ends()
        decoder = Decoder(
            embedding=embedding,
            layers=tuple(self._layer(index) for index in range(config.n_layers)),
            final_norm=self._norm("output_norm", None, config.width),
            head=head,
            # Qwen's instructions for YaRN add the factor and leave the stated context as it was.
            context=min(max(config.context, int((rope.original_context or 0) * rope.factor)), MAX_CONTEXT),
            embedding_scale=config.width**0.5 if self.architecture.scales_embedding else 1.0,
            logit_softcap=config.logit_softcap,
            short_context=rope.original_context if rope.long_divisors else None,
        )
        if self.unused:
            others = f" (nor for {len(self.unused) - 1} more)" if len(self.unused) > 1 else ""
            name = self.architecture.name
            raise UnsupportedError(f"{self.where}: {name} as configured has no place for {min(self.unused)!r}{others}")
        return decoder

    def _ends(self) -> tuple[Linear, Linear]:
        table_name, head_name = (f"{self._name(role, None)}.weight" for role in ("token_embd", "output"))
        if self.config.tied and table_name not in self.tensors and head_name in self.tensors:
            table_name = head_name  # safetensors keeps one name of a shared tensor, and it may be either
        shape = (self.config.vocab_size, self.config.width)
        table = head = self._take(table_name, shape)
        if head_name in self.tensors or not self.config.tied:
            head = self._take(head_name, shape)
            if self.config.tied and _seem_equal(head, table):  # some tied models store the table twice
                head = table
        return (
            Linear("token_embd", None, _OUTER_MODULES["token_embd"], table),
            Linear("output", None, _OUTER_MODULES["output"], head),
        )

    def _layer(self, index: int) -> Layer:
        config = self.config
        window = config.window if config.windowed[index] else None
        rope = self.local_rope if window else self.rope
        if window and window >= config.context * max(config.rope.factor, 1):
            window = None  # it would never hide anything
        q, k, v, out = (self._linear(role, index) for role in (*QKV, "attn_output"))
        if self.gguf and self.architecture.gguf_interleaves:
            q, k = (reorder(x, interleaved_order(x.weight.n_rows, config.head_size).argsort()) for x in (q, k))
        scale, softcap = config.attention_scale, config.attention_softcap
        heads = Heads(config.n_heads, config.n_kv_heads, config.head_size, scale, window, softcap)
        q_norm, k_norm = (self._norm_if(role, index, config.head_size) for role in ("attn_q_norm", "attn_k_norm"))
        return Layer(
            attention_norm=self._norm("attn_norm", index, config.width),
            attention=Attention(heads, q, k, v, out, rope if config.roped[index] else None, q_norm, k_norm),
            feed_forward_norm=self._norm("ffn_norm", index, config.width),
            feed_forward=self._mixture(index) if "ffn_gate_inp" in self.architecture.modules else self._dense(index),
            attention_out_norm=self._norm_if("post_attention_norm", index, config.width),
            feed_forward_out_norm=self._norm_if("post_ffw_norm", index, config.width),
        )

    def _mixture(self, layer: int) -> Mixture:
        router = self._linear("ffn_gate_inp", layer)
        experts = tuple(self._dense(layer, expert) for expert in range(router.weight.n_rows))
        if len({tuple(x.weight.format for x in (e.gate, e.up, e.down) if x) for e in experts}) > 1:
            raise UnsupportedError(f"{self.where}: the experts of layer {layer} differ in their weight types")
        return Mixture(router, experts, self.config.n_experts_used or 1, self.config.renormalise)

    def _dense(self, layer: int, expert: int | None = None) -> FeedForward:
        gate = self._linear("ffn_gate", layer, expert) if "ffn_gate" in self.architecture.modules else None
        up, down = (self._linear(role, layer, expert) for role in FEED_FORWARD[1:])
        return FeedForward(self.config.activation, gate, up, down)

    def _linear(self, role: str, layer: int, expert: int | None = None) -> Linear:
        name, (n_rows, n_columns) = self._name(role, layer, expert), self.shapes[role]
        module = self._module(role, layer, expert)
        if self.gguf and expert is not None:
            return Linear(role, layer, module, self._gguf_expert(name, expert, n_rows, n_columns), expert=expert)
        siblings = QKV if role in QKV else FEED_FORWARD if role in FEED_FORWARD else (role,)
        fused = [r for r in siblings if r in self.architecture.modules and self._name(r, layer, expert) == name]
        heights = [self.shapes[each][0] for each in fused]
        weight = self._take(f"{name}.weight", (sum(heights), n_columns))
        bias = self._take(f"{name}.bias", (sum(heights),)) if role in self.config.biased else None
        if len(fused) > 1:
            first = sum(heights[: fused.index(role)])
            weight = weight.slice_rows(first, n_rows)
            bias = bias and Tensor.from_floats(bias.name, bias.to_floats()[first : first + n_rows])
        return Linear(role, layer, module, weight, bias, expert)

    def _gguf_expert(self, name: str, expert: int, n_rows: int, n_columns: int) -> Tensor:
        if f"{name}.0.weight" in self.tensors:  # early Mixtral files do not stack them
            return self._take(f"{name}.{expert}.weight", (n_rows, n_columns))
        stack = self._take(f"{name}_exps.weight", (self.config.n_experts or 0, n_rows, n_columns))
        return stack.slice_rows(expert * n_rows, n_rows)

    def _norm_if(self, role: str, layer: int, width: int) -> Norm | None:
        return self._norm(role, layer, width) if role in self.architecture.modules else None

    def _norm(self, role: str, layer: int | None, width: int) -> Norm:
        name, centred = self._name(role, layer), self.architecture.centred_norms
        gain = self._take(f"{name}.weight", (width,))
        if self.architecture.norm_offset and not self.gguf:
            gain = Tensor.from_floats(gain.name, gain.to_floats() + self.architecture.norm_offset)
        return Norm(gain, self.config.norm_eps, centred, self._take(f"{name}.bias", (width,)) if centred else None)

    def _name(self, role: str, layer: int | None, expert: int | None = None) -> str:
        if not self.gguf:
            return self._module(role, layer, expert)
        if layer is None:
            return role
        if role in QKV:  # any family may come either way
            return f"blk.{layer}.attn_qkv" if f"blk.{layer}.attn_qkv.weight" in self.tensors else f"blk.{layer}.{role}"
        return f"blk.{layer}.{self.architecture.gguf_names.get(role, role)}"

    def _module(self, role: str, layer: int | None, expert: int | None) -> str:
        if layer is None:
            return _OUTER_MODULES[role]
        return f"model.layers.{layer}.{self.architecture.modules[role].format(expert=expert)}"

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.tensors:
            raise ModelFileError(f"{self.where}: tensor {name!r} is missing")
        if (found := self.tensors[name].shape) != shape:
            raise ModelFileError(
                f"{self.where}: tensor {name!r} is {list(found)}, but the config implies {list(shape)}"
            )
        self.unused.discard(name)
        return self.tensors[name]


def _seem_equal(a: Tensor, b: Tensor) -> bool:
    """Training moves every row of a head, so a few rows tell a copy from one that was untied."""
    rows = (0, a.n_rows // 2, a.n_rows - 1)
    return all(np.array_equal(a.read(row, row + 1), b.read(row, row + 1)) for row in rows)
