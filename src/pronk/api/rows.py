"""What `logits` and `embed` make of a prompt's rows, which arrive a chunk at a time."""

from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from pronk.engine.job import RowReader
from pronk.errors import NumericError, OptionError

Pooling: TypeAlias = Literal["mean", "last"]


class Logits:
    def __init__(self, first: int, n_rows: int, vocab_size: int) -> None:
        self._first = first
        self.values = np.empty((n_rows, vocab_size), np.float32)

    @property
    def reader(self) -> RowReader:
        return RowReader(self._read, self._first)

    def _read(self, position: int, rows: NDArray[np.float32]) -> None:
        if not (rows < np.inf).all():
            raise NumericError(f"the model gave NaN or infinite logits within the first {position + len(rows)} tokens")
        self.values[position - self._first :][: len(rows)] = rows


class Pooled:
    def __init__(self, n_tokens: int, width: int, pooling: Pooling) -> None:
        if pooling not in get_args(Pooling):
            raise OptionError(f"pooling must be 'mean' or 'last', not {pooling!r}", "pooling")
        self._first = n_tokens - 1 if pooling == "last" else 0
        self._n_rows = n_tokens - self._first
        self._sum = np.zeros(width)

    @property
    def reader(self) -> RowReader:
        return RowReader(self._read, self._first, hidden=True)

    def vector(self, normalize: bool) -> NDArray[np.float64]:
        if not np.isfinite(self._sum).all():
            raise NumericError("the model gave NaN or infinite hidden states")
        return self._sum / ((float(np.linalg.norm(self._sum)) or 1) if normalize else self._n_rows)

    def _read(self, position: int, rows: NDArray[np.float32]) -> None:
        if position == self._first:
            self._sum[:] = 0
        for row in rows:  # one by one, so that the sum does not depend on the chunks
            self._sum += row
