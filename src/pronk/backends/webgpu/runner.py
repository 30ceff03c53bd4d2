"""The WebGPU back end's Runner."""

import logging

from pronk.backends.common.gpu.runner import GpuRunner, Progress
from pronk.backends.common.settings import Settings
from pronk.backends.webgpu.device import WebGpuDevice
from pronk.backends.webgpu.devices import find_adapter
from pronk.backends.webgpu.trial import fault_of
from pronk.model.parts import Decoder


class WebGpuRunner(GpuRunner):
    def __init__(self, decoder: Decoder, settings: Settings, progress: Progress | None = None, index: int = 0) -> None:
        adapter = find_adapter(index)
        if not adapter.info.is_software and (fault := fault_of(adapter)):
            logging.getLogger("pronk").warning("%s, so do not trust its results.", fault)
        super().__init__(WebGpuDevice(adapter), decoder, settings, progress)
