"""RoPE's settings, and the frequencies that each way of stretching the context gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil, floor, log, pi, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.model.parts import Rope
from pronk.model.settings import Key, Settings
from pronk.quant.tensor import Tensor

THETA = Key("rope_theta", "rope.freq_base")
LOCAL_THETA = Key("rope_local_base_freq", "rope.freq_base_swa")
_TYPE = Key("rope_type", "rope.scaling.type")
_FACTOR = Key("factor", "rope.scaling.factor")
_ORIGINAL = Key("original_max_position_embeddings", "rope.scaling.original_context_length")
_BETA_FAST = Key("beta_fast", "rope.scaling.yarn_beta_fast")
_BETA_SLOW = Key("beta_slow", "rope.scaling.yarn_beta_slow")
_MAGNITUDE = Key("attention_factor", "rope.scaling.attn_factor")  # GGUF's multiplies YaRN's own; the other replaces it
_N_ROTATED = "rope.dimension_count"
_SHORT = Key("short_factor", "rope_factors_short.weight")
_LONG = Key("long_factor", "rope_factors_long.weight")
_DIVISORS = "rope_freqs.weight"
TENSORS = (_DIVISORS, _SHORT.gguf, _LONG.gguf)
YARN_BETAS = (32.0, 1.0)


@dataclass(frozen=True)
class RopeConfig:
    n_rotated: int  # elements of each head
    theta: float
    factor: float = 1.0  # divides every frequency or, under YaRN, the slow ones
    yarn_betas: tuple[float, float] | None = None  # turns in the original context between which YaRN blends
    original_context: int | None = None  # YaRN and LongRoPE
    divisors: tuple[float, ...] | None = None  # one for each frequency: Llama 3's, or LongRoPE's short ones
    long_divisors: tuple[float, ...] | None = None
    magnitude: float = 1.0

    def build(self) -> Rope:
        frequencies = self.unscaled()
        share = self._yarn_ramp(*self.yarn_betas) if self.yarn_betas else 1.0
        frequencies = frequencies * (1 - share + share / self.factor)
        long = tuple((frequencies / self.long_divisors).tolist()) if self.long_divisors else None
        return Rope(tuple((frequencies / (self.divisors or 1.0)).tolist()), self.magnitude, long)

    def unscaled(self) -> NDArray[np.float64]:
        return np.power(self.theta, -np.arange(0, self.n_rotated, 2, dtype=np.float64) / self.n_rotated)

    def _yarn_ramp(self, beta_fast: float, beta_slow: float) -> NDArray[np.float64]:
        def pair_making(turns: float) -> float:
            return self.n_rotated * (log(self.original_context or 1) - log(2 * pi * turns)) / (2 * log(self.theta))

        low, high = max(floor(pair_making(beta_fast)), 0), min(ceil(pair_making(beta_slow)), self.n_rotated - 1)
        return np.clip((np.arange(self.n_rotated // 2) - float(low)) / float(high - low or 0.001), 0.0, 1.0)


def from_hugging_face(settings: Settings, head_size: int, context: int) -> RopeConfig:
    """`settings` holds one flat set of RoPE parameters."""
    rope = _plain(settings, int(head_size * settings.positive("partial_rotary_factor", float, 1.0)), head_size)
    kind = settings.get(_TYPE, str) or settings.get("type", str)
    if not kind and (settings.raw(_LONG) or settings.raw(_FACTOR) not in (None, 1)):
        raise settings.invalid("RoPE is given a factor, but no rope_type to say how it applies")
    original = settings.positive(_ORIGINAL, int, context)
    if not kind or kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, factor=settings.positive(_FACTOR, float))
    if kind == "llama3":
        return replace(rope, divisors=_llama3_divisors(settings, rope, original))
    factor = settings.positive(_FACTOR, float, context / original)
    if kind in ("longrope", "su") or (kind == "yarn" and settings.raw(_LONG)):  # Phi-3 has used all three names
        short, long = (_divisors(settings, key.hf, settings.items(key, float), rope) for key in (_SHORT, _LONG))
        magnitude = settings.positive(_MAGNITUDE, float, sqrt(1 + log(max(factor, 1)) / log(max(original, 2))))
        return replace(rope, original_context=original, divisors=short, long_divisors=long, magnitude=magnitude)
    if kind != "yarn":
        raise settings.unsupported(f"RoPE scaling of type {kind!r}")
    settings.refuse_unless("truncate", True)
    rope = _yarn(settings, rope, factor, original)
    if (mscale := settings.get("mscale", float)) and (all_dim := settings.get("mscale_all_dim", float)):
        rope = replace(rope, magnitude=_yarn_magnitude(factor, mscale) / _yarn_magnitude(factor, all_dim))
    own = rope.magnitude * settings.positive("attn_factor", float, 1.0)  # vLLM's key, in DeepSeek-R1-0528-Qwen3-8B
    return replace(rope, magnitude=settings.positive(_MAGNITUDE, float, own))


def from_gguf(settings: Settings, tensors: Mapping[str, Tensor], head_size: int, context: int) -> RopeConfig:
    rope = _plain(settings, settings.positive(_N_ROTATED, int, head_size), head_size)
    settings.refuse_unless(_TYPE, "none", "linear", "yarn", "longrope")
    settings.refuse_unless("rope.scaling.yarn_truncate", True)
    settings.refuse_unless("rope.scaling.yarn_log_multiplier", 0)
    settings.refuse_unless("rope.scaling.alpha", 0)
    original = settings.positive(_ORIGINAL, int, context)
    factor = settings.get(_FACTOR, float) or settings.positive("rope.scale_linear", float, 1.0)
    if settings.raw(_TYPE) == "yarn":
        rope = _yarn(settings, rope, factor, original)
        # llama.cpp's converter puts two settings here: attention_factor, which is a magnitude and so above 1,
        # and attn_factor, which lessens YaRN's own.
        stated = settings.positive("rope.scaling.yarn_attn_factor", float, 1.0)
        rope = replace(rope, magnitude=stated if stated > 1 else stated * rope.magnitude)
    elif settings.raw(_TYPE) != "none":
        rope = replace(rope, factor=factor)

    def divisors(name: str) -> tuple[float, ...]:
        fits = name in tensors and tensors[name].shape == (rope.n_rotated // 2,)
        return _divisors(settings, name, tuple(tensors[name].to_floats().tolist()) if fits else (), rope)

    if _DIVISORS in tensors:
        rope = replace(rope, divisors=divisors(_DIVISORS))
    elif _SHORT.gguf in tensors or _LONG.gguf in tensors:
        rope = replace(
            rope, original_context=original, divisors=divisors(_SHORT.gguf), long_divisors=divisors(_LONG.gguf)
        )
    return replace(rope, magnitude=rope.magnitude * settings.positive(_MAGNITUDE, float, 1.0))


def to_gguf(rope: RopeConfig) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Metadata, without the architecture's prefix, and tensors."""
    metadata: dict[str, Any] = {
        _N_ROTATED: rope.n_rotated,
        THETA.gguf: rope.theta,
        _ORIGINAL.gguf: rope.original_context,
    }
    if rope.factor != 1 or rope.yarn_betas:
        metadata |= {_TYPE.gguf: "yarn" if rope.yarn_betas else "linear", _FACTOR.gguf: rope.factor}
    if rope.yarn_betas:
        metadata[_BETA_FAST.gguf], metadata[_BETA_SLOW.gguf] = rope.yarn_betas
    if (magnitude := rope.magnitude / (_yarn_magnitude(rope.factor) if rope.yarn_betas else 1)) != 1:
        metadata[_MAGNITUDE.gguf] = magnitude
    lists = {_SHORT.gguf if rope.long_divisors else _DIVISORS: rope.divisors, _LONG.gguf: rope.long_divisors}
    return metadata, {name: Tensor.from_floats(name, np.array(values)) for name, values in lists.items() if values}


