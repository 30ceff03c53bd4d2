"""What each quantization name means: the format of every matrix. The choices are llama.cpp's, so sizes compare."""

import re
from dataclasses import dataclass
from typing import TypeVar

from pronk.errors import OptionError
from pronk.model.parts import Decoder, Linear, Mixture
from pronk.quant import formats as f
from pronk.quant.formats import FloatFormat, WeightFormat


@dataclass(frozen=True)
class Mix:
    name: str
    base: WeightFormat  # of every matrix that no rule below picks out
    file_type: int  # GGUF's general.file_type


MIXES = {
    name: Mix(name, base, file_type)
    for name, base, file_type in (
        ("f32", f.F32, 0),
        ("f16", f.F16, 1),
        ("bf16", f.BF16, 32),
        ("q8_0", f.Q8_0, 7),
        ("q6_k", f.Q6_K, 18),
        ("q5_k", f.Q5_K, 16),
        ("q5_k_s", f.Q5_K, 16),
        ("q5_k_m", f.Q5_K, 17),
        ("q5_1", f.Q5_1, 9),
        ("q5_0", f.Q5_0, 8),
        ("q4_k", f.Q4_K, 14),
        ("q4_k_s", f.Q4_K, 14),
        ("q4_k_m", f.Q4_K, 15),
        ("q4_1", f.Q4_1, 3),
        ("q4_0", f.Q4_0, 2),
        ("iq4_nl", f.IQ4_NL, 25),
        ("iq4_xs", f.IQ4_XS, 30),
        ("mxfp4", f.MXFP4, 38),
        ("q3_k", f.Q3_K, 11),
        ("q3_k_s", f.Q3_K, 11),
        ("q3_k_m", f.Q3_K, 12),
        ("q3_k_l", f.Q3_K, 13),
        ("q2_k", f.Q2_K, 10),
        ("q2_k_s", f.Q2_K, 21),
    )
}
_SINGLE_FORMATS = {name: mix.base for name, mix in MIXES.items() if name == mix.base.name.lower()}
_ALIASES = {"2": "q2k", "3": "q3k", "4": "q4k", "5": "q5k", "6": "q6k", "8": "q80"}
_ALIASES |= {"float32": "f32", "fp32": "f32", "float16": "f16", "fp16": "f16", "bfloat16": "bf16"}

# For rows that are not whole blocks of 256. Those that are not whole blocks of 32 either stay in floats.
_FALLBACKS: dict[WeightFormat, WeightFormat] = {
    f.Q2_K: f.IQ4_NL,
    f.Q3_K: f.IQ4_NL,
    f.IQ4_XS: f.IQ4_NL,
    f.Q4_K: f.Q5_0,
    f.Q5_K: f.Q5_1,
    f.Q6_K: f.Q8_0,
}

Named = TypeVar("Named")


def find_mix(name: str) -> Mix:
    return _look_up(name, MIXES)


def find_format(name: str) -> WeightFormat:
    return _look_up(name, _SINGLE_FORMATS)


def _look_up(name: str, choices: dict[str, Named]) -> Named:
    bare = re.sub(r"[\s_-]", "", str(name)).lower()
    for choice, meaning in choices.items():
        if choice.replace("_", "") == _ALIASES.get(bare, bare):
            return meaning
    raise OptionError(f"unknown quantization type {name!r}; choose from {', '.join(choices)}", "quantize")


def fallback(wanted: WeightFormat, linear: Linear) -> WeightFormat:
    """`wanted`, or its stand-in if the rows do not fill its blocks."""
    in_floats = f.BF16 if linear.weight.format is f.BF16 else f.F16
    choices = (wanted, _FALLBACKS.get(wanted, in_floats), in_floats)
    return next(choice for choice in choices if linear.weight.n_columns % choice.block == 0)


def wanted_format(mix: Mix, linear: Linear, decoder: Decoder, has_importance: bool) -> WeightFormat:
    if isinstance(mix.base, FloatFormat) or mix.base is f.Q8_0:
        return mix.base
    if linear.layer is None:
        return f.Q6_K if linear.weight is decoder.head.weight else mix.base
    n, n_layers, layer = linear.layer, len(decoder.layers), decoder.layers[linear.layer]
    attention = layer.attention
    is_early = n < n_layers // 8
    is_sensitive = is_early or n >= 7 * n_layers // 8 or (n - n_layers // 8) % 3 == 2
    queries_per_key = attention.heads.n_heads // attention.heads.n_kv_heads
    # With eight experts, as in Mixtral, attention is so small a share that more bits there cost little.
    has_8_experts = isinstance(layer.feed_forward, Mixture) and len(layer.feed_forward.experts) == 8
    is_fused = linear.module == attention.q.module == attention.v.module

    rules: dict[str, WeightFormat | None]  # by mix; None leaves the base
    if is_fused:
        rules = {"q3_k_m": f.Q4_K, "q3_k_l": f.Q4_K, "q4_k_m": f.Q5_K, "q5_k_m": f.Q6_K}
    elif linear.role in ("attn_k", "attn_v") and has_8_experts:
        return f.Q8_0
    elif linear.role == "attn_v":
        rules = {
            "q2_k": f.Q4_K if queries_per_key >= 4 else f.Q3_K,
            "q2_k_s": f.Q4_K if queries_per_key >= 4 else None,
            "q3_k_m": f.Q5_K if n < 2 else f.Q4_K,
            "q3_k_l": f.Q5_K,
            "q4_k_s": f.Q5_K if n < 4 else None,
            **dict.fromkeys(("iq4_nl", "iq4_xs"), f.Q5_K if queries_per_key >= 4 else None),
            **dict.fromkeys(("q4_k_m", "q5_k_m"), f.Q6_K if is_sensitive else None),
        }
        is_70b = n_layers == 80 and queries_per_key > 1
        if is_70b and (rules.get(mix.name) or mix.base) in (f.Q3_K, f.Q4_K):
            return f.Q5_K
    elif linear.role == "attn_output" and has_8_experts:
        rules = dict.fromkeys(("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs"), f.Q5_K)
    elif linear.role == "attn_output":
        rules = {"q2_k": f.Q3_K, "q3_k_m": f.Q4_K, "q3_k_l": f.Q5_K}
    elif linear.role == "ffn_down":
        rules = {
            "q2_k": f.Q3_K,
            "q2_k_s": f.Q4_K if is_early else None,
            "q3_k_m": f.Q5_K if n < n_layers // 16 else f.Q4_K,
            "q3_k_l": f.Q5_K,
            "q4_k_s": f.Q5_K if is_early else None,
            "q4_0": f.Q4_1 if is_early and has_importance else None,
            "q5_0": f.Q5_1 if is_early and has_importance else None,
            **dict.fromkeys(("iq4_nl", "iq4_xs"), f.Q5_K if is_early and not has_importance else None),
            **dict.fromkeys(("q4_k_m", "q5_k_m"), f.Q6_K if is_sensitive else None),
        }
    else:
        rules = {}
    return rules.get(mix.name) or mix.base
