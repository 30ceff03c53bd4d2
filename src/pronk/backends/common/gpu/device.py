"""What the shared runner asks of a GPU."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.gpu.kernels import Element, Launch, Memory
from pronk.errors import DeviceError
from pronk.quant.formats import WeightFormat

TO_USE_LESS = "put fewer layers on it with device_layers, quantize further, or lower context or cache_tokens"

_owners: dict[str, int] = {}


@dataclass(frozen=True)
class DeviceInfo:
    back_end: str
    index: int
    name: str
    is_software: bool
    memory_bytes: int | None  # None where the driver does not say
    features: tuple[str, ...]
    shares_memory: bool = False  # with the host

    @property
    def label(self) -> str:
        return f"{self.back_end}:{self.index} ({self.name})"


class Device(Protocol):
    """One runner's queue on a GPU. Work happens in the order of the calls; only `fetch` and `read` wait for it."""

    info: DeviceInfo
    max_buffer_bytes: int
    few_rows: int  # up to this many rows, a product takes each by itself rather than in tiles
    fuses: bool  # dispatches are dear, so it takes the fields of kernels that are marked as fused
    queries_per_task: int  # rows times the heads that share a key, which attention takes together in a prompt

    def operand_element(self, form: WeightFormat) -> Element:
        """The type in which a tiled product with such weights likes its input."""

    def free_bytes(self) -> int | None: ...

    def allocate(self, n_bytes: int, element: Element) -> Memory:
        """Zeros, freed when dropped."""

    def write(self, memory: Memory, offset_bytes: int, values: NDArray[Any]) -> None: ...

    def copy(self, source: Memory, target: Memory) -> None:
        """All of `source` to the start of `target`."""

    def prepare(self, launches: Sequence[Launch]) -> Any:
        """A program for `start`."""

    def start(self, program: Any, result: Memory, n_bytes: int) -> None:
        """Queue the program, and then the reading of the start of `result`."""

    def fetch(self) -> NDArray[np.float32]:
        """Wait for what the last `start` reads. The array is the caller's until the next."""

    def read(self, memory: Memory, offset_bytes: int, n_bytes: int) -> NDArray[np.float32]:
        """Part of a buffer, at once."""


def missing_extra(back_end: str, error: ImportError) -> DeviceError:
    return DeviceError(f'device {back_end} needs {error.name}: run pip install ".[{back_end}]" in your clone of pronk')


def pick(devices: Sequence[DeviceInfo], back_end: str, index: int) -> DeviceInfo:
    if not 0 <= index < len(devices):
        raise DeviceError(f"there is no {back_end}:{index}, only {', '.join(device.label for device in devices)}")
    return devices[index]


def refuse_after_fork(back_end: str) -> None:
    """A driver's threads and handles do not survive a fork, and using them would hang."""
    if _owners.setdefault(back_end, os.getpid()) != os.getpid():
        raise DeviceError(f"{back_end} cannot be used after a fork: start processes with the spawn method")