def _plain(settings: Settings, n_rotated: int, head_size: int) -> RopeConfig:
    if n_rotated % 2 or not 0 < n_rotated <= head_size:
        raise settings.invalid(f"RoPE cannot turn {n_rotated} elements of a head of {head_size} in pairs")
    if (theta := settings.positive(THETA, float, 10000.0)) <= 1:
        raise settings.invalid(f"{settings.name(THETA)} is {theta}, but should be above 1")
    return RopeConfig(n_rotated, theta)


def _yarn(settings: Settings, rope: RopeConfig, factor: float, original: int) -> RopeConfig:
    betas = settings.positive(_BETA_FAST, float, YARN_BETAS[0]), settings.positive(_BETA_SLOW, float, YARN_BETAS[1])
    return replace(rope, factor=factor, yarn_betas=betas, original_context=original, magnitude=_yarn_magnitude(factor))


def _yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * log(max(factor, 1))


def _llama3_divisors(settings: Settings, rope: RopeConfig, original: int) -> tuple[float, ...]:
    """Pairs that turn often in the original context stay, those that turn seldom are slowed, and the rest blend."""
    low, high = settings.positive("low_freq_factor", float), settings.positive("high_freq_factor", float)
    turns = original * rope.unscaled() / (2 * pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return tuple((1 / (kept + (1 - kept) / settings.positive(_FACTOR, float))).tolist())


def _divisors(settings: Settings, name: str, values: tuple[float, ...], rope: RopeConfig) -> tuple[float, ...]:
    if len(values) != rope.n_rotated // 2 or not all(value > 0 for value in values):
        raise settings.invalid(f"{name} should hold {rope.n_rotated // 2} positive numbers")
    return values
