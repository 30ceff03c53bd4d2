"""Tensors in the layouts of ONNX's operators."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.backends.onnx.graph import Stream
from pronk.quant.decode import decode
from pronk.quant.encode import convert
from pronk.quant.formats import F16, F32, Q4_0, BlockFormat, WeightFormat
from pronk.quant.tensor import Tensor

_SCALE_BYTES = 2  # at the start of each Q4_0 or Q8_0 block


def float_stream(tensor: Tensor, form: WeightFormat) -> Stream:
    stored = convert(tensor, form)
    return Stream(np.float16 if form is F16 else np.float32, tensor.shape, lambda: (r for _, r in stored.pieces()))


def block_streams(tensor: Tensor, form: BlockFormat) -> tuple[Stream, Stream]:
    """MatMulNBits' codes and scales. Its default zero points are those of Q4_0 and Q8_0, so they carry over exactly."""
    stored = convert(_padded(tensor, form.block), form)
    shape = stored.n_rows, stored.n_columns // form.block

    def blocks() -> Iterator[NDArray[np.uint8]]:
        return (rows.reshape(-1, form.block_bytes) for _, rows in stored.pieces())

    def codes() -> Iterator[NDArray[Any]]:
        for packed in (each[:, _SCALE_BYTES:] for each in blocks()):
            if form is Q4_0:  # GGUF pairs each code with the one 16 later, and ONNX Runtime with the next
                nibbles = np.concatenate([packed & 15, packed >> 4], axis=1)
                yield nibbles[:, ::2] | nibbles[:, 1::2] << 4
            else:
                yield packed ^ 128

    def scales() -> Iterator[NDArray[Any]]:
        return (each[:, :_SCALE_BYTES].view(np.float16).astype(np.float32) for each in blocks())

    return Stream(np.uint8, (*shape, form.block_bytes - _SCALE_BYTES), codes), Stream(np.float32, shape, scales)


def _padded(tensor: Tensor, block: int) -> Tensor:
    if not (extra := -tensor.n_columns % block):
        return tensor

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        return np.pad(decode(tensor.read(start, stop), tensor.format), ((0, 0), (0, extra))).view(np.uint8)

    return replace(tensor, format=F32, shape=(tensor.n_rows, tensor.n_columns + extra), read=read)
