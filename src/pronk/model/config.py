"""A model's sizes and settings: read from config.json or GGUF metadata, and written to the latter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pronk.errors import UnsupportedError
from pronk.model import rope as ropes
from pronk.model.architectures import (
    ATTENTION,
    BY_GGUF_NAME,
    BY_MODEL_TYPE,
    FEED_FORWARD,
    LLAMA,
    MIXTRAL,
    QKV,
    Architecture,
)
from pronk.model.parts import Activation
from pronk.model.quirks import corrected_metadata
from pronk.model.rope import RopeConfig
from pronk.model.settings import Key, Settings
from pronk.quant.tensor import Tensor

MAX_LAYERS = 1024
MAX_HEAD_SIZE = 1024
MAX_CONTEXT = 1 << 24  # a file that claims more gets this

# Fields of `Config` that both formats state directly.
_SIZES = {
    "n_layers": Key("num_hidden_layers", "block_count"),
    "width": Key("hidden_size", "embedding_length"),
    "inner_width": Key("intermediate_size", "feed_forward_length"),
    "n_heads": Key("num_attention_heads", "attention.head_count"),
    "n_kv_heads": Key("num_key_value_heads", "attention.head_count_kv"),
    "head_size": Key("head_dim", "attention.key_length"),
    "context": Key("max_position_embeddings", "context_length"),
}
_FEATURES: dict[str, tuple[Key, Any]] = {
    "window": (Key("sliding_window", "attention.sliding_window"), int),
    "attention_softcap": (Key("attn_logit_softcapping", "attn_logit_softcapping"), float),
    "logit_softcap": (Key("final_logit_softcapping", "final_logit_softcapping"), float),
    "n_experts": (Key("num_local_experts", "expert_count"), int),
    "n_experts_used": (Key("num_experts_per_tok", "expert_used_count"), int),
    "expert_width": (Key("moe_intermediate_size", "expert_feed_forward_length"), int),
}
_RMS_EPS = Key("rms_norm_eps", "attention.layer_norm_rms_epsilon")
_CENTRED_EPS = Key("norm_epsilon", "attention.layer_norm_epsilon")
_WINDOWED = Key("layer_types", "attention.sliding_window_pattern")
_ROPED = Key("no_rope_layers", "attention.rope_pattern")  # despite its name, 1 means that the layer has RoPE
_RENORMALISE = Key("norm_topk_prob", "expert_weights_norm")
_SCALE = Key("query_pre_attn_scalar", "attention.scale")  # GGUF's is the factor itself
_VALUE_SIZE = "attention.value_length"
_UNSUPPORTED_IN_GGUF = (
    *("attention.max_alibi_bias", "attention.clamp_kqv", "expert_shared_count", "pooling_type"),
    *("attention.temperature_scale", "rope.scaling_beta"),  # Ministral 3's, as llama.cpp and Ollama name it
)
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation.SILU),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Activation.GELU_TANH),
    "relu": Activation.RELU,
}


@dataclass(frozen=True, kw_only=True)
class Config:
    n_layers: int
    width: int
    inner_width: int
    n_heads: int
    n_kv_heads: int
    head_size: int
    context: int
    vocab_size: int  # rows of the embedding, which may be padded past the tokenizer
    tied: bool
    norm_eps: float
    activation: Activation
    biased: tuple[str, ...]  # roles
    attention_scale: float
    rope: RopeConfig
    local_rope: RopeConfig | None  # for layers with a window, where theirs differs
    roped: tuple[bool, ...]  # for each layer
    windowed: tuple[bool, ...]
    window: int | None
    attention_softcap: float | None
    logit_softcap: float | None
    n_experts: int | None
    n_experts_used: int | None
    expert_width: int | None  # None is `inner_width`
    renormalise: bool


def from_hugging_face(raw: Mapping[str, Any], where: str) -> tuple[Architecture, Config]:
    architecture, settings = _hugging_face_settings(raw, where)
    common = _read_common(architecture, settings)
    n_layers = common["n_layers"]

    def declared(key: Key | str, kind: Any) -> Any:
        return settings.get(key, kind) if settings.name(key) in architecture.defaults else None

    features: dict[str, Any] = {name: declared(key, kind) or None for name, (key, kind) in _FEATURES.items()}
    if declared("use_sliding_window", bool) is False:
        features["window"] = None
    interval = declared("no_rope_layer_interval", int)
    roped = (interval and settings.items(_ROPED, bool, n_layers)) or _all_but_every(interval, n_layers)
    windowed = (False,) * n_layers
    if features["window"]:
        windowed = _hugging_face_windows(architecture, settings, roped)
    activation = settings.get("hidden_activation" if architecture.scales_embedding else "hidden_act", str)
    if activation is not None and activation not in _ACTIVATIONS:
        raise settings.unsupported(f"the activation {activation!r}")
    switched = [role for key, roles in architecture.bias_switches.items() if settings.get(key, bool) for role in roles]
    rope, local_rope = _hugging_face_ropes(architecture, settings, common["head_size"], common["context"])
    config = Config(
        **common,
        **features,
        vocab_size=settings.positive("vocab_size", int),
        tied=bool(settings.get("tie_word_embeddings", bool)),
        activation=_ACTIVATIONS[activation] if activation else architecture.activation,
        biased=(*architecture.biases, *switched),
        attention_scale=(declared(_SCALE, float) or common["head_size"]) ** -0.5,
        rope=rope,
        local_rope=local_rope,
        roped=roped,
        windowed=windowed,
        renormalise=declared(_RENORMALISE, bool) is not False,
    )
    return architecture, _checked(architecture, config, settings)


def from_gguf(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], where: str) -> tuple[Architecture, Config]:
    architecture, settings = _gguf_settings(metadata, where)
    common = _read_common(architecture, settings)
    features: dict[str, Any] = {name: settings.get(key, kind) or None for name, (key, kind) in _FEATURES.items()}
    n_layers, head_size = common["n_layers"], common["head_size"]
    settings.refuse_unless(_VALUE_SIZE, head_size)

    def pattern(key: Key) -> tuple[bool, ...]:
        if isinstance(settings.raw(key), list):
            return settings.items(key, bool, n_layers) or (True,) * n_layers
        return _all_but_every(settings.get(key, int), n_layers)

    rope = ropes.from_gguf(settings, tensors, head_size, common["context"])
    local_rope = None
    if ropes.LOCAL_THETA.gguf in architecture.gguf_defaults:
        local_rope = RopeConfig(rope.n_rotated, settings.positive(ropes.LOCAL_THETA, float))
    fused_bias = QKV if "blk.0.attn_qkv.bias" in tensors else ()
    config = Config(
        **common,
        **features,
        vocab_size=table.n_rows if (table := tensors.get("token_embd.weight")) else 1,
        tied="output.weight" not in tensors,
        activation=architecture.activation,
        biased=tuple(r for r in ATTENTION + FEED_FORWARD if r in fused_bias or f"blk.0.{r}.bias" in tensors),
        attention_scale=1.0,
        rope=rope,
        local_rope=local_rope,
        roped=pattern(_ROPED),
        windowed=pattern(_WINDOWED),
        renormalise=settings.get(_RENORMALISE, bool) is not False,
    )
    scale = settings.positive(_SCALE, float, llama_cpp_scale(architecture, config))
    return architecture, _checked(architecture, replace(config, attention_scale=scale), settings)


def to_gguf(architecture: Architecture, config: Config) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata, and the tensors that GGUF keeps RoPE's settings in."""
    metadata, tensors = ropes.to_gguf(config.rope)
    metadata |= {key.gguf: getattr(config, name) for name, key in _SIZES.items()}
    for name, (key, kind) in _FEATURES.items():  # a zero overrides llama.cpp's default
        metadata[key.gguf] = getattr(config, name) or (kind(0) if key.gguf in architecture.gguf_defaults else None)
    metadata |= {_eps_key(architecture).gguf: config.norm_eps, _VALUE_SIZE: config.head_size}
    if config.window:
        metadata[_WINDOWED.gguf] = np.array(config.windowed)
    if _ROPED.gguf in architecture.gguf_defaults:
        metadata[_ROPED.gguf] = np.array(config.roped)
    if config.local_rope:
        metadata[ropes.LOCAL_THETA.gguf] = config.local_rope.theta
    if config.attention_scale != llama_cpp_scale(architecture, config):
        metadata[_SCALE.gguf] = config.attention_scale
    if not config.renormalise:
        metadata[_RENORMALISE.gguf] = False
    return {f"{architecture.gguf_name}.{key}": value for key, value in metadata.items() if value is not None}, tensors


