"""An AnyMoE's TOML."""

import re

from fuzz.common.mutate import mutate_json
from pronk.model.adapters.anymoe_config import read_config


def mutate(data, random):
    """Most values read the same in JSON."""
    values = list(re.finditer(rb"(?<= = ).+", data))
    value = random.choice(values) if values else None
    return data[: value.start()] + mutate_json(value[0], random) + data[value.end() :] if value else data


def seeds():
    yield b"""[model]
model_id = "base"
quantized_filename = "m.gguf"
[anymoe]
dataset_json = "rows.json"
model_ids = ["one", "two"]
layers = [0, 1]
[anymoe.config]
lr = 0.01
training = false
gate_model_id = "gates"
loss_csv_path = "loss.csv"
[anymoe.config.expert_type.lora_adapter]
rank = 2
target_modules = ["gate_proj"]
"""


def run(data, folder):
    (folder / "anymoe.toml").write_bytes(data)
    read_config(folder / "anymoe.toml")
