"""Small model files, written without pronk."""

import struct

import gguf
import numpy as np
from hypothesis import strategies as st

# Each edit is a place, as a share of the bytes that may change, and what to write there.
EDITS = st.lists(
    st.tuples(
        st.floats(0, 1), st.sampled_from([b"\0", b"\xff" * 4, b"\xff" * 8, b"\1"]) | st.binary(min_size=1, max_size=4)
    ),
    min_size=1,
    max_size=3,
)


def mutated(data, edits, reach):
    data = bytearray(data)
    for share, new in edits:
        at = int(share * (reach - len(new)))
        data[at : at + len(new)] = new
    return data


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path, tensors, strings=("a", "b"), **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("strings", list(strings))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    finish(writer)
    return path


def write_llama2c(path, version, *, dim=64, hidden=96, tied=True, group=32):
    """Two layers, four heads and two KV heads, laid out as llama2.c's export.py does. Returns the values stored."""
    rng = np.random.default_rng(0)
    shapes = {
        **{"attn_norm": (dim,), "attn_q": (dim, dim), "attn_k": (dim // 2, dim), "attn_v": (dim // 2, dim)},
        **{"attn_output": (dim, dim), "ffn_norm": (dim,)},
        **{"ffn_gate": (hidden, dim), "ffn_down": (dim, hidden), "ffn_up": (hidden, dim)},
    }
    layers = {f"blk.{layer}.{role}": shape for role, shape in shapes.items() for layer in range(2)}
    shapes = {"token_embd": (50, dim), **layers, "output_norm": (dim,), "rope": (16, dim // 4), "output": (50, dim)}
    names = [name for name in shapes if not (name == "rope" and version) and not (name == "output" and tied)]
    if version:
        names.sort(key=lambda name: len(shapes[name]))
        data = struct.pack("<I8i?i", 0x616B3432, version, dim, hidden, 2, 4, 2, 50, 16, tied, group).ljust(256, b"\0")
    else:
        data = struct.pack("<7i", dim, hidden, 2, 4, 2, 50 if tied else -50, 16)
    stored = {}
    for name in names:
        values = rng.standard_normal(shapes[name], np.float32)
        if version == 2 and values.ndim == 2:
            scales = np.abs(values.reshape(-1, group)).max(1, keepdims=True) / 127
            codes = np.round(values.reshape(-1, group) / scales).astype(np.int8)
            data += codes.tobytes() + scales.tobytes()
            values = (codes * scales).reshape(values.shape)
        else:
            data += values.tobytes()
        if name != "rope":
            stored[f"{name}.weight"] = values
    path.write_bytes(data)
    return stored
