"""The headers of safetensors files, and the index of shards."""

import json

from fuzz.common.models import add_tokenizer, header_for, shapes_for, step_on_reference, write_files
from fuzz.common.mutate import mutate_json
from tests.tiny import settings_of

_SETTINGS = settings_of("phi3") | {"num_hidden_layers": 1}


def mutate(data, random):
    return mutate_json(data, random, ["F16", "BF16", "I8", "__metadata__", "lm_head.weight"])


def seeds():
    header = header_for(shapes_for(_SETTINGS))
    yield json.dumps({"model.safetensors": header}).encode()
    places = {name: f"model_{number % 2}.safetensors" for number, name in enumerate(header)}
    shards = {shard: {name: header[name] for name in header if places[name] == shard} for shard in places.values()}
    yield json.dumps({"model.safetensors.index.json": {"weight_map": places}, **shards}).encode()


def run(data, folder):
    write_files(folder, data)
    (folder / "config.json").write_text(json.dumps(_SETTINGS))
    add_tokenizer(folder)
    step_on_reference(folder)
