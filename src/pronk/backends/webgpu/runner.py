"""The WebGPU back end's Runner."""

from pronk.backends.common.gpu.runner import GpuRunner, Progress
from pronk.backends.common.settings import Settings
from pronk.backends.webgpu.device import WebGpuDevice
from pronk.backends.webgpu.devices import find_adapter
from pronk.model.parts import Decoder


class WebGpuRunner(GpuRunner):
    def __init__(self, decoder: Decoder, settings: Settings, progress: Progress | None = None, index: int = 0) -> None:
        super().__init__(WebGpuDevice(find_adapter(index)), decoder, settings, progress)
