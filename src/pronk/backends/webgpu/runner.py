"""The WebGPU back end's Runner."""

from pronk.backends.common.gpu.runner import GpuRunner, Progress
from pronk.backends.common.settings import Settings
from pronk.backends.webgpu.devices import find_adapter
from pronk.model.parts import Decoder


class WebGpuRunner(GpuRunner):
    def __init__(self, decoder: Decoder, settings: Settings, progress: Progress | None = None, index: int = 0) -> None:
        adapter = find_adapter(index)  # first, since it explains a missing wgpu
        from pronk.backends.webgpu.driver import WebGpuDevice

        super().__init__(WebGpuDevice(adapter), decoder, settings, progress)
