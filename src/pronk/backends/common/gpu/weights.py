"""Upload weights, still quantized, a few megabytes at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from pronk.backends.common.gpu.device import Device
from pronk.backends.common.gpu.kernels import TILE_ROWS, Element, Memory, Slab, stride
from pronk.backends.common.pack import pack
from pronk.backends.common.tiles import ROW_MULTIPLE, packed_row_bytes, padded_rows
from pronk.errors import UnsupportedError
from pronk.jit import Team
from pronk.quant.formats import BF16, F16, F32, BlockFormat, FloatFormat, WeightFormat
from pronk.quant.tensor import Tensor

FLOAT_ELEMENTS: dict[WeightFormat, Element] = {F32: "f32", F16: "f16", BF16: "bf16"}
_PIECE_BYTES = 16 << 20

Matrix = list[tuple[Slab, Memory]]  # one slab, unless that would be more than a buffer may hold


class Weights:
    """Each tensor is uploaded when it is first asked for. `report` is told of the bytes that were read for it."""

    def __init__(self, device: Device, team: Team, report: Callable[[int], object]) -> None:
        self._device, self._team, self._report = device, team, report
        self._matrices: dict[tuple[Tensor, ...], Matrix] = {}
        self._vectors: dict[tuple[Tensor, ...], Memory] = {}

    def matrix(self, tensors: Sequence[Tensor]) -> Matrix:
        """One tensor, or a stack of experts."""
        if (key := tuple(tensors)) not in self._matrices:
            self._matrices[key] = [(slab, self._upload(slab, key)) for slab in self._cut(key)]
        return self._matrices[key]

    def vectors(self, tensors: Sequence[Tensor | None]) -> Memory | None:
        """Gains or biases as floats, a stride apart; None if there are none."""
        if (key := tuple(filter(None, tensors))) and key not in self._vectors:
            stacked = np.zeros((len(key), stride(key[0].n_columns)), np.float32)
            stacked[:, : key[0].n_columns] = [tensor.to_floats() for tensor in key]
            self._vectors[key] = memory = self._device.allocate(stacked.nbytes, "f32")
            self._device.write(memory, 0, stacked)
        return self._vectors.get(key)

    def _cut(self, tensors: tuple[Tensor, ...]) -> list[Slab]:
        first = tensors[0]
        if not isinstance(first.format, FloatFormat | BlockFormat):
            raise UnsupportedError(f"{first.name}: no kernel reads {first.format.name}, so it must be widened first")
        for other in tensors:
            if (other.format, other.shape) != (first.format, first.shape):
                raise UnsupportedError(f"{other.name} and {first.name} are experts of one layer, but differ in type")
        most = _rows_within(self._device.max_buffer_bytes // len(tensors), first)
        return [
            Slab(first.format, first.n_columns, top, min(most, first.n_rows - top), first.n_rows)
            for top in range(0, first.n_rows, most)
        ]

    def _upload(self, slab: Slab, tensors: tuple[Tensor, ...]) -> Memory:
        row_bytes, n_rows = packed_row_bytes(slab.format, slab.n_columns), padded_rows(slab.n_rows)
        memory = self._device.allocate(len(tensors) * n_rows * row_bytes, FLOAT_ELEMENTS.get(slab.format, "i32"))
        for number, tensor in enumerate(tensors):
            for top in range(0, slab.n_rows, step := _rows_within(_PIECE_BYTES, tensor)):
                piece = tensor.slice_rows(slab.first + top, min(step, slab.n_rows - top))
                tiles = np.zeros(padded_rows(piece.n_rows) * row_bytes, np.uint8)
                pack(piece, tiles, TILE_ROWS, self._team)
                self._device.write(memory, (number * n_rows + top) * row_bytes, tiles)
                self._report(piece.n_bytes)
        return memory


def _rows_within(n_bytes: int, tensor: Tensor) -> int:
    return max(1, n_bytes // packed_row_bytes(tensor.format, tensor.n_columns) // ROW_MULTIPLE) * ROW_MULTIPLE
