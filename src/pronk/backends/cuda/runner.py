"""The CUDA back end's Runner."""

from pronk.backends.common.gpu.runner import GpuRunner, Progress
from pronk.backends.common.settings import Settings
from pronk.backends.cuda.devices import find_device
from pronk.model.parts import Decoder


class CudaRunner(GpuRunner):
    def __init__(self, decoder: Decoder, settings: Settings, progress: Progress | None = None, index: int = 0) -> None:
        info = find_device(index)  # first, since it explains a missing torch or Triton
        from pronk.backends.cuda.driver import Card, Interpreter

        super().__init__((Interpreter if info.is_software else Card)(info), decoder, settings, progress)
