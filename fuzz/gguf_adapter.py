"""A LoRA adapter in GGUF, merged into a model with experts."""

import json

from fuzz.common.models import gguf_bytes, model_folder, step_on_reference
from fuzz.common.mutate import mutate_json

mutate = mutate_json


def seeds():
    metadata = {"general.architecture": "llama", "general.type": "adapter", "adapter.lora.alpha": 4.0}
    factors = {
        "token_embd": ([320, 2], [64, 2]),
        "blk.0.attn_k": ([2, 64], [32, 2]),
        "blk.1.ffn_up_exps": ([4, 2, 64], [4, 96, 2]),
    }
    tensors = {f"{name}.weight.lora_{'ab'[n]}": [0, *pair[n]] for name, pair in factors.items() for n in (0, 1)}
    yield json.dumps([metadata, tensors]).encode()


def run(data, folder):
    (folder / "adapter.gguf").write_bytes(gguf_bytes(data))
    step_on_reference(model_folder("mixtral"), merge=folder / "adapter.gguf")
