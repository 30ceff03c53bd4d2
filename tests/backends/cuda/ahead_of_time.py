"""Compile the kernels that a runner would launch, with no card, and check their machine code.

`python -m tests.backends.cuda.ahead_of_time` prints what it finds for an H100. The interpreter must be off.
"""

import os
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from pronk.backends.common.gpu.device import DeviceInfo
from pronk.backends.common.gpu.runner import GpuRunner
from pronk.backends.common.gpu.weights import FLOAT_ELEMENTS, Weights
from pronk.backends.common.settings import KvType, Settings
from pronk.backends.cuda import calls as planning
from pronk.backends.cuda.blocks import H100, Chip
from pronk.backends.cuda.driver import Interpreter
from pronk.model.adapters.lora import Blend
from pronk.model.parts import Activation, Mixture, rewrite
from pronk.model.runner import Cut
from pronk.quant.formats import BF16, F16, F32, IQ4_XS, MXFP4, Q3_K, Q4_0, Q4_K, Q6_K, Q8_0
from pronk.quant.tensor import Tensor
from tests.backends import builders
from tests.backends.builders import KERNEL_FORMATS, Design
from tests.backends.common.gpu.cases import batch_of
from tests.backends.cpu.test_adapters import random_adapter
from tests.backends.cuda import machine_code
from tests.backends.cuda.machine_code import count

# sm_86 and sm_89 run sm_80's code, and have the least shared memory.
CHIPS = {80: Chip(80, 82, 99 << 10, 6 << 20, overlaps=False), 90: H100}
_INSTRUCTIONS_PER_WEIGHT = {BF16: 4.5, Q4_0: 3.6, Q4_K: 4.0, Q6_K: 5.1, Q8_0: 3.8}  # at most, for one token
_7B = Design((Q4_0,), 4096, 11008, 32000, n_layers=1, n_heads=32, n_kv_heads=32, head_size=128)
_1B = Design((Q4_0,), 2048, 5632, 32000, n_layers=1, n_heads=32, n_kv_heads=4, head_size=64)
_GEMMA = replace(_7B, n_heads=16, n_kv_heads=8, head_size=256, gemma=True, head_norms=True, windows=(512,))
_EXPERTS = replace(_1B, n_experts=8, biases=True, gated=False, activation=Activation.GELU_TANH)


class Collector(Interpreter):
    """Runs nothing, and keeps each distinct call."""

    def __init__(self, chip):
        super().__init__(DeviceInfo("cuda", 0, "collector", True, None, ()))
        self.chip, self.calls = chip, {}

    def allocate(self, n_bytes, element):
        return super().allocate(16, element)

    def write(self, memory, offset_bytes, values):
        pass

    def copy(self, source, target):
        pass

    def start(self, program, result, n_bytes):
        for call in program.calls:
            self.calls.setdefault((call.kernel.__name__, repr(signature_of(call))), call)


def calls_of(chip, design, n_tokens, kv_type=KvType.F16, roles=(), only=None):
    """Of one step of a model of real size, whose matrices are never made."""

    def placeholder(weights, slab, tensors):
        return weights._device.allocate(16, FLOAT_ELEMENTS.get(slab.format, "i32"))

    with patch.object(builders, "random_tensor", lambda rng, form, *shape: Tensor("absent", form, shape[:2], None)):
        decoder = rewrite(design.build(), Mixture, lambda mixture: replace(mixture, averaged=True))
    batch = batch_of([1] * n_tokens, n_tokens, start=300)
    if roles:
        batch.chunks[0].adapter = Blend((random_adapter(decoder, 16, roles),), (1.0,))
    with patch.object(Weights, "_upload", placeholder):
        settings = Settings(kv_type=kv_type, cache_tokens=1024, max_tokens=512, max_outputs=512)
        runner = GpuRunner(Collector(chip), decoder, settings)
        runner.submit(replace(batch, cuts=[Cut(0, 0, 1, 0)]))
    return [call for call in runner.device.calls.values() if only in (None, call.kernel.__name__)]


def _products(chip, design, form, n_tokens):
    """q, k and v; the output; gate and up; down; the head."""
    return calls_of(chip, replace(design, formats=(form,)), n_tokens, only="product")


