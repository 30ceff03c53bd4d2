"""Buffers, pipelines and the queue of one wgpu device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray

from pronk.backends.common.gpu.device import TO_USE_LESS
from pronk.backends.common.gpu.kernels import Element, Launch, Memory, power_of_two
from pronk.backends.common.tiles import round_up
from pronk.backends.webgpu.devices import FEATURE_NAMES, Adapter
from pronk.backends.webgpu.shaders import generate
from pronk.backends.webgpu.shaders.attention import MAX_QUERIES
from pronk.backends.webgpu.shaders.shader import Shader
from pronk.errors import DeviceError, DeviceMemoryError
from pronk.quant.formats import WeightFormat

_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_ADDRESSABLE_BYTES = 1 << 30  # shaders count in signed 32-bit numbers
_FLUSH_BYTES = 64 << 20  # wgpu holds on to uploads and to replaced buffers until the queue has run


class _Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int, int]


@cache
def _open(handle: Any) -> Any:
    wanted = [name for names in FEATURE_NAMES.values() for name in names if name in handle.features]
    return handle.request_device_sync(required_features=wanted)


@cache
def _pipeline(device: Any, source: str, writable: tuple[bool, ...]) -> tuple[Any, Any]:
    entries = [
        {"binding": n, "visibility": "COMPUTE", "buffer": {"type": "storage" if writes else "read-only-storage"}}
        for n, writes in enumerate(writable)
    ]
    group = device.create_bind_group_layout(entries=entries)
    layout = device.create_pipeline_layout(bind_group_layouts=[group])
    module = device.create_shader_module(code=source)
    return device.create_compute_pipeline(layout=layout, compute={"module": module}), group


class WebGpuDevice:
    few_rows = 8
    queries_per_task = MAX_QUERIES

    def __init__(self, adapter: Adapter) -> None:
        self.info, self._traits = adapter.info, adapter.traits
        with self._explaining():
            self._device = _open(adapter.handle)
        self._queue, limits = self._device.queue, self._device.limits
        self.max_buffer_bytes: int = min(
            limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _ADDRESSABLE_BYTES
        )
        self._staging: Any = None
        self._mapping: Any = None
        self._host = np.empty(0, np.float32)
        self._n_floats = self._unflushed_bytes = 0

    def operand_element(self, form: WeightFormat) -> Element:
        return "f32"

    def free_bytes(self) -> int | None:
        return None

    def allocate(self, n_bytes: int, element: Element) -> Memory:
        if n_bytes > self.max_buffer_bytes:
            limit = f"{self.info.label} binds {self.max_buffer_bytes:,} at most"
            raise DeviceError(f"this model needs a buffer of {n_bytes:,} bytes, but {limit}: use another device")
        with self._explaining(f"{n_bytes:,} more bytes"):
            return self._device.create_buffer(size=round_up(n_bytes, 16), usage=_USAGE)

    def write(self, memory: Memory, offset_bytes: int, values: NDArray[Any]) -> None:
        with self._explaining():
            self._queue.write_buffer(memory, offset_bytes, values)
            self._hold(values.nbytes, memory)

    def copy(self, source: Memory, target: Memory) -> None:
        with self._explaining():
            encoder = self._device.create_command_encoder()
            encoder.copy_buffer_to_buffer(source, 0, target, 0, source.size)
            self._queue.submit([encoder.finish()])
            self._hold(source.size, target)

    def _hold(self, n_bytes: int, memory: Memory) -> None:
        self._unflushed_bytes += n_bytes
        if self._unflushed_bytes > _FLUSH_BYTES:
            self._queue.read_buffer(memory, 0, 4)
            self._unflushed_bytes = 0

    def prepare(self, launches: Sequence[Launch]) -> list[_Dispatch]:
        with self._explaining():
            return [
                self._bind(generate(each.kernel, each.n_rows, each.n_splits, self._traits), each) for each in launches
            ]

    def _bind(self, shader: Shader, launch: Launch) -> _Dispatch:
        if len(shader.bindings) > (most := self._device.limits["max-storage-buffers-per-shader-stage"]):
            raise DeviceError(f"a kernel needs {len(shader.bindings)} buffers, but {self.info.label} binds only {most}")
        pipeline, layout = _pipeline(self._device, shader.source, tuple(shader.bindings.values()))
        entries = [
            {"binding": n, "resource": {"buffer": launch.buffers[name]}} for n, name in enumerate(shader.bindings)
        ]
        return _Dispatch(pipeline, self._device.create_bind_group(layout=layout, entries=entries), shader.grid)

    def start(self, program: list[_Dispatch], result: Memory, n_bytes: int) -> None:
        with self._explaining():
            self._n_floats, self._unflushed_bytes = n_bytes // 4, 0
            n_bytes = max(n_bytes, 8)  # something is always read, so that `fetch` always waits
            # One that is still mapped was left by an interrupted step.
            if not self._staging or self._staging.size < n_bytes or self._staging.map_state != "unmapped":
                self._host = np.empty(power_of_two(n_bytes) // 4, np.float32)
                self._staging = self._device.create_buffer(size=self._host.nbytes, usage="MAP_READ|COPY_DST")
            encoder = self._device.create_command_encoder()
            compute = encoder.begin_compute_pass()
            for pipeline, bind_group, grid in program:
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, bind_group)
                compute.dispatch_workgroups(*grid)
            compute.end()
            encoder.copy_buffer_to_buffer(result, 0, self._staging, 0, n_bytes)
            self._queue.submit([encoder.finish()])
            self._mapping = self._staging.map_async("READ_NOSYNC", 0, n_bytes)  # plain READ would submit again

    def fetch(self) -> NDArray[np.float32]:
        if self._mapping:
            with self._explaining():
                self._mapping.sync_wait()
                mapped = self._staging.read_mapped(0, max(4 * self._n_floats, 8), copy=False)
                self._host[: self._n_floats] = np.frombuffer(mapped, np.float32, self._n_floats)
                self._staging.unmap()
                self._mapping = None
        return self._host[: self._n_floats]

    @contextmanager
    def _explaining(self, wanted: str = "this work") -> Iterator[None]:
        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in cause.lower():
                raise DeviceMemoryError(f"{self.info.label} has no room for {wanted}: {TO_USE_LESS}") from None
            raise DeviceError(f"{self.info.label} failed or was lost; restart, or use device cpu: {cause}") from error
