"""A tiny adapter for the tiny Phi-3."""

from fuzz.common.models import header_for

_MODULES = {"layers.0.self_attn.qkv_proj": (128, 64), "layers.1.mlp.down_proj": (64, 96)}


def peft_files(dora=False):
    """As `write_files` takes them."""
    shapes = {}
    for module, (height, width) in _MODULES.items():
        stem = f"base_model.model.model.{module}"
        shapes |= {f"{stem}.lora_A.weight": [2, width], f"{stem}.lora_B.weight": [height, 2]}
        shapes |= {f"{stem}.lora_magnitude_vector": [height]} if dora else {}
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_dora": dora, "bias": "none"}
    config |= {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"layers\.\d+\.mlp\..*": 8}}
    return {"adapter_config.json": config, "adapter_model.safetensors": header_for(shapes)}
