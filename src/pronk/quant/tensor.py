"""A weight that is read a few rows at a time, so that no model has to fit in memory twice."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.quant.decode import decode
from pronk.quant.formats import F32, WeightFormat

_PIECE_VALUES = 1 << 21


@dataclass(frozen=True, eq=False)
class Tensor:
    """Rows run along the last axis; a matrix is [out, in]. Tensors compare and hash by identity.

    `read(start, stop)` gives those rows as stored, [stop - start, row_bytes]. It may map, reorder or quantize
    them on each call; whatever backs the result is released when the result is dropped.
    """

    name: str  # for messages
    format: WeightFormat
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[np.uint8]] = field(repr=False)

    @staticmethod
    def from_floats(name: str, values: NDArray[Any]) -> Tensor:
        rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1]).view(np.uint8)
        return Tensor(name, F32, values.shape, lambda start, stop: rows[start:stop])

    @property
    def n_rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def n_columns(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.n_columns)

    @property
    def n_bytes(self) -> int:
        return self.n_rows * self.row_bytes

    def pieces(self, multiple: int = 1) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """(first row, rows) for a few megabytes at a time; all but the last hold a multiple of `multiple` rows."""
        step = max(1, _PIECE_VALUES // self.n_columns // multiple) * multiple
        for start in range(0, self.n_rows, step):
            yield start, self.read(start, min(start + step, self.n_rows))

    def to_floats(self) -> NDArray[np.float32]:
        values = np.empty((self.n_rows, self.n_columns), np.float32)
        for start, rows in self.pieces():
            values[start : start + len(rows)] = decode(rows, self.format)
        return values.reshape(self.shape)

    def slice_rows(self, first: int, count: int) -> Tensor:
        """A [count, columns] matrix: one part of a fused projection, or one expert of a stack."""
        return replace(
            self, shape=(count, self.n_columns), read=lambda start, stop: self.read(first + start, first + stop)
        )

    def reorder_rows(self, order: NDArray[np.intp]) -> Tensor:
        """Row i of the result is row `order[i]`. Cheap when rows move only a short way, as within a head."""

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            wanted = order[start:stop]
            low = int(wanted.min())
            return self.read(low, int(wanted.max()) + 1)[wanted - low]

        return replace(self, read=read)
