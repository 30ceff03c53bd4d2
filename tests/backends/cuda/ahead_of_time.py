"""Compile the kernels that a runner would launch, with no card. The interpreter must be off."""

import os
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import triton
from packaging.version import Version
from triton.backends.compiler import GPUTarget

from pronk.backends.common.gpu.device import DeviceInfo
from pronk.backends.common.gpu.runner import GpuRunner
from pronk.backends.common.gpu.weights import FLOAT_ELEMENTS, Weights
from pronk.backends.common.settings import KvType, Settings
from pronk.backends.cuda import calls as planning
from pronk.backends.cuda.driver import Interpreter
from pronk.model.adapters.lora import Blend
from pronk.model.parts import Activation, Mixture, rewrite
from pronk.quant.formats import BF16, F16, F32, IQ4_XS, MXFP4, Q3_K, Q4_0, Q4_K, Q6_K
from pronk.quant.tensor import Tensor
from tests.backends import builders
from tests.backends.builders import KERNEL_FORMATS, Design
from tests.backends.common.gpu.cases import batch_of
from tests.backends.cpu.test_adapters import random_adapter

_SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # of sm_86 and sm_89, which run sm_80's code and have the least
_LLAMA = Design((Q4_0,), 4096, 14336, 32000, n_layers=1, n_heads=32, n_kv_heads=8, head_size=128)
_GEMMA = replace(_LLAMA, n_heads=16, head_size=256, gemma=True, head_norms=True, windows=(512,))
_EXPERTS = replace(_LLAMA, n_experts=8, biases=True, gated=False, activation=Activation.GELU_TANH)


class Collector(Interpreter):
    """Runs nothing, and keeps each distinct call."""

    def __init__(self):
        super().__init__(DeviceInfo("cuda", 0, "collector", True, None, ()))
        self.calls = {}

    def start(self, program, result, n_bytes):
        for call in program.calls:
            self.calls.setdefault((call.kernel.__name__, repr(signature_of(call))), call)


def calls_of(design, n_tokens, kv_type=KvType.F16, roles=()):
    """Of one step of a model of real size, whose matrices are never made."""

    def placeholder(weights, slab, tensors):
        return weights._device.allocate(16, FLOAT_ELEMENTS.get(slab.format, "i32"))

    with patch.object(builders, "random_tensor", lambda rng, form, *shape: Tensor("absent", form, shape[:2], None)):
        decoder = rewrite(design.build(), Mixture, lambda mixture: replace(mixture, averaged=True))
    batch = batch_of([1] * n_tokens, start=300)
    if roles:
        batch.chunks[0].adapter = Blend((random_adapter(decoder, 16, roles),), (1.0,))
    with patch.object(Weights, "_upload", placeholder):
        runner = GpuRunner(Collector(), decoder, Settings(kv_type=kv_type, cache_tokens=1024, max_tokens=512))
        runner.submit(replace(batch, greedy=True))
    return list(runner.device.calls.values())


def _calls():
    """Every kernel, and every branch that reads a format. Each takes half a second, so not every combination."""

    def only(name, calls, chosen=slice(None)):
        return [call for call in calls if call.kernel.__name__ == name][chosen]

    thorough = bool(os.environ.get("PRONK_TEST_SLOW"))
    yield from calls_of(_LLAMA, 1)
    yield from only("attend", calls_of(_LLAMA, 512))
    for form in KERNEL_FORMATS if thorough else (BF16, Q4_K):
        for n_tokens in (1, 4, 32, 64, 512) if thorough else (16, 512):
            calls = calls_of(replace(_LLAMA, formats=(form,)), n_tokens)
            yield from only("product", calls, slice(None) if thorough else slice(1))
    for form, n_tokens in ((F32, 512), (F16, 1), (IQ4_XS, 1), (MXFP4, 1), (Q3_K, 1), (Q6_K, 1)):
        yield from only("product", calls_of(replace(_LLAMA, formats=(form,)), n_tokens), slice(1, 2))
    for kv_type in KvType if thorough else (KvType.Q8,):
        for design in (_GEMMA, _LLAMA, replace(_LLAMA, head_size=64)) if thorough else (_GEMMA,):
            yield from (call for call in calls_of(design, 64, kv_type) if call.kernel.__name__ != "product")
    for call in calls_of(_EXPERTS, 64):
        if any(call.arguments.get(name) is not None for name in ("members", "sums", "shares")):
            yield call
    adapted = calls_of(_LLAMA, 1, roles=("token_embd", "ffn_down"))
    yield from only("shrink", adapted) + only("expand", adapted, slice(1))


def check(capability):
    names = set()
    for call in _calls():
        compiled, name = compile_call(call, capability), call.kernel.__name__
        names.add(name)
        assert compiled.metadata.shared <= _SHARED_BYTES[capability], (name, signature_of(call))
        if name == "attend" or (name == "product" and call.arguments["P"].tiled):
            assert "mma" in compiled.asm["ptx"], (name, signature_of(call))
        elif name == "product" and Version(triton.__version__) >= Version("3.9"):  # no threads meet in its loop
            loop = compiled.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
            assert "tt.load" in loop and "convert_layout" not in loop, signature_of(call)
    assert len(names) == len(planning._PLANNERS)


def signature_of(call):
    return {name: getattr(value, "dtype", value) for name, value in call.arguments.items()}


def compile_call(call, capability):
    """Just as a launch would, but for a card that is not there."""
    card = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with patch.object(triton.runtime.driver, "_active", card):
        return call.kernel.warmup(grid=call.grid, **call.arguments, **call.options)
