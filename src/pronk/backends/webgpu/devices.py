"""Find the WebGPU adapters, and what each is good at."""

from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from pronk.backends.common.gpu.device import DeviceInfo, missing_extra, pick, refuse_after_fork
from pronk.backends.webgpu.shaders.shader import Traits
from pronk.errors import DeviceError

_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")  # the best first
_INTERFACES = ("Metal", "Vulkan", "D3D12")  # OpenGL's compute shaders lack too much
FEATURE_NAMES = {"subgroups": ("subgroups", "subgroup"), "f16": ("shader-f16",)}


@dataclass(frozen=True)
class Adapter:
    info: DeviceInfo
    traits: Traits
    handle: Any  # wgpu's


def list_devices() -> list[DeviceInfo]:
    """Discrete cards come first and software last."""
    return [adapter.info for adapter in _adapters()]


def find_adapter(index: int) -> Adapter:
    if not list_devices():
        raise DeviceError("WebGPU found no GPU: install its Vulkan, Metal or Direct3D 12 driver, or use device cpu")
    return _adapters()[pick(list_devices(), "webgpu", index).index]


def _adapters() -> list[Adapter]:
    refuse_after_fork("webgpu")
    return _enumerate()


@cache
def _enumerate() -> list[Adapter]:
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except ImportError as error:
        raise missing_extra("webgpu", error) from None
    with suppress(RuntimeError):  # the program has used wgpu already
        set_instance_extras(backends=["Primary"])  # spares starting OpenGL
    found = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] in _INTERFACES]

    def preference(handle: Any) -> tuple[int, int]:
        kind = handle.info["adapter_type"]
        return _KINDS.index(kind if kind in _KINDS else "Unknown"), _INTERFACES.index(handle.info["backend_type"])

    # Windows shows each card through two interfaces.
    interfaces: dict[tuple[int, int], str] = {}
    adapters: list[Adapter] = []
    for handle in sorted(found, key=preference):
        info = handle.info
        if interfaces.setdefault((info["vendor_id"], info["device_id"]), info["backend_type"]) == info["backend_type"]:
            adapters.append(_describe(handle, len(adapters)))
    return adapters


def _describe(handle: Any, index: int) -> Adapter:
    is_software, interface = handle.info["adapter_type"] == "CPU", handle.info["backend_type"]
    offered = {trait: not handle.features.isdisjoint(names) for trait, names in FEATURE_NAMES.items()}
    # Every adapter accepts packed dot products, and none says whether they are native. Metal's are not.
    traits = Traits(
        subgroups=offered["subgroups"],
        f16=offered["f16"],
        packed_dot=not is_software and interface != "Metal",
        workgroup_bytes=handle.limits["max-compute-workgroup-storage-size"],
    )
    features = (interface, *(field.name for field in fields(traits) if getattr(traits, field.name) is True))
    return Adapter(DeviceInfo("webgpu", index, handle.info["device"], is_software, None, features), traits, handle)