def llama_cpp_scale(architecture: Architecture, config: Config) -> float:
    is_27b = config.n_layers == architecture.gguf_27b_layers
    return float((config.width / config.n_heads if is_27b else config.head_size) ** -0.5)


def _hugging_face_settings(raw: Mapping[str, Any], where: str) -> tuple[Architecture, Settings]:
    settings = Settings(raw, where)
    own = {**raw, **settings.table("text_config")}
    for part in (raw, own):  # a multimodal model and its text part must both be known
        architecture = _find(BY_MODEL_TYPE, Settings(part, where).positive("model_type", str), where)
    if method := settings.table("quantization_config") or settings.table("quantization"):
        quantizer = method.get("quant_method", "mlx" if "group_size" in method else "bitsandbytes")
        raise UnsupportedError(f"{where}: weights quantized by {quantizer!r} are not supported; use floats or a GGUF")
    for head in settings.items("architectures", str):
        if not head.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise settings.unsupported(f"the class {head!r}, which does not generate text,")
    renamed = {"num_local_experts": own["num_experts"]} if "num_experts" in own else {}
    settings = Settings({_RMS_EPS.hf: 1e-6, **architecture.defaults, **own, **renamed}, where)
    settings.refuse_unless("use_bidirectional_attention", False)
    settings.refuse_unless("is_causal", True)
    settings.refuse_unless("decoder_sparse_step", 1)
    settings.refuse_unless("mlp_only_layers", [])
    return architecture, settings


