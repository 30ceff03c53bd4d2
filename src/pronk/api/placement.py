"""Which layers run on which device."""

import logging
import re
import sys
from bisect import bisect
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from pronk.api.options import LoadOptions
from pronk.api.quantizing import topology_of
from pronk.backends.common.memory import available_memory
from pronk.backends.common.settings import Settings, weight_bytes
from pronk.errors import DeviceError, OptionError
from pronk.model.parts import Decoder

if TYPE_CHECKING:
    from pronk.backends.common.gpu.device import DeviceInfo

GPU_BACK_ENDS = ("cuda", "webgpu")

_DEVICE = r"(cpu|reference|webgpu|cuda|metal)"
_INDEX = r"(?::(\d{1,4})|\[(\d{1,4})\])"
_FITTED_CACHE_TOKENS = 4096
_GPU_HEADROOM = 0.85


@dataclass(frozen=True)
class Device:
    back_end: str
    index: int = 0

    def __str__(self) -> str:
        return f"{self.back_end}:{self.index}" if self.back_end in GPU_BACK_ENDS else self.back_end


CPU = Device("cpu")


@dataclass(frozen=True)
class Placement:
    """Successive ranges of layers. The embedding goes with the first and the head with the last."""

    stages: list[tuple[Device, range]]
    is_fitted: bool = False  # pronk chose how many layers the GPU gets, and may choose fewer

    @property
    def on_cpu(self) -> list[range]:
        return [layers for device, layers in self.stages if device.back_end == "cpu"]

    @staticmethod
    def fitted(gpu: Device, count: int, n_layers: int) -> "Placement":
        stages = [(gpu, range(count)), (CPU, range(count, n_layers))]
        return Placement([stage for stage in stages if stage[1]], is_fitted=True)


def gpus(back_end: str) -> "list[DeviceInfo]":
    found: list[DeviceInfo] = import_module(f"pronk.backends.{back_end}.devices").list_devices()
    return found


def place(decoder: Decoder, settings: Settings, options: LoadOptions) -> Placement:
    n_layers, name, topology = len(decoder.layers), options.get("device") or "auto", topology_of(options)
    device = None if name == "auto" else parse_device(name)
    named = [topology and topology.device_of(layer.attention.q) for layer in decoder.layers]
    if (device_layers := options.get("device_layers")) is not None:
        if any(named):
            raise OptionError("the topology names devices, so device_layers cannot be given as well", "device_layers")
        devices = _parse_map(str(device_layers), n_layers, device)
    elif any(named):
        devices = [parse_device(each) if each else device or CPU for each in named]
    elif not device:
        return _place_automatically(decoder, settings)
    elif device.back_end in GPU_BACK_ENDS:
        return Placement.fitted(device, _layers_that_fit(decoder, settings, device), n_layers)
    else:
        devices = [device] * n_layers
    runs = [(each, list(layers)) for each, layers in groupby(range(n_layers), devices.__getitem__)]
    return Placement([(each, range(layers[0], layers[-1] + 1)) for each, layers in runs])


def parse_device(name: object) -> Device:
    if not (match := re.fullmatch(f"{_DEVICE}{_INDEX}?", str(name).strip().lower())):
        raise OptionError(f"device must be auto, cpu, webgpu, cuda (or cuda:1...) or reference, not {name!r}", "device")
    return Device("webgpu" if match[1] == "metal" else match[1], int(match[2] or match[3] or 0))


def automatic_device() -> Device:
    """A real GPU that has passed a trial, if the WebGPU extra is installed. CUDA is used only when it is asked for."""
    try:
        for gpu in gpus("webgpu") if find_spec("wgpu") and _may_have_gpu() else ():
            if not gpu.is_software:
                from pronk.api.gpu_trial import fault_of

                if not (fault := fault_of(gpu.index)):
                    return Device("webgpu", gpu.index)
                _notice(f"{fault}, so auto passes it over.")
    except DeviceError as error:  # as after a fork
        _notice(f"auto takes the CPU: {error}")
    return CPU


