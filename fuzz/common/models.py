"""Tiny models, made without torch. A file is described in JSON, so that mutations of it reach past its framing."""

import json
import re
import struct
import tempfile
from collections import Counter
from contextlib import suppress
from functools import cache
from math import prod
from pathlib import Path

import numpy as np

import pronk
from pronk.formats.gguf import read_gguf
from pronk.model.checkpoint import open_checkpoint
from pronk.model.config import from_hugging_face
from pronk.model.export import write_gguf
from tests.tiny import settings_of, write_tokenizer

NOISE = np.random.default_rng(0).uniform(0.001, 0.1, 1 << 16).astype("<f4").tobytes()  # every tensor's data
_GGUF_TYPES = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}
_GGUF_STRING, _GGUF_ARRAY = 8, 9


def step(source, **options):
    """Load a model, and generate from it with its own defaults."""
    with np.errstate(all="ignore"), pronk.load(source, threads=1, speculate=False, **options) as model:
        model.generate([3, 4], max_tokens=2, seed=0, **({"adapter": "a"} if "adapters" in options else {}))


def step_on_reference(source, **options):
    """The other back ends would compile kernels for each new shape."""
    step(source, device="reference", **options)


def shapes_for(settings):
    """The tensors that a config.json calls for."""
    architecture, config = from_hugging_face(settings, "config.json")
    width, inner, head = config.width, config.expert_width or config.inner_width, config.head_size
    queries, keys = config.n_heads * head, config.n_kv_heads * head
    by_role = {
        **{"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)},
        **{"attn_output": (width, queries), "attn_q_norm": (head,), "attn_k_norm": (head,)},
        **{"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)},
        "ffn_gate_inp": (config.n_experts, width),
    }
    parts = [("model.embed_tokens", "", (config.vocab_size, width)), ("model.norm", "output_norm", (width,))]
    parts += [] if config.tied else [("lm_head", "", (config.vocab_size, width))]
    for layer in range(min(config.n_layers, 8)):
        for role, module in architecture.modules.items():
            names = {module.format(expert=expert) for expert in range(min(config.n_experts or 1, 16))}
            parts += [(f"model.layers.{layer}.{name}", role, by_role.get(role, (width,))) for name in sorted(names)]
    heights, shapes = Counter(), {}
    for name, role, (height, *rest) in parts:
        heights[name] += height  # of all the roles that it fuses
        shapes[f"{name}.weight"] = [heights[name], *rest]
        if role in config.biased or (architecture.centred_norms and not rest):
            shapes[f"{name}.bias"] = [heights[name]]
    return shapes


def header_for(shapes):
    return {
        name: {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * prod(shape)]} for name, shape in shapes.items()
    }


def safetensors_bytes(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + NOISE


def write_files(folder, data):
    """`data` is a JSON object of each file's content, or of its header for safetensors. Anything else writes none."""
    with suppress(ValueError, RecursionError, AttributeError):
        for name, content in json.loads(data).items():
            if match := re.fullmatch(r"[\w.]{1,99}\.(json|safetensors)", name, re.ASCII):
                stored = json.dumps(content).encode() if match[1] == "json" else safetensors_bytes(content)
                (folder / name).write_bytes(stored)


def add_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(model_folder("llama") / name)


@cache
def model_folder(family):
    folder, settings = new_folder(), settings_of(family)
    files = {"config.json": settings, "model.safetensors": header_for(shapes_for(settings))}
    write_files(folder, json.dumps(files))
    write_tokenizer(folder)
    return folder


def new_folder():
    return Path(tempfile.mkdtemp(dir=_home().name))


@cache
def _home():
    return tempfile.TemporaryDirectory(prefix="pronk-fuzz-")


@cache
def gguf_file(family):
    checkpoint, path = open_checkpoint(model_folder(family)), new_folder() / "model.gguf"
    write_gguf(checkpoint, checkpoint.decoder, path)
    return path


def describe_gguf(path):
    """Its metadata but for the tokenizer, and each tensor's type and shape: what `gguf_bytes` takes."""
    file = read_gguf(path)
    kept = {key: value for key, value in file.metadata.items() if not key.startswith("tokenizer.") or "_id" in key}
    metadata = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in kept.items()}
    tensors = {name: [tensor.format.gguf_id, *tensor.shape] for name, tensor in file.tensors.items()}
    return json.dumps([metadata, tensors]).encode()


def gguf_bytes(data):
    """The file that a description stands for, or an empty one if GGUF has no way to say it."""
    try:
        metadata, tensors = json.loads(data)
        header = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata))
        header += b"".join(_gguf_value(key)[1] + b"".join(_gguf_value(value)) for key, value in metadata.items())
        for name, (kind, *shape) in tensors.items():
            header += _gguf_value(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, 0)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, struct.error):
        return b""
    return header + bytes(-len(header) % 32) + NOISE


def _gguf_value(value):
    if isinstance(value, str):
        return struct.pack("<I", _GGUF_STRING), struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        kinds, items = zip(*map(_gguf_value, value), strict=True) if value else ([bytes(4)], [])
        return struct.pack("<I", _GGUF_ARRAY), kinds[0] + struct.pack("<Q", len(items)) + b"".join(items)
    kind, layout = _GGUF_TYPES[type(value)]
    return struct.pack("<I", kind), struct.pack(f"<{layout}", value)