def _gguf_settings(metadata: Mapping[str, Any], where: str) -> tuple[Architecture, Settings]:
    general = Settings(metadata, where)
    general.refuse_unless("general.type", "model")
    general.refuse_unless("prism.hadamard.version")  # the weights are rotated
    name = general.positive("general.architecture", str)
    architecture = _find(BY_GGUF_NAME, name, where)
    defaults = {f"{name}.{key}": value for key, value in architecture.gguf_defaults.items()}
    settings = Settings(defaults | corrected_metadata(metadata), where, f"{name}.")
    settings.refuse_unless("attention.causal", True)
    settings.refuse_unless("expert_gating_func", 0, 1)  # unset, or softmax
    for key in _UNSUPPORTED_IN_GGUF:
        settings.refuse_unless(key, 0)
    has_experts = settings.get(_FEATURES["n_experts"][0], int)
    return MIXTRAL if architecture is LLAMA and has_experts else architecture, settings


def _find(known: Mapping[str, Architecture], name: str, where: str) -> Architecture:
    if name not in known:
        raise UnsupportedError(f"{where}: the architecture {name!r} is not supported, only {', '.join(sorted(known))}")
    return known[name]


def _read_common(architecture: Architecture, settings: Settings) -> dict[str, Any]:
    width, n_heads = (settings.positive(_SIZES[name], int) for name in ("width", "n_heads"))
    defaults = {"n_kv_heads": n_heads, "head_size": width // n_heads}
    sizes = {name: settings.positive(key, int, defaults.get(name)) for name, key in _SIZES.items()}
    for name, limit in (("n_layers", MAX_LAYERS), ("head_size", MAX_HEAD_SIZE)):
        if sizes[name] > limit:
            raise settings.unsupported(f"{settings.name(_SIZES[name])} = {sizes[name]}, which is above {limit},")
    if n_heads % sizes["n_kv_heads"]:
        raise settings.invalid(f"{n_heads} heads cannot share {sizes['n_kv_heads']} key-value heads evenly")
    return {**sizes, "norm_eps": settings.positive(_eps_key(architecture), float)}


def _eps_key(architecture: Architecture) -> Key:
    return _CENTRED_EPS if architecture.centred_norms else _RMS_EPS


def _all_but_every(period: int | None, n_layers: int) -> tuple[bool, ...]:
    return tuple(not period or (layer + 1) % period != 0 for layer in range(n_layers))


def _hugging_face_windows(architecture: Architecture, settings: Settings, roped: tuple[bool, ...]) -> tuple[bool, ...]:
    if kinds := settings.items(_WINDOWED, str, len(roped)):
        if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
            raise settings.unsupported(f"the layer type {min(unknown)!r}")
        return tuple(kind == "sliding_attention" for kind in kinds)
    rule = {
        "max_window_layers": settings.get("max_window_layers", int) or 0,
        "sliding_window_pattern": settings.get("sliding_window_pattern", int) or 1,
        _ROPED.hf: roped,
    }
    return tuple(architecture.slides(rule, layer) for layer in range(len(roped)))


def _hugging_face_ropes(
    architecture: Architecture, settings: Settings, head_size: int, context: int
) -> tuple[RopeConfig, RopeConfig | None]:
    """Older files spread these over the top level and `rope_scaling`; newer ones gather them in `rope_parameters`."""

    def read(theta: Key, parameters: Mapping[str, Any]) -> RopeConfig:
        flat = {ropes.THETA.hf: settings.raw(theta), "partial_rotary_factor": settings.raw("partial_rotary_factor")}
        flat |= parameters
        if original := settings.raw("original_max_position_embeddings"):
            flat["original_max_position_embeddings"] = original
        return ropes.from_hugging_face(Settings(flat, settings.where), head_size, context)

    scaling, parameters = settings.table("rope_scaling"), settings.table("rope_parameters")
    by_layer = Settings(parameters, settings.where)
    if ropes.LOCAL_THETA.hf not in architecture.defaults:
        if "full_attention" in parameters:
            raise settings.unsupported("rope_parameters for each layer type")
        return read(ropes.THETA, parameters | scaling), None
    full, sliding = by_layer.table("full_attention") | scaling, by_layer.table("sliding_attention")
    return read(ropes.THETA, full), read(ropes.LOCAL_THETA, sliding)


def _checked(architecture: Architecture, config: Config, settings: Settings) -> Config:
    if "ffn_gate_inp" in architecture.modules and not 0 < (config.n_experts_used or 0) <= (config.n_experts or 0):
        raise settings.invalid(f"a token cannot go to {config.n_experts_used} of {config.n_experts} experts")
    if config.rope.n_rotated != config.head_size and "partial_rotary_factor" not in architecture.defaults:
        raise settings.unsupported(f"RoPE on only part of each head in {architecture.name}")
    if not config.window or not any(config.windowed):
        return replace(config, window=None, windowed=(False,) * config.n_layers)
    return config
