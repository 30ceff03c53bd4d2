"""Find the WebGPU adapters, and what each is good at."""

from dataclasses import dataclass, fields
from functools import cache
from importlib.util import find_spec
from typing import Any

from pronk.backends.common.gpu.device import DeviceInfo, missing_extra, pick, refuse_after_fork
from pronk.backends.webgpu.process import driver_process
from pronk.backends.webgpu.shaders.shader import Traits
from pronk.errors import DeviceError

_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")  # the best first
_INTERFACES = ("Metal", "Vulkan", "D3D12")
_SUBGROUPS, _F16 = {"subgroups", "subgroup"}, {"shader-f16"}


@dataclass(frozen=True)
class Adapter:
    info: DeviceInfo
    traits: Traits
    position: int  # in wgpu's list
    features: list[str]  # to ask wgpu for
    limits: dict[str, int]
    identity: str  # of the card and its driver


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
    if not find_spec("wgpu"):
        raise missing_extra("webgpu", ImportError(name="wgpu"))
    try:
        found = driver_process(0).call(("adapters",))
    except RuntimeError as error:
        raise DeviceError(f"WebGPU could not list the GPUs: {error}") from None

    def preference(position: int) -> tuple[int, int]:
        kind, interface = (found[position][0][key] for key in ("adapter_type", "backend_type"))
        return _KINDS.index(kind if kind in _KINDS else "Unknown"), _INTERFACES.index(interface)

    # Windows shows each card through two interfaces.
    interfaces: dict[tuple[int, int], str] = {}
    adapters: list[Adapter] = []
    for position in sorted(range(len(found)), key=preference):
        info = found[position][0]
        if interfaces.setdefault((info["vendor_id"], info["device_id"]), info["backend_type"]) == info["backend_type"]:
            adapters.append(_describe(len(adapters), position, *found[position]))
    return adapters


def _describe(index: int, position: int, about: dict[str, Any], offered: set[str], limits: dict[str, int]) -> Adapter:
    kind, interface = about["adapter_type"], about["backend_type"]
    traits = Traits(
        subgroups=bool(offered & _SUBGROUPS),
        f16=bool(offered & _F16),
        # Every adapter accepts these. Metal has no such instruction, nor has the compiler that Direct3D gets.
        packed_dot=kind != "CPU" and interface == "Vulkan",
        workgroup_bytes=limits["max-compute-workgroup-storage-size"],
    )
    features = (interface, *(field.name for field in fields(traits) if getattr(traits, field.name) is True))
    info = DeviceInfo("webgpu", index, about["device"], kind == "CPU", None, features, kind != "DiscreteGPU")
    return Adapter(info, traits, position, sorted(offered & (_SUBGROUPS | _F16)), limits, repr(about))
