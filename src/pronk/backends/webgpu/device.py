"""One runner's use of a WebGPU adapter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.gpu.device import TO_USE_LESS
from pronk.backends.common.gpu.kernels import Element, Launch, Memory, power_of_two
from pronk.backends.common.tiles import round_up
from pronk.backends.webgpu.devices import Adapter
from pronk.backends.webgpu.process import Call, Handle, driver_process
from pronk.backends.webgpu.shaders import generate
from pronk.backends.webgpu.shaders.attention import MAX_QUERIES
from pronk.errors import DeviceError, DeviceMemoryError
from pronk.quant.formats import WeightFormat

_ADDRESSABLE_BYTES = 1 << 30  # shaders count in signed 32-bit numbers
_SMALL_WRITE_BYTES = 1 << 16


class WebGpuDevice:
    few_rows = 8
    fuses = True
    queries_per_task = MAX_QUERIES

    def __init__(self, adapter: Adapter) -> None:
        self.info, self._traits, self._limits = adapter.info, adapter.traits, adapter.limits
        self.max_buffer_bytes = min(
            self._limits["max-storage-buffer-binding-size"], self._limits["max-buffer-size"], _ADDRESSABLE_BYTES
        )
        self.process = driver_process(self.info.index)
        self._writes: list[Call] = []  # small ones go along with the next call
        self._staging: Handle | None = None
        self._staging_bytes = self._n_bytes = 0
        self._call("open", adapter.position, adapter.features)

    def operand_element(self, form: WeightFormat) -> Element:
        return "f32"

    def free_bytes(self) -> int | None:
        return None

    def allocate(self, n_bytes: int, element: Element) -> Memory:
        if n_bytes > self.max_buffer_bytes:
            limit = f"{self.info.label} binds {self.max_buffer_bytes:,} at most"
            raise DeviceError(f"this model needs a buffer of {n_bytes:,} bytes, but {limit}: use another device")
        return self._allocate(round_up(n_bytes, 16), "STORAGE|COPY_SRC|COPY_DST")

    def write(self, memory: Memory, offset_bytes: int, values: NDArray[Any]) -> None:
        call = "write", memory, offset_bytes, values.tobytes()
        if values.nbytes <= _SMALL_WRITE_BYTES:
            self._writes.append(call)
        else:
            self._call(*call)

    def copy(self, source: Memory, target: Memory) -> None:
        self._call("copy", source, target)

    def prepare(self, launches: Sequence[Launch]) -> Handle:
        described = []
        for launch in launches:
            shader = generate(launch.kernel, launch.n_rows, launch.n_splits, self._traits)
            buffers = [(launch.buffers[name], writes) for name, writes in shader.bindings.items()]
            if len(buffers) > (most := self._limits["max-storage-buffers-per-shader-stage"]):
                raise DeviceError(f"a kernel needs {len(buffers)} buffers, but {self.info.label} binds only {most}")
            described.append((shader.source, buffers, shader.grid))
        self._call("prepare", program := Handle(self.process), described)
        return program

    def start(self, program: Handle, result: Memory, n_bytes: int) -> None:
        self._n_bytes, n_bytes = n_bytes, max(n_bytes, 4)  # something is always read, so that `fetch` always waits
        if n_bytes > self._staging_bytes:
            size = power_of_two(n_bytes)
            self._staging, self._staging_bytes = self._allocate(size, "MAP_READ|COPY_DST"), size
        self._call("start", program, result, self._staging, n_bytes)

    def fetch(self) -> NDArray[np.float32]:
        return np.frombuffer(self._call("fetch", self._staging, max(self._n_bytes, 4)), np.float32, self._n_bytes // 4)

    def read(self, memory: Memory, offset_bytes: int, n_bytes: int) -> NDArray[np.float32]:
        return np.frombuffer(self._call("read", memory, offset_bytes, n_bytes), np.float32)

    def _allocate(self, n_bytes: int, usage: str) -> Handle:
        self._call("allocate", memory := Handle(self.process), n_bytes, usage, wanted=f"{n_bytes:,} more bytes")
        return memory

    def _call(self, *call: Any, wanted: str = "this work") -> Any:
        try:
            result = self.process.call(*self._writes, call)
        except MemoryError:
            raise DeviceMemoryError(f"{self.info.label} has no room for {wanted}: {TO_USE_LESS}") from None
        except RuntimeError as error:
            advice = "load the model again, or use device cpu"
            raise DeviceError(f"{self.info.label} failed or was lost; {advice}: {error}") from error
        self._writes.clear()  # after an interruption they go again, which does no harm
        return result
