"""An X-LoRA's config, classifier and ordering file."""

import json

from fuzz.common.adapters import peft_files
from fuzz.common.models import header_for, model_folder, step_on_reference, write_files
from fuzz.common.mutate import mutate_json

mutate = mutate_json


def seeds():
    config = {"adapters": {"a": "a", "b": "b"}, "layerwise_scalings": True, "top_k_lora": 1, "enable_softmax": True}
    config |= {"softmax_temperature": 1.0, "scaling_pass_value": 0.0, "global_scaling_weight": 1.0}
    layers = {"model.layers.0.self_attn.qkv_proj": 0, "model.layers.1.mlp.down_proj": 1}
    classifier = header_for({"inner.0.weight": [8, 64], "inner.0.bias": [8], "last.weight": [4, 8]})
    files = {"xlora_config.json": config, "order.json": {"order": ["a", "b"], "layers": layers}}
    yield json.dumps(files | {"xlora_classifier.safetensors": classifier}).encode()


def run(data, folder):
    for name in "ab":
        (folder / name).mkdir()
        write_files(folder / name, json.dumps(peft_files()))
    write_files(folder, data)
    step_on_reference(model_folder("phi3"), xlora=folder, xlora_order=folder / "order.json")
