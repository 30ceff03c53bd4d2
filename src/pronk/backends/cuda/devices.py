"""Find the NVIDIA cards, or say why there are none."""

import warnings

from pronk.backends.common.gpu.device import DeviceInfo, missing_extra, pick, refuse_after_fork
from pronk.errors import DeviceError

_TENSOR_CORES = "bf16"  # Ampere and later, which is all that Triton supports


def list_devices() -> list[DeviceInfo]:
    """Under TRITON_INTERPRET=1, the interpreter stands in for any cards."""
    return _search()[0]


def find_device(index: int) -> DeviceInfo:
    devices, why_none = _search()
    if not devices:
        raise DeviceError(f"{why_none}, or use device webgpu or cpu")
    info = pick(devices, "cuda", index)
    if not info.is_software and _TENSOR_CORES not in info.features:
        raise DeviceError(f"{info.label} is {info.features[0]}, but Triton needs sm_80 or later: use device webgpu")
    return info


def _search() -> tuple[list[DeviceInfo], str]:
    refuse_after_fork("cuda")
    try:
        import triton  # noqa: I001 (the lighter first)
        import torch
    except ImportError as error:
        raise missing_extra("cuda", error) from None
    if triton.knobs.runtime.interpret:
        return [DeviceInfo("cuda", 0, "Triton's interpreter", True, None, ())], ""
    if not torch.version.cuda:
        return [], f"torch {torch.__version__} was built without CUDA: install a CUDA build of it"
    with warnings.catch_warnings(record=True) as complaints:  # which is how torch tells of an old driver
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    try:
        cards = [torch.cuda.get_device_properties(index) for index in range(count)]
    except RuntimeError as error:
        return [], f"CUDA could not start ({str(error).splitlines()[0]}): check the driver with nvidia-smi"
    devices = []
    for index, card in enumerate(cards):
        features = (f"sm_{card.major}{card.minor}", *[_TENSOR_CORES] * (card.major >= 8))
        devices.append(DeviceInfo("cuda", index, card.name, False, card.total_memory, features))
    cause = "".join(f" ({' '.join(str(each.message).split())})" for each in complaints[:1])
    return devices, f"CUDA found no card{cause}: install an NVIDIA driver for CUDA {torch.version.cuda} or later"
