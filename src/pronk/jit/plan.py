"""A plan: a table of kernel calls that native code walks without returning to Python."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pronk.jit.compiler import Kernel
from pronk.jit.trace import PointerTo, Type

# The words of a record. The two counters that threads fight over have a cache line to themselves.
CLAIMED, FINISHED = 0, 1
FUNCTION, COUNT, ITEMS_EACH, WAITS, ARGS = 8, 9, 10, 11, 12
RECORD_WORDS = 32


class Slot(ctypes.c_int64):
    """A word that is read each time its call runs. Python sets `.value`; a kernel writes through `.pointer`."""

    @property
    def pointer(self) -> NDArray[np.int64]:
        return np.frombuffer(self, np.int64)


Argument: TypeAlias = NDArray[Any] | Slot | float | None


@dataclass(frozen=True)
class Call:
    """Run `kernel` for each item below `count * items_each`. Arrays pass their address, and None a null pointer."""

    kernel: Kernel
    args: Sequence[Argument]
    count: Slot | int = 1
    items_each: int = 1
    overlaps: bool = False  # neither needs nor disturbs the calls before it, back to the last that waits


class Plan:
    """Calls in running order. It keeps their arguments alive."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = list(calls)
        self._records = aligned_zeros((len(calls), RECORD_WORDS), np.int64)
        self._constants = (ctypes.c_int64 * sum(len(call.args) + 1 for call in calls))()
        self._n_constants = 0
        for record, call in zip(self._records, calls, strict=True):
            args = [self._word(arg, kind) for arg, kind in zip(call.args, call.kernel.parameters, strict=True)]
            words = [call.kernel.address, self._word(call.count), call.items_each, not call.overlaps, *args]
            record[FUNCTION : FUNCTION + len(words)] = words
        self.address = address_of(self._records)

    def _word(self, value: Argument, kind: Type | PointerTo | None = None) -> int:
        """The address of a word that holds `value`."""
        if isinstance(value, Slot):
            return ctypes.addressof(value)
        if isinstance(value, np.ndarray):
            value = address_of(value)
        elif isinstance(kind, Type) and kind.is_float:
            value = int.from_bytes(struct.pack("<f" if kind.bits == 32 else "<d", value), "little", signed=True)
        self._constants[self._n_constants] = value or 0
        self._n_constants += 1
        return ctypes.addressof(self._constants) + 8 * (self._n_constants - 1)


def address_of(values: NDArray[Any]) -> int:
    return int(values.ctypes.data)


def aligned_zeros(shape: int | tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    """Zeros that start on a cache line."""
    n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + 64, np.uint8)
    start = -address_of(raw) % 64
    return raw[start : start + n_bytes].view(dtype).reshape(shape)
