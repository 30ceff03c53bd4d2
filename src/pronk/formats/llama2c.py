"""llama2.c checkpoints v0, v1 and v2. They agree row for row with a GGUF `llama`, and are presented as one."""

import struct
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pronk.errors import UnsupportedError
from pronk.formats.gguf import Gguf
from pronk.formats.mapping import MappedFile
from pronk.quant.formats import F32, Q8_0
from pronk.quant.tensor import Tensor

_MAGIC = b"24ka"
_SIZES = struct.Struct("<7i")
_HEADER_BYTES = 256  # from v1 on
_MAX_LAYERS = 1024
_MAX_SIZE = 1 << 24
_V0_ORDER = "token_embd attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_down ffn_up output_norm rope"
_V1_ORDER = "attn_norm ffn_norm output_norm token_embd attn_q attn_k attn_v attn_output ffn_gate ffn_down ffn_up"


class _Sizes(NamedTuple):
    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    vocab_size: int  # negative in a v0 file with a classifier of its own
    seq_len: int

    def are_plausible(self) -> bool:
        in_range = all(0 < size <= _MAX_SIZE for size in self._replace(vocab_size=abs(self.vocab_size)))
        return (
            in_range and self.n_layers <= _MAX_LAYERS and not self.dim % self.n_heads + self.n_heads % self.n_kv_heads
        )


def is_llama2c(start: bytes) -> bool:
    """v0 has no magic number, so it is known by sizes that make sense together."""
    return start.startswith(_MAGIC) or (
        len(start) >= _SIZES.size and _Sizes(*_SIZES.unpack_from(start)).are_plausible()
    )


def read_llama2c(path: str | Path) -> Gguf:
    file = MappedFile(Path(path))
    if file.data[: len(_MAGIC)] == _MAGIC:
        file.require(_HEADER_BYTES, "the header")
        version, *numbers, tied, group = struct.unpack_from("<8i?i", file.data, len(_MAGIC))
        if version not in (1, 2):
            raise UnsupportedError(f"{path}: llama2.c checkpoint version {version} is not supported")
        sizes, order, offset = _Sizes(*numbers), _V1_ORDER, _HEADER_BYTES
    else:
        file.require(_SIZES.size, "the header")
        sizes, order, offset = _Sizes(*_SIZES.unpack_from(file.data)), _V0_ORDER, _SIZES.size
        version, tied, group = 0, sizes.vocab_size > 0, 0
    if not sizes.are_plausible() or (version == 2 and (group < 1 or sizes.dim % group)):
        raise file.error("the sizes in the llama2.c header make no sense")

    layout = []
    for name, shape in _shapes(sizes, order.split() + ["output"] * (not tied)):
        quantized = version == 2 and len(shape) > 1
        layout.append((name, shape, offset, quantized))
        offset += prod(shape) + 4 * (prod(shape) // group) if quantized else 4 * prod(shape)
    if offset != file.size:
        raise file.error(f"the llama2.c header describes {offset:,} bytes, but the file has {file.size:,}")
    tensors = {
        name: _grouped(file, name, shape, at, group) if quantized else file.tensor(name, F32, shape, at)
        for name, shape, at, quantized in layout
        if name != "rope.weight"  # tables of cosines and sines, which are computed afresh
    }
    metadata = {
        "general.architecture": "llama",
        "llama2c.version": version,
        "llama.block_count": sizes.n_layers,
        "llama.context_length": sizes.seq_len,
        "llama.embedding_length": sizes.dim,
        "llama.feed_forward_length": sizes.hidden_dim,
        "llama.attention.head_count": sizes.n_heads,
        "llama.attention.head_count_kv": sizes.n_kv_heads,
        # The rest is not in the file: it is what llama2.c always does.
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 10000.0,
        "general.sampling.temp": 1.0,
        "general.sampling.top_p": 0.9,
        "tokenizer.ggml.eot_token_id": 1,  # a story ends where the next one's BOS would start
    }
    return Gguf(metadata, tensors)


def _shapes(sizes: _Sizes, order: list[str]) -> Iterator[tuple[str, tuple[int, ...]]]:
    dim, hidden, vocab, head = sizes.dim, sizes.hidden_dim, abs(sizes.vocab_size), sizes.dim // sizes.n_heads
    kv = head * sizes.n_kv_heads
    once = {
        "token_embd": (vocab, dim),
        "output_norm": (dim,),
        "rope": (2, sizes.seq_len, head // 2),
        "output": (vocab, dim),
    }
    per_layer = {
        **{
            "attn_norm": (dim,),
            "attn_q": (dim, dim),
            "attn_k": (kv, dim),
            "attn_v": (kv, dim),
            "attn_output": (dim, dim),
        },
        **{"ffn_norm": (dim,), "ffn_gate": (hidden, dim), "ffn_down": (dim, hidden), "ffn_up": (hidden, dim)},
    }
    for role in order:
        if role in once:
            yield f"{role}.weight", once[role]
        else:
            yield from ((f"blk.{layer}.{role}.weight", per_layer[role]) for layer in range(sizes.n_layers))


def _grouped(file: MappedFile, name: str, shape: tuple[int, ...], offset: int, group: int) -> Tensor:
    """A v2 matrix: all its int8 values, then a float32 scale for each `group` of them, heedless of rows.

    It becomes Q8_0 where blocks line up, which keeps every integer and rounds each scale to float16; else float32.
    """
    columns, scales_at = shape[1], offset + prod(shape)
    as_blocks = group % Q8_0.block == 0 and columns % Q8_0.block == 0
    unit = Q8_0.block if as_blocks else 1

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        first, count = start * columns, (stop - start) * columns
        codes = file.view(offset + first, count)
        groups = range(first // group, -(-(first + count) // group))
        scales = file.view(scales_at + 4 * groups.start, 4 * len(groups)).view(np.float32)
        scales = scales.repeat(group // unit)[first % group // unit :][: count // unit]
        if as_blocks:
            rows = np.hstack([scales.astype(np.float16)[:, None].view(np.uint8), codes.reshape(-1, unit)])
        else:
            rows = (codes.view(np.int8) * scales).view(np.uint8)
        return rows.reshape(stop - start, -1)

    return Tensor(name, Q8_0 if as_blocks else F32, shape, read)
