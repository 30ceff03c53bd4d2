"""The model families. Each states only how it differs from the plainest; `docs/models.md` shows how to add one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pronk.model.parts import Activation

QKV = ("attn_q", "attn_k", "attn_v")
ATTENTION = (*QKV, "attn_output")
FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")

# A layer's parts: GGUF's name for each, and its module in Hugging Face. Roles that share a module are fused, in order.
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str  # config.json's model_type
    gguf_name: str
    modules: Mapping[str, str] = field(default_factory=_MODULES.copy)
    # What transformers assumes where config.json is silent. An optional feature is read only if it is listed here.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    biases: tuple[str, ...] = ()  # roles that always have one
    bias_switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # config.json's key, and its roles
    activation: Activation = Activation.SILU
    centred_norms: bool = False  # LayerNorm with a bias, not RMSNorm
    norm_offset: float = 0.0  # which Hugging Face's gains lack, and GGUF's include
    scales_embedding: bool = False  # by the square root of the width
    # Whether a layer has the window, if config.json has no layer_types.
    slides: Callable[[Mapping[str, Any], int], bool] = lambda config, layer: True

    gguf_names: Mapping[str, str] = field(default_factory=dict)  # roles that GGUF fuses
    gguf_interleaves: bool = False  # the rows of q and k are reordered so that RoPE's pairs are adjacent
    gguf_defaults: Mapping[str, Any] = field(default_factory=dict)  # what to assume where the file is silent
    gguf_rope_tensors: bool = False  # llama.cpp accepts a divisor for each frequency
    gguf_always_tied: bool = False
    gguf_27b_layers: int | None = None  # at this depth, llama.cpp scales scores by width / heads, not the head size


def _experts(block: str, gate: str, up: str, down: str) -> dict[str, str]:
    each = {
        role: f"{block}.experts.{{expert}}.{name}" for role, name in zip(FEED_FORWARD, (gate, up, down), strict=True)
    }
    return {"ffn_gate_inp": f"{block}.gate", **each}


LLAMA = Architecture(
    "llama",
    "llama",
    defaults={"max_position_embeddings": 2048},
    bias_switches={"attention_bias": ATTENTION, "mlp_bias": FEED_FORWARD},
    gguf_interleaves=True,
    gguf_rope_tensors=True,
)
MISTRAL = replace(
    LLAMA,
    name="mistral",
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    bias_switches={},
)
MIXTRAL = replace(
    MISTRAL,
    name="mixtral",
    modules=_MODULES | _experts("block_sparse_moe", "w1", "w3", "w2"),
    defaults={
        **MISTRAL.defaults,
        **{"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        **{"num_local_experts": 8, "num_experts_per_tok": 2},
    },
)
SMOLLM3 = replace(
    LLAMA,
    name="smollm3",
    gguf_name="smollm3",
    defaults={
        **{"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
        **{"use_sliding_window": False, "sliding_window": None, "no_rope_layer_interval": 4},
    },
    slides=lambda config, layer: not config["no_rope_layers"][layer],
    gguf_defaults={"attention.rope_pattern": 4},
    gguf_rope_tensors=False,
)
STARCODER2 = Architecture(
    "starcoder2",
    "starcoder2",
    modules={role: module for role, module in _MODULES.items() if role != "ffn_gate"}
    | {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
    defaults={
        **{"num_key_value_heads": 2, "norm_epsilon": 1e-5, "tie_word_embeddings": True},
        **{"use_bias": True, "sliding_window": None},
    },
    bias_switches={"use_bias": ATTENTION + FEED_FORWARD},
    activation=Activation.GELU_TANH,
    centred_norms=True,
    gguf_defaults={"attention.sliding_window": 4096},  # every published size has it, but llama.cpp's converter drops it
)
QWEN2 = Architecture(
    "qwen2",
    "qwen2",
    defaults={"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
    biases=QKV,
    slides=lambda config, layer: layer >= config["max_window_layers"],
)
QWEN3 = replace(
    QWEN2,
    name="qwen3",
    gguf_name="qwen3",
    modules=_MODULES | _HEAD_NORMS,
    defaults={**QWEN2.defaults, "head_dim": 128},
    biases=(),
    bias_switches={"attention_bias": ATTENTION},
)
QWEN3_MOE = Architecture(
    "qwen3_moe",
    "qwen3moe",
    modules=_MODULES | _HEAD_NORMS | _experts("mlp", "gate_proj", "up_proj", "down_proj"),
    defaults={
        **{"num_key_value_heads": 4, "use_sliding_window": False, "sliding_window": 4096},
        **{"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False},
    },
    bias_switches=QWEN3.bias_switches,
)
PHI3 = Architecture(
    "phi3",
    "phi3",
    modules=_MODULES | dict.fromkeys(QKV, "self_attn.qkv_proj") | dict.fromkeys(FEED_FORWARD[:2], "mlp.gate_up_proj"),
    defaults={
        **{"rms_norm_eps": 1e-5, "sliding_window": None},
        **{"partial_rotary_factor": 1.0, "original_max_position_embeddings": 4096},
    },
    gguf_names=dict.fromkeys(QKV, "attn_qkv") | {"ffn_gate": "ffn_up"},
    gguf_rope_tensors=True,
)
_GEMMA_DEFAULTS = {
    **{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "tie_word_embeddings": True},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
    "sliding_window": 4096,
}
GEMMA2 = Architecture(
    "gemma2",
    "gemma2",
    modules=_MODULES
    | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    defaults={
        **_GEMMA_DEFAULTS,
        **{"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    },
    bias_switches={"attention_bias": ATTENTION},
    activation=Activation.GELU_TANH,
    norm_offset=1.0,
    scales_embedding=True,
    slides=lambda config, layer: layer % 2 == 0,
    gguf_defaults={
        **{"attention.sliding_window": 4096, "attention.sliding_window_pattern": 2},
        **{"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    },
    gguf_always_tied=True,
    gguf_27b_layers=46,
)
GEMMA3 = replace(
    GEMMA2,
    name="gemma3_text",
    gguf_name="gemma3",
    modules={**GEMMA2.modules, **_HEAD_NORMS},
    defaults={
        **_GEMMA_DEFAULTS,
        **{"vocab_size": 262208, "max_position_embeddings": 131072, "final_logit_softcapping": None},
        **{"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6},
    },
    slides=lambda config, layer: (layer + 1) % config["sliding_window_pattern"] != 0,
    gguf_defaults={
        **{"attention.sliding_window_pattern": 6, "attention.layer_norm_rms_epsilon": 1e-6},
        **{"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4},
    },
    gguf_always_tied=False,
    gguf_27b_layers=62,
)

ARCHITECTURES = {each.name: each for each in list(globals().values()) if isinstance(each, Architecture)}
# Every name that a file may give. Gemma 3 and Mistral Small 3 come with a vision tower, which is left alone.
BY_MODEL_TYPE = ARCHITECTURES | {"gemma3": GEMMA3, "mistral3": MISTRAL, "ministral": MISTRAL}
BY_GGUF_NAME = {each.gguf_name: each for each in ARCHITECTURES.values()} | {"llama": LLAMA, "mistral3": MISTRAL}
