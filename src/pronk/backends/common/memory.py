"""Host memory: how much there is, and mappings that cost nothing until they are touched."""

import mmap
import os
import re
import sys
from contextlib import suppress
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.errors import DeviceError, OptionError
from pronk.jit import address_of
from pronk.jit.cores import control_groups

_HUGE_PAGE = 2 << 20
_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)


def parse_size(size: object, option: str) -> int:
    """Bytes, from a number of them or from text such as 600MB or 1.5GiB."""
    if match := _SIZE.fullmatch(str(size)):
        unit = (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
        if n_bytes := int(float(match[1]) * unit):
            return n_bytes
    raise OptionError(f"{option} must be a size such as 600MB or 2GiB, not {size!r}", option)


@cache
def total_memory() -> int:
    """The machine's memory in bytes, or its container's limit if that is lower."""
    if sys.platform != "linux":
        import psutil

        return psutil.virtual_memory().total
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    files = [group / "memory.max" for group in control_groups(Path("/"))]
    for file in [*files, Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]:
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def resident_memory() -> int:
    """What this process holds now."""
    import psutil

    return int(psutil.Process().memory_info().rss)


def available_memory() -> int:
    """What this process could still take."""
    import psutil

    return min(int(psutil.virtual_memory().available), total_memory() - resident_memory())


def reserve(shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    """Zeros in a mapping of their own, on huge pages where there are any, returned to the system when dropped."""
    n_bytes = prod(shape) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE if n_bytes >= 2 * _HUGE_PAGE else 1
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, n_bytes + alignment)
        else:
            mapping = mmap.mmap(-1, n_bytes + alignment, flags=mmap.MAP_PRIVATE)  # a fork gets its own copy
    except (OSError, OverflowError) as error:
        raise DeviceError(f"cannot reserve {n_bytes:,} bytes of memory: {error}") from None
    if sys.platform == "linux" and alignment > 1:
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(mapping, np.uint8)
    start = -address_of(raw) % alignment
    return raw[start : start + n_bytes].view(dtype).reshape(shape)