def _place_automatically(decoder: Decoder, settings: Settings) -> Placement:
    layers = range(len(decoder.layers))
    if (device := automatic_device()) != CPU:
        # A GPU that uses the host's memory can neither keep to a limit nor stream.
        is_tight = settings.memory_limit or weight_bytes(decoder, layers) > _GPU_HEADROOM * available_memory()
        if not (is_tight and gpus("webgpu")[device.index].shares_memory):
            try:
                return Placement.fitted(device, _layers_that_fit(decoder, settings, device), len(layers))
            except DeviceError as error:
                _notice(f"auto takes the CPU: {error}")
    return Placement([(CPU, layers)])


def _notice(text: str) -> None:
    logging.getLogger("pronk").warning(text)


def _may_have_gpu() -> bool:
    """Asking WebGPU takes a while and loads every driver, so on Linux look for a device file first."""
    patterns = ("dri/renderD*", "nvidia[0-9]*", "dxg")
    return sys.platform != "linux" or any(any(Path("/dev").glob(pattern)) for pattern in patterns)


def _layers_that_fit(decoder: Decoder, settings: Settings, device: Device) -> int:
    from pronk.backends.common.gpu.device import pick
    from pronk.backends.common.gpu.footprint import footprint

    found, n_layers = gpus(device.back_end), len(decoder.layers)
    if not found or (gpu := pick(found, device.back_end, device.index)).is_software:
        return n_layers  # loading will tell
    cache_tokens = settings.cache_tokens or min(settings.context or decoder.context, _FITTED_CACHE_TOKENS)

    def needed(count: int) -> int:
        return footprint(decoder, replace(settings, layers=range(count))).total_bytes(cache_tokens * settings.n_passes)

    memory = gpu.memory_bytes or _probe(gpu, int(needed(n_layers) / _GPU_HEADROOM) + 2)
    if count := bisect(range(1, n_layers + 1), _GPU_HEADROOM * memory, key=needed):
        return count
    raise DeviceError(f"one layer needs {needed(1) / 1e9:.2f} GB, but {device} has {memory / 1e9:.2f}: use device cpu")


def _probe(gpu: "DeviceInfo", wanted_bytes: int) -> int:
    from pronk.backends.common.gpu.footprint import room_on
    from pronk.backends.webgpu.device import WebGpuDevice
    from pronk.backends.webgpu.devices import find_adapter

    return room_on(WebGpuDevice(find_adapter(gpu.index)), wanted_bytes)


def _parse_map(text: str, n_layers: int, device: Device | None) -> list[Device]:
    """Reads "webgpu:16,cpu" or "cuda:0:16,cuda:1:16"; or mistral.rs's "0:16;1:16", which leaves the CPU the rest."""
    shares: list[tuple[Device, int | None]] = []
    for item in map(str.strip, re.split("[,;]", text.lower().strip().rstrip(",;"))):
        if match := re.fullmatch(r"(?:(\d{1,4}):)?(\d{1,6})", item):
            gpu = device if device and device.back_end in GPU_BACK_ENDS else Device("webgpu")
            shares.append((Device(gpu.back_end, int(match[1] or gpu.index)), int(match[2])))
        elif match := re.fullmatch(rf"({_DEVICE}{_INDEX}??)(?::(\d{{1,6}}))?", item):
            shares.append((parse_device(match[1]), int(match[5]) if match[5] else None))
            if shares[-1][1] == 0:
                raise OptionError(f"device_layers: {item} gives it no layers; write {item}:COUNT", "device_layers")
        else:
            raise OptionError(f"device_layers: cannot read {item!r}; write it like webgpu:16,cpu", "device_layers")
    if not re.search("[a-z]", text.lower()):
        shares.append((CPU, None))
    n_given, n_open = sum(count or 0 for _, count in shares), sum(count is None for _, count in shares)
    if n_open > 1:
        raise OptionError("device_layers: only one device may go without a number of layers", "device_layers")
    if n_given > n_layers or (n_given < n_layers and not n_open):
        raise OptionError(f"device_layers places {n_given} layers, but the model has {n_layers}", "device_layers")
    return [each for each, count in shares for _ in range(n_layers - n_given if count is None else count)]
