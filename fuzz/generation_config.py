"""generation_config.json, through to sampling with it."""

import json

from fuzz.common.models import model_folder, step_on_reference
from fuzz.common.mutate import mutate_json

mutate = mutate_json


def seeds():
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}
    yield json.dumps({"do_sample": True, "eos_token_id": [1, 2], **sampling}).encode()


def run(data, folder):
    for path in model_folder("llama3").iterdir():
        (folder / path.name).symlink_to(path)
    (folder / "generation_config.json").write_bytes(data)
    step_on_reference(folder)
