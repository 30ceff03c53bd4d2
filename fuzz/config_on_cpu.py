"""config.json with fixed weights, so that odd settings reach the compiled kernels."""

import json

from fuzz import config
from fuzz.common.models import model_folder, step
from tests.tiny import settings_of

_FAMILIES = ("llama_yarn", "phi3", "gemma2", "qwen3_moe")
mutate = config.mutate


def seeds():
    return [json.dumps({"family": family, **settings_of(family)}).encode() for family in _FAMILIES]


def run(data, folder):
    family = next((name for name in _FAMILIES if name.encode() in data), _FAMILIES[0])
    for path in model_folder(family).iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    (folder / "config.json").write_bytes(data)
    step(folder, device="cpu", cache_tokens=256)
