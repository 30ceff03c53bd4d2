"""A plan: a table of kernel calls that native code walks without returning to Python."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pronk.jit.compiler import Kernel
from pronk.jit.trace import PointerTo, Type

# The words of a record. STAGE_LENGTH counts this record and the following ones that overlap it.
FUNCTION, COUNT, ITEMS_EACH, STAGE_LENGTH, ARGS = range(5)
RECORD_WORDS = 24


class Slot(ctypes.c_int64):
    """A word that is read each time its call runs. Python sets `.value`; a kernel writes through `.pointer`.

    One that counts items may be written only once in a run, as a thread that lags behind reads it late.
    """

    @property
    def pointer(self) -> NDArray[np.int64]:
        return np.frombuffer(memoryview(self), np.int64)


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
        self._constants = (ctypes.c_int64 * sum(len(call.args) + 1 for call in calls))()
        self._next_constant = count()
        records, overlapping = [], 0
        for call in reversed(calls):
            args = [self._word(arg, kind) for arg, kind in zip(call.args, call.kernel.parameters, strict=True)]
            words = [call.kernel.address, self._word(call.count), call.items_each, overlapping + 1, *args]
            records.append(words + [0] * (RECORD_WORDS - len(words)))
            overlapping = overlapping + 1 if call.overlaps else 0
        self._records = np.array(records[::-1], np.int64).reshape(len(calls), RECORD_WORDS)
        self.address = address_of(self._records)

    def _word(self, value: Argument, kind: Type | PointerTo | None = None) -> int:
        """The address of a word that holds `value`."""
        if isinstance(value, Slot):
            return ctypes.addressof(value)
        if isinstance(value, np.ndarray):
            value = address_of(value)
        elif isinstance(kind, Type) and kind.is_float:
            value = int.from_bytes(struct.pack("<f" if kind.bits == 32 else "<d", value), "little", signed=True)
        index = next(self._next_constant)
        self._constants[index] = int(value or 0)
        return ctypes.addressof(self._constants) + 8 * index


def address_of(values: NDArray[Any]) -> int:
    return int(values.ctypes.data)


def aligned_zeros(shape: int | tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    """Zeros that start on a cache line."""
    n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + 64, np.uint8)
    start = -address_of(raw) % 64
    return raw[start : start + n_bytes].view(dtype).reshape(shape)
