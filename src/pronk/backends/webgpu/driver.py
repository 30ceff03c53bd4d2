"""All the calls to wgpu. This is the program that `process.py` runs; buffers and programs go by their numbers."""

import os
import pickle
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

_FLUSH_BYTES = 64 << 20  # wgpu holds on to uploads and to replaced buffers until the queue has run
_BUDGET_PERCENT = 95  # of a card's memory. Past all of it, drivers quietly move buffers to the host


@dataclass
class _Program:
    dispatches: list[tuple[Any, Any, tuple[int, int, int]]]  # pipeline, bind group, grid
    commands: Any = None  # for its next run


class Driver:
    def __init__(self) -> None:
        set_instance_extras(backends=["Primary"], budget_for_device_creation=_BUDGET_PERCENT)  # without OpenGL
        self._adapters = wgpu.gpu.enumerate_adapters_sync()
        self._device: Any = None
        self._objects: dict[int, Any] = {}
        self._running: _Program | None = None
        self._unflushed_bytes = 0

    def adapters(self) -> list[tuple[dict[str, Any], set[str], dict[str, int]]]:
        return [(dict(each.info), each.features, each.limits) for each in self._adapters]

    def open(self, position: int, features: list[str]) -> None:
        self._device = self._device or self._adapters[position].request_device_sync(required_features=features)

    def allocate(self, number: int, n_bytes: int, usage: str) -> None:
        self._objects[number] = self._device.create_buffer(size=n_bytes, usage=usage)

    def free(self, number: int) -> None:
        self._objects.pop(number, None)

    def write(self, number: int, offset_bytes: int, data: bytes) -> None:
        self._device.queue.write_buffer(self._objects[number], offset_bytes, data)
        self._hold(len(data), number)

    def copy(self, source: int, target: int) -> None:
        n_bytes = self._objects[source].size
        self._device.queue.submit([self._copying(source, target, n_bytes)])
        self._hold(n_bytes, target)

    def read(self, number: int, offset_bytes: int, n_bytes: int) -> bytearray:
        return bytearray(self._device.queue.read_buffer(self._objects[number], offset_bytes, n_bytes))

    def prepare(self, number: int, launches: list[tuple[str, list[tuple[int, bool]], tuple[int, int, int]]]) -> None:
        """A launch is a shader, its buffers with whether each is written, and its grid."""
        dispatches = []
        for source, buffers, grid in launches:
            pipeline, layout = _pipeline(self._device, source, tuple(writes for _, writes in buffers))
            entries = [{"binding": n, "resource": {"buffer": self._objects[at]}} for n, (at, _) in enumerate(buffers)]
            dispatches.append((pipeline, self._device.create_bind_group(layout=layout, entries=entries), grid))
        self._objects[number] = _Program(dispatches)

    def start(self, number: int, result: int, staging: int, n_bytes: int) -> None:
        program = self._objects[number]
        commands, program.commands = program.commands or self._encode(program), None
        self._device.queue.submit([commands, self._copying(result, staging, n_bytes)])
        self._running, self._unflushed_bytes = program, 0

    def encode_ahead(self) -> None:
        """Commands run only once. Making the next step's while the GPU works on this one hides their cost."""
        program, self._running = self._running, None
        if program:
            with suppress(wgpu.GPUError):  # `start` will meet it again, and report it
                program.commands = self._encode(program)

    def fetch(self, staging: int, n_bytes: int) -> bytearray:
        buffer = self._objects[staging]
        buffer.map_sync("READ_NOSYNC", 0, n_bytes)  # plain READ would submit again
        data = bytearray(buffer.read_mapped(0, n_bytes, copy=False))
        buffer.unmap()
        return data

    def _encode(self, program: _Program) -> Any:
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, bind_group, grid in program.dispatches:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bind_group)
            compute.dispatch_workgroups(*grid)
        compute.end()
        return encoder.finish()

    def _copying(self, source: int, target: int, n_bytes: int) -> Any:
        encoder = self._device.create_command_encoder()
        encoder.copy_buffer_to_buffer(self._objects[source], 0, self._objects[target], 0, n_bytes)
        return encoder.finish()

    def _hold(self, n_bytes: int, number: int) -> None:
        self._unflushed_bytes += n_bytes
        if self._unflushed_bytes > _FLUSH_BYTES:
            self.read(number, 0, 4)
            self._unflushed_bytes = 0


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


def serve() -> None:
    """Answer each list of calls with the last one's result, or with the error that stopped them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the model's process
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print
    driver = Driver()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            reply = [getattr(driver, name)(*arguments) for name, *arguments in pickle.load(sys.stdin.buffer)][-1]
        except (wgpu.GPUError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            is_full = isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in cause.lower()
            reply = (MemoryError if is_full else RuntimeError)(cause)
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        driver.encode_ahead()
    os._exit(0)  # the system frees a device sooner than wgpu would


if __name__ == "__main__":
    serve()
