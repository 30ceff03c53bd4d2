"""A runner's weights, in the kernels' layout."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.memory import reserve
from pronk.backends.common.pack import pack
from pronk.backends.common.tiles import FIXED16, matrix_bytes, packed_row_bytes, padded_rows, round_up
from pronk.backends.cpu.kernels.unpack import tile_rows
from pronk.errors import UnsupportedError
from pronk.jit import Slot, Team, address_of, aligned_zeros, current_isa
from pronk.quant.formats import BF16, BlockFormat, FloatFormat
from pronk.quant.tensor import Tensor

Progress = Callable[[int, int], object]  # bytes done, bytes in all


@dataclass(frozen=True, eq=False)
class Matrix:
    """One tensor, or a stack of like ones. Plans reach it through `address`, which can be pointed elsewhere."""

    tensors: tuple[Tensor, ...]
    format: FloatFormat | BlockFormat
    address: Slot

    @property
    def n_rows(self) -> int:
        return padded_rows(self.tensors[0].n_rows)

    @property
    def n_columns(self) -> int:
        return self.tensors[0].n_columns

    @property
    def row_bytes(self) -> int:
        return packed_row_bytes(self.format, self.n_columns)

    @property
    def n_bytes(self) -> int:
        return len(self.tensors) * self.n_rows * self.row_bytes

    def pack_into(self, memory: NDArray[np.uint8], team: Team) -> None:
        """Fill zeroed memory, and use it from now on."""
        each = matrix_bytes(self.format, self.n_rows, self.n_columns)
        for n, tensor in enumerate(self.tensors):
            pack(tensor, memory[n * each : (n + 1) * each], tile_rows(current_isa()), team, self.format is FIXED16)
        self.address.value = address_of(memory)


class Weights:
    """Collects what a plan needs while it is built, then loads it all."""

    def __init__(self) -> None:
        self.matrices: dict[tuple[Tensor, ...], Matrix] = {}

    def matrix(self, tensors: Sequence[Tensor]) -> Matrix:
        key, first = tuple(tensors), tensors[0]
        if not isinstance(first.format, FloatFormat | BlockFormat):
            raise UnsupportedError(f"{first.name}: no kernel reads {first.format.name}, so it must be widened first")
        for other in tensors:
            if (other.format, other.shape) != (first.format, first.shape):
                raise UnsupportedError(f"{other.name} and {first.name} are experts of one layer, but differ in type")
        # On trained models fixed point strays far less than bfloat16 arithmetic, but more than float16's.
        fixed = first.format is BF16 and current_isa().multiplies_halves and first.n_columns % 2 == 0
        return self.matrices.setdefault(key, Matrix(key, FIXED16 if fixed else first.format, Slot()))

    def load(self, team: Team, progress: Progress | None = None) -> None:
        sizes = [round_up(matrix.n_bytes, 64) for matrix in self.matrices.values()]
        self._memory, done = reserve((sum(sizes),), np.uint8), 0
        for matrix, size in zip(self.matrices.values(), sizes, strict=True):
            matrix.pack_into(self._memory[done : done + size], team)
            done += size
            if progress:
                progress(done, len(self._memory))


def vectors(tensors: Iterable[Tensor | None]) -> NDArray[np.float32] | None:
    """Gains or biases as floats, each padded like a matrix's rows; None if there are none."""
    present = [tensor for tensor in tensors if tensor]
    if not present:
        return None
    stacked = aligned_zeros((len(present), padded_rows(present[0].n_columns)), np.float32)
    for row, tensor in zip(stacked, present, strict=True):
        row[: tensor.n_columns] = tensor.to_floats()
    return stacked
