"""Memory and launches: on a card, as one CUDA graph a step; or in Triton's interpreter, on the host."""

import ctypes
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from triton.runtime.errors import OutOfResources

from pronk.backends.common.gpu.device import TO_USE_LESS, DeviceInfo
from pronk.backends.common.gpu.kernels import ELEMENT_BYTES, Element, Launch, Memory, power_of_two
from pronk.backends.cuda.blocks import H100, Chip
from pronk.backends.cuda.calls import PROMPT_QUERIES, Call, plan
from pronk.errors import DeviceError, DeviceMemoryError
from pronk.quant.formats import F16, F32, WeightFormat

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "i32": torch.int32, "i8": torch.int8}
_OVERLAPPING_DRIVER = 12030  # CUDA 12.3, from which a graph keeps the overlap of its kernels

# Torch allows one capture in a process, and freeing memory would wait for the stream that is being captured.
_capturing = threading.RLock()


@dataclass
class Program:
    calls: list[Call]
    has_run: bool = False
    graph: Any = None

    def launch(self) -> None:
        for call in self.calls:
            _launch(call)


def _launch(call: Call) -> None:
    try:
        call.kernel[call.grid](**call.arguments, **call.options)
    except OutOfResources:  # how much shared memory a stage takes depends on the card and on Triton's version
        if call.options["num_stages"] == 1:
            raise
        call.options["num_stages"] -= 1
        _launch(call)


def _bytes_of(memory: Memory, start: int, count: int) -> torch.Tensor:
    view: torch.Tensor = memory.view(torch.uint8)[start : start + count]
    return view


class _TritonDevice:
    max_buffer_bytes = 1 << 40  # kernels reach tiles and pages by 64-bit offsets
    few_rows = 2
    fuses = False
    queries_per_task = PROMPT_QUERIES
    chip = H100

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._place = torch.device("cpu" if info.is_software else f"cuda:{info.index}")
        self._result = torch.empty(0, dtype=torch.uint8)

    @contextmanager
    def _working(self) -> Iterator[None]:
        yield

    def operand_element(self, form: WeightFormat) -> Element:
        """Quantized weights are decoded to bfloat16, since some models' activations overflow float16."""
        return "f32" if form is F32 else "f16" if form is F16 else "bf16"

    def allocate(self, n_bytes: int, element: Element) -> Memory:
        with self._working():
            return torch.zeros(n_bytes // ELEMENT_BYTES[element], dtype=_DTYPES[element], device=self._place)

    def write(self, memory: Memory, offset_bytes: int, values: NDArray[Any]) -> None:
        # CUDA stages pageable memory before the call returns, so `values` may change at once.
        source = torch.from_numpy(values.reshape(-1).view(np.uint8))
        with self._working():
            _bytes_of(memory, offset_bytes, values.nbytes).copy_(source, non_blocking=True)

    def copy(self, source: Memory, target: Memory) -> None:
        with self._working():
            target[: len(source)].copy_(source)

    def prepare(self, launches: Sequence[Launch]) -> Program:
        return Program([call for launch in launches for call in plan(launch, self.chip)])

    def fetch(self) -> NDArray[np.float32]:
        return self._result.numpy().view(np.float32)

    def read(self, memory: Memory, offset_bytes: int, n_bytes: int) -> NDArray[np.float32]:
        with self._working():
            return _bytes_of(memory, offset_bytes, n_bytes).to("cpu", copy=True).numpy().view(np.float32)


class Interpreter(_TritonDevice):
    def free_bytes(self) -> int | None:
        return None

    def start(self, program: Program, result: Memory, n_bytes: int) -> None:
        with np.errstate(all="ignore"):  # masked lanes hold anything
            program.launch()
        self._result = _bytes_of(result, 0, n_bytes).clone()


class Card(_TritonDevice):
    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self._pinned = torch.empty(0, dtype=torch.uint8)
        with self._explaining():
            self._stream = torch.cuda.Stream(self._place)  # type: ignore[no-untyped-call]
            card = torch.cuda.get_device_properties(self._place)
        with self._working():
            shared_bytes = _triton_driver().utils.get_device_properties(info.index)["max_shared_mem"]
        capability = 10 * card.major + card.minor
        overlaps = capability >= 90 and _driver_version() >= _OVERLAPPING_DRIVER
        self.chip = Chip(capability, card.multi_processor_count, shared_bytes, card.L2_cache_size, overlaps)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, triton.TritonError) as error:
            cause = str(error).partition("\n")[0]
            if "out of memory" in cause:  # torch's allocator, the runtime and Triton each have their own error
                raise DeviceMemoryError(f"{self.info.label} ran out of memory: {TO_USE_LESS}") from None
            raise DeviceError(f"{self.info.label} failed or was lost; restart, or use device cpu: {cause}") from error

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._explaining(), torch.cuda.device(self._place), torch.cuda.stream(self._stream):
            yield

    def _release_memory(self) -> None:
        with _capturing, self._working():
            torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        self._release_memory()
        with self._working():
            return torch.cuda.mem_get_info(self._place)[0]

    def allocate(self, n_bytes: int, element: Element) -> Memory:
        with _capturing:  # torch frees what it has kept if memory is short
            return super().allocate(n_bytes, element)

    def prepare(self, launches: Sequence[Launch]) -> Program:
        self._release_memory()  # or torch keeps what a growing cache has left, and the driver has none for code
        return super().prepare(launches)

    def start(self, program: Program, result: Memory, n_bytes: int) -> None:
        with self._working():
            if not program.has_run:  # kernels are compiled and loaded now, which a capture would not allow
                program.launch()
                program.has_run = True
            elif program.calls:
                program.graph = program.graph or _capture(program)
                program.graph.replay()
            if len(self._pinned) < n_bytes:
                self._pinned = torch.empty(power_of_two(n_bytes), dtype=torch.uint8, pin_memory=True)
            self._result = self._pinned[:n_bytes]
            self._result.copy_(_bytes_of(result, 0, n_bytes), non_blocking=True)

    def fetch(self) -> NDArray[np.float32]:
        with self._working():
            self._stream.synchronize()
        return super().fetch()


def _capture(program: Program) -> Any:
    """Not `torch.cuda.graph`, which would stop the card and collect garbage first."""
    graph = torch.cuda.CUDAGraph()
    with _capturing:
        # In any stricter mode the capture fails if the garbage collector happens to destroy an old graph.
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            program.launch()
        finally:
            graph.capture_end()
    return graph


def _triton_driver() -> Any:
    """Triton builds its link to the driver from C on first use."""
    try:
        return triton.runtime.driver.active
    except (RuntimeError, AssertionError, OSError, ImportError, subprocess.CalledProcessError) as error:
        needs = "Triton needs a C compiler, Python's headers and libcuda.so.1: install them, or use device webgpu"
        raise DeviceError(f"{needs} ({' '.join(str(error).split())[:200]})") from error


def _driver_version() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value
