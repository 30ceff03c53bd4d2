"""config.json, with weights made to fit it."""

import json
from functools import partial

from fuzz.common.models import add_tokenizer, header_for, safetensors_bytes, shapes_for, step_on_reference
from fuzz.common.mutate import mutate_json
from pronk.formats.json_file import read_object
from pronk.model.architectures import ARCHITECTURES, BY_MODEL_TYPE
from tests.tiny import FAMILIES, settings_of

_WORDS = [
    *BY_MODEL_TYPE,
    *sorted({key for architecture in ARCHITECTURES.values() for key in architecture.defaults}),
    *("text_config", "architectures", "quantization_config", "layer_types", "no_rope_layers", "hidden_act"),
    *("sliding_attention", "full_attention", "type", "yarn", "su", "beta_fast", "beta_slow", "attention_factor"),
    *("attn_factor", "mscale", "mscale_all_dim", "num_experts", "rope_scaling", "rope_parameters"),
]
mutate = partial(mutate_json, words=_WORDS)


def seeds():
    return [json.dumps(settings_of(family)).encode() for family in FAMILIES]


def run(data, folder):
    (folder / "config.json").write_bytes(data)
    shapes = shapes_for(read_object(folder / "config.json"))
    (folder / "model.safetensors").write_bytes(safetensors_bytes(header_for(shapes)))
    add_tokenizer(folder)
    step_on_reference(folder)
