"""The instruction sets that kernels are traced for, and which one this processor gets."""

import os
import platform
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import llvmlite.binding as llvm

from pronk.errors import DeviceError


@dataclass(frozen=True)
class Isa:
    name: str
    family: str  # "x86", "arm", or "" for any processor
    features: tuple[str, ...]  # LLVM's names; code may use these and what they imply, nothing more
    lanes: int  # 32-bit lanes in a vector
    registers: int
    dot: str  # its byte dot product: vnni, sdot, pairs (vpmaddubsw) or plain

    @property
    def has_fma_and_half(self) -> bool:
        return bool(self.family)

    @property
    def multiplies_halves(self) -> bool:
        """Whether it has a dot product of 16-bit integers, which outruns float32."""
        return self.family == "x86"


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Best first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512", "x86", (*_AVX512, "avx512vnni"), lanes=16, registers=32, dot="vnni"),
        Isa("avxvnni", "x86", (*_AVX2, "avxvnni"), lanes=8, registers=16, dot="vnni"),
        Isa("avx2", "x86", _AVX2, lanes=8, registers=16, dot="pairs"),
        Isa("neon", "arm", ("neon", "dotprod"), lanes=4, registers=32, dot="sdot"),
        Isa("portable", "", (), lanes=4, registers=16, dot="plain"),
    )
}


def host_family() -> str:
    return {"x86_64": "x86", "amd64": "x86", "arm64": "arm", "aarch64": "arm"}.get(platform.machine().lower(), "")


@cache
def supported_isas() -> tuple[Isa, ...]:
    present = _host_features()
    return tuple(isa for isa in ISAS.values() if isa.family in ("", host_family()) and present >= set(isa.features))


def current_isa() -> Isa:
    """The best set that the processor has, or the one that PRONK_ISA names."""
    choices = supported_isas()
    name = os.environ.get("PRONK_ISA", "").lower()
    if not name:
        return choices[0]
    if ISAS.get(name) not in choices:
        raise DeviceError(f"PRONK_ISA is {name!r}, but this processor runs {', '.join(isa.name for isa in choices)}")
    return ISAS[name]


def _host_features() -> set[str]:
    if host_family() == "arm":
        # LLVM reports no features on Apple's processors and omits dotprod elsewhere; NumPy asks the system.
        numpy_features = import_module("numpy._core._multiarray_umath").__cpu_features__
        return {"neon", "dotprod"} if numpy_features["ASIMDDP"] else {"neon"}
    return {name for name, present in llvm.get_host_cpu_features().items() if present}
