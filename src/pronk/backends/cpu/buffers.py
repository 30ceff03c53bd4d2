"""Activations' memory, and the order in which calls on it must run."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.memory import reserve
from pronk.backends.common.tiles import padded_rows
from pronk.backends.cpu.step import Rows
from pronk.jit import Call

_SKEW = 16  # floats; without it, a column of successive rows falls on one set of the processor's cache


@dataclass(frozen=True, eq=False)
class Buffer:
    """[rows, width] floats, with room after each row for a product's padding."""

    memory: NDArray[np.float32]
    rows: Rows

    @property
    def stride(self) -> int:
        return int(self.memory.shape[1])


class Pool:
    """Every layer gets the same memory again."""

    def __init__(self) -> None:
        self._owned: dict[tuple[object, ...], list[NDArray[Any]]] = defaultdict(list)
        self._taken: dict[tuple[object, ...], int] = defaultdict(int)

    def take(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        key = shape, dtype
        if self._taken[key] == len(self._owned[key]):
            self._owned[key].append(reserve(shape, dtype))
        self._taken[key] += 1
        return self._owned[key][self._taken[key] - 1]

    def buffer(self, rows: Rows, width: int) -> Buffer:
        return Buffer(self.take((rows.capacity, padded_rows(width) + _SKEW), np.float32), rows)

    def recycle(self) -> None:
        self._taken.clear()


class CallList:
    """Calls in order. One that is independent of those just before it is marked to overlap them."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._read: set[int] = set()
        self._written: set[int] = set()

    def add(self, call: Call, writes: Iterable[NDArray[Any]]) -> None:
        """Every other array among the call's arguments counts as read."""
        written = {id(array) for array in writes}
        read = {id(arg) for arg in call.args if isinstance(arg, np.ndarray)}
        if self.calls and not (read | written) & self._written and not written & self._read:
            call = replace(call, overlaps=True)
        else:
            self._read, self._written = set(), set()
        self._read |= read
        self._written |= written
        self.calls.append(call)
