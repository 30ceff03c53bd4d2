"""A GGUF file's settings, and its tensors' types and shapes."""

from fuzz.common.models import describe_gguf, gguf_bytes, gguf_file, model_folder, step_on_reference
from fuzz.common.mutate import mutate_json
from pronk.model.architectures import BY_GGUF_NAME
from tests.tiny import FAMILIES

_KEYS = ("expert_count", "expert_used_count", "attention.scale", "rope.scale_linear", "rope.scaling.yarn_attn_factor")
_WORDS = [
    *BY_GGUF_NAME,
    *(f"{name}.{key}" for name in ("llama", "gemma3") for key in _KEYS),
    *("gemma3.rope.global.freq_base", "split.count", "general.alignment", "general.sampling.top_k", "yarn", "none"),
    *("rope_freqs.weight", "output.weight", "blk.0.attn_qkv.weight", "blk.0.attn_qkv.bias", "blk.0.ffn_up.0.weight"),
]


def mutate(data, random):
    return mutate_json(data, random, _WORDS)


def seeds():
    return [describe_gguf(gguf_file(family)) for family in FAMILIES]


def run(data, folder):
    (folder / "model.gguf").write_bytes(gguf_bytes(data))
    step_on_reference(folder / "model.gguf", tokenizer=model_folder("llama"))