def _some_calls(chip):
    """Every kernel, and every branch that reads a format. Each takes a second, so not every combination."""
    yield from calls_of(chip, _7B, 1)
    yield from calls_of(chip, _7B, 512, only="attend")
    for form in (BF16, Q4_K, Q6_K, Q8_0, F16, IQ4_XS, MXFP4, Q3_K):
        yield _products(chip, _7B, form, 1)[0]
    for form, n_tokens in ((BF16, 16), (Q8_0, 64), (F32, 512)):
        yield _products(chip, _7B, form, n_tokens)[1]
    for form, n_tokens in ((BF16, 512), (Q4_K, 16), (Q4_K, 512)):
        yield _products(chip, _7B, form, n_tokens)[2]
    yield from (call for call in calls_of(chip, _GEMMA, 64, KvType.Q8) if call.kernel.__name__ != "product")
    for call in calls_of(chip, _EXPERTS, 64):
        if any(call.arguments.get(name) is not None for name in ("members", "sums", "shares")):
            yield call
    yield from calls_of(chip, _1B, 1, roles=("token_embd", "ffn_down"), only="shrink")
    yield from calls_of(chip, _1B, 1, roles=("ffn_down",), only="expand")


def _more_calls(chip):
    for n_tokens in (1, 4, 32, 64, 256, 512):
        for form in KERNEL_FORMATS:
            yield from _products(chip, _7B, form, n_tokens)
        for design in (_GEMMA, _1B, _EXPERTS):
            for kv_type in KvType:
                yield from calls_of(chip, design, n_tokens, kv_type, roles=("attn_v",))


def check(capability):
    calls = list(_some_calls(CHIPS[capability]))
    assert len({call.kernel for call in calls}) == len(planning._PLANNERS)
    calls += _more_calls(CHIPS[capability]) if os.environ.get("PRONK_TEST_SLOW") else []
    faults = [(fault, signature_of(call)) for call in calls for fault in faults_of(call, capability)]
    assert not faults, "\n".join(map(str, faults))


def faults_of(call, capability):
    compiled, settings = compile_call(call, capability), call.arguments.get("P")
    code = machine_code.read(compiled.asm["cubin"])
    if compiled.metadata.shared > CHIPS[capability].shared_bytes:
        yield f"{compiled.metadata.shared} bytes of shared memory"
    heads = call.arguments.get("H")
    if code.spilled_bytes > (128 if heads and heads.size > 128 else 0):  # Gemma's attention fills every register
        yield f"{code.spilled_bytes} bytes spilled"
    if capability >= 90:  # ACQBULK is `await_inputs`
        before, awaits, _ = " ".join(code.instructions).partition("ACQBULK")
        if not awaits or "STG" in before:
            yield "it may write while the kernel before it runs"
    if call.kernel.__name__ == "attend" or (settings and settings.tiled):
        hoppers_own = capability == 90 and settings and settings.block_tokens >= 64
        if not count(code.loop, "HGMMA") and (hoppers_own or not count(code.loop, "HMMA")):
            yield "it is not on the best tensor cores"
    if settings and settings.tiled:
        if not count(code.loop, "LDGSTS.E.BYPASS.128", "LDGSTS.E.BYPASS.LTC128B.128") or count(code.loop, "STS.U16"):
            yield "its operands do not reach shared memory in wide copies"
    elif settings:
        meets = code.loop != code.instructions and count(code.loop, "BAR", "SHFL", "LDS")
        if meets or not count(code.loop, "LDG.E.128"):
            yield "its threads meet in the loop, or its loads are narrow"


def check_instructions_per_weight():
    for form, most in _INSTRUCTIONS_PER_WEIGHT.items():
        call = _products(H100, _7B, form, 1)[0]
        cost = _per_weight(call, machine_code.read(compile_call(call, 90).asm["cubin"]))
        assert 2 < cost <= most, (form, cost)


def _per_weight(call, code):
    settings, sides = call.arguments["P"], 1 + bool(call.arguments["UP"])
    return len(code.loop) * settings.threads / (settings.block_rows * settings.block_columns * sides)


def signature_of(call):
    return {name: getattr(value, "dtype", value) for name, value in call.arguments.items() if value is not None}


def compile_call(call, capability):
    """Just as a launch would, but for a card that is not there."""
    card = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with patch.object(triton.runtime.driver, "_active", card):
        return call.kernel.warmup(grid=call.grid, **call.arguments, **call.options)


if __name__ == "__main__":
    print("| Format | Product | Programs | Registers | Instructions for each weight |\n|---|---|--:|--:|--:|")
    for form in _INSTRUCTIONS_PER_WEIGHT:
        for name, call in zip(("q, k, v", "output", "gate, up", "down"), _products(H100, _7B, form, 1), strict=False):
            code = machine_code.read(compile_call(call, 90).asm["cubin"])
            print(f"| {form} | {name} | {call.grid[1]} | {code.registers} | {_per_weight(call, code):.1f} |")
