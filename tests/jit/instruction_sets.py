"""Run a test on each instruction set.

One that the processor lacks is still traced exactly as it would be, and compiled for its real target. To run it here,
each of its special instructions is replaced by a definition written from the vendor's manual.
"""

import re

import llvmlite.binding as llvm
import pytest

from pronk.jit import compiler
from pronk.jit.isa import ISAS, host_family, supported_isas

FAMILY = [isa for isa in ISAS.values() if isa.family in ("", host_family())]


def _dot_product(name, lanes, extend_weights):
    words, wide, bytes_ = f"<{lanes} x i32>", f"<{4 * lanes} x i32>", f"<{4 * lanes} x i8>"
    lines = [
        f"define internal {words} @{name}({words} %s0, {bytes_} %a, {bytes_} %b) {{",
        f"%x = {extend_weights} {bytes_} %a to {wide}",
        f"%y = sext {bytes_} %b to {wide}",
        f"%p = mul {wide} %x, %y",
    ]
    for n in range(4):
        picks = ", ".join(f"i32 {4 * lane + n}" for lane in range(lanes))
        lines += [
            f"%q{n} = shufflevector {wide} %p, {wide} poison, {words} <{picks}>",
            f"%s{n + 1} = add {words} %s{n}, %q{n}",
        ]
    return "\n".join([*lines, f"ret {words} %s4", "}"])


def _byte_shuffle(name, n_bytes):
    """Each byte picks from its own 16 bytes of the table; kernels use no index past 15."""
    vector = f"<{n_bytes} x i8>"
    lines = [f"define internal {vector} @{name}({vector} %table, {vector} %r0) {{"]
    for n in range(n_bytes):
        lines += [
            f"%i{n} = extractelement {vector} %r0, i32 {n}",
            f"%j{n} = add i8 %i{n}, {n & ~15}",
            f"%e{n} = extractelement {vector} %table, i8 %j{n}",
            f"%r{n + 1} = insertelement {vector} %r{n}, i8 %e{n}, i32 {n}",
        ]
    return "\n".join([*lines, f"ret {vector} %r{n_bytes}", "}"])


def _multiply_halves(name):
    lines = [f"define internal <16 x i32> @{name}(<32 x i16> %a, <32 x i16> %b) {{"]
    lines += [f"%{x}2 = sext <32 x i16> %{x} to <32 x i32>" for x in "ab"]
    lines.append("%p = mul <32 x i32> %a2, %b2")
    for n in range(2):
        picks = ", ".join(f"i32 {2 * lane + n}" for lane in range(16))
        lines.append(f"%q{n} = shufflevector <32 x i32> %p, <32 x i32> poison, <16 x i32> <{picks}>")
    return "\n".join([*lines, "%s = add <16 x i32> %q0, %q1", "ret <16 x i32> %s", "}"])


_STAND_INS = {
    "x86.avx512.pmaddw.d.512": _multiply_halves,
    "x86.avx512.vpdpbusd.512": lambda name: _dot_product(name, 16, "zext"),
    "x86.avx512.vpdpbusd.256": lambda name: _dot_product(name, 8, "zext"),
    "x86.avx512.pshuf.b.512": lambda name: _byte_shuffle(name, 64),
}


def _emulated(text):
    for name, define in _STAND_INS.items():
        text = re.sub(rf"^declare .* @llvm\.{re.escape(name)}\(.*$", define(name), text, flags=re.MULTILINE)
        text = text.replace(f"@llvm.{name}(", f"@{name}(")
    return re.sub(r'call (<[^>]+>) asm sideeffect "", "=v,0"\((.*)\)', r"bitcast \2 to \1", text)


def _emulate(monkeypatch, isa):
    host, compile_for_host = ISAS["avx2"], compiler.compile_function

    def compile_function(source, variant, record, _):
        text = compiler.trace_module(record, isa)
        machine = compiler.target_machine(isa)
        assert machine.emit_object(compiler.optimised(text, machine))
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "trace_module", lambda *_: _emulated(text))
            return compile_for_host(source, variant + "emulated", record, host)

    monkeypatch.setattr("pronk.jit.isa.supported_isas", lambda: (isa,))
    monkeypatch.setattr(compiler, "compile_function", compile_function)


@pytest.fixture(params=FAMILY, ids=lambda isa: isa.name)
def each_isa(request, monkeypatch):
    isa = request.param
    if isa not in supported_isas():
        if ISAS["avx2"] not in supported_isas():
            pytest.skip(f"{llvm.get_host_cpu_name()} can neither run nor emulate {isa.name}")
        _emulate(monkeypatch, isa)
    monkeypatch.setenv("PRONK_ISA", isa.name)
    return isa
