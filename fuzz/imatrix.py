"""Importance matrices in all three forms, through to quantizing with them."""

import json
import struct

from fuzz.common.models import gguf_bytes, model_folder, step_on_reference
from fuzz.common.mutate import mutate_header, mutate_json

_COLUMNS = {"blk.0.attn_q.weight": 64, "blk.1.ffn_down.weight": 96}


def mutate(data, random):
    return mutate_json(data, random) if data.startswith(b"[") else mutate_header(data, random, len(data))


def seeds():
    yield json.dumps([{}, {f"{name}.in_sum2": [0, 1, n] for name, n in _COLUMNS.items()}]).encode()
    for count, n_calls in ((struct.Struct("<I").pack, bytes(4)), (struct.Struct("<Q").pack, b"")):
        yield count(len(_COLUMNS)) + b"".join(
            count(len(name)) + name.encode() + n_calls + count(n) + struct.pack("<f", 1) * n
            for name, n in _COLUMNS.items()
        )


def run(data, folder):
    (folder / "imatrix").write_bytes(gguf_bytes(data) or data)
    step_on_reference(model_folder("llama3"), imatrix=folder / "imatrix", quantize="q4_0")
