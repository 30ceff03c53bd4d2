"""ONNX folders, whole and split. An input is a file's name, a line end, and that file's new content."""

import json
import shutil
from contextlib import suppress
from functools import cache

import onnx
from google.protobuf.message import DecodeError

from fuzz.common.models import model_folder, new_folder, step
from fuzz.common.mutate import mutate_json
from pronk.api.onnx import describe_onnx, export_onnx
from pronk.model.checkpoint import open_checkpoint

_WHOLE, _SPLIT = ("model.onnx", "genai_config.json"), ("embed.onnx", "decoder-merge-0.onnx", "head.onnx", "config.json")
_GENAI = {
    "model": {
        **{"type": "llama", "context_length": 64, "vocab_size": 320, "eos_token_id": [2]},
        "decoder": {
            **{"filename": "model.onnx", "head_size": 16, "hidden_size": 64, "num_hidden_layers": 2},
            "inputs": {"input_ids": "input_ids", "past_key_names": "past_key_values.%d.key"},
            "outputs": {"logits": "logits", "present_key_names": "present.%d.key"},
        },
    },
    "search": {"past_present_share_buffer": False, "top_k": 5},
}
_SMALL_LIMIT = 192_000_000  # at which pronk reads the weights itself


def mutate(data, random):
    name, _, content = data.partition(b"\n")
    if name.endswith(b".json"):
        return name + b"\n" + mutate_json(content, random)
    with suppress(DecodeError, ValueError, IndexError, TypeError):
        model = onnx.ModelProto.FromString(content)
        graph = model.graph
        types = [value.type.tensor_type for value in (*graph.input, *graph.output)]
        axes = [axis for each in types for axis in each.shape.dim]
        kinds = [graph.input, graph.output, graph.initializer, graph.node, types, axes]
        _change(random.choice(random.choice(kinds)), random)
        content = model.SerializeToString()
    return name + b"\n" + content


def _change(message, random):
    field, value = random.choice(message.ListFields())
    if random.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type:
        _change(random.choice(value) if field.is_repeated else value, random)
    elif field.is_repeated:
        value[random.randrange(len(value))] = _other(value[0], random)
    elif field.name == "dim_param":
        message.dim_value = _other(1, random)
    else:
        setattr(message, field.name, _other(value, random))


def _other(value, random):
    if isinstance(value, int):
        return random.choice([0, 1, -1, value + 1, 2 * value, random.randrange(24), 2**31 - 1, 2**40, 2**62])
    return random.choice([value[:0], value[:-1], value * 2, "-8", "a\nb"])


def seeds():
    for name in (*_WHOLE, *_SPLIT):
        yield name.encode() + b"\n" + (_exported(name in _SPLIT) / name).read_bytes()


def run(data, folder):
    line, _, content = data.partition(b"\n")
    if (name := line.decode("latin-1")) in (*_WHOLE, *_SPLIT):
        shutil.copytree(_exported(name in _SPLIT), folder, dirs_exist_ok=True)
        (folder / name).write_bytes(content)
        describe_onnx(folder)
        step(folder, memory_limit=_SMALL_LIMIT if name in _SPLIT and len(data) % 2 else None)


@cache
def _exported(split):
    checkpoint, out = open_checkpoint(model_folder("llama3")), new_folder() / "model"
    export_onnx(checkpoint, checkpoint.decoder, out, split=split, weights="q4")
    if not split:
        (out / "genai_config.json").write_text(json.dumps(_GENAI))
    return out
