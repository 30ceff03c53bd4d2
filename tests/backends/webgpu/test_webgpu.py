"""The WebGPU back end on the best adapter there is, which in CI is Mesa's software one."""

import sys
import weakref
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

import pronk
from pronk.api import gpu_trial, placement, runners
from pronk.backends.common.gpu import device as shared
from pronk.backends.common.gpu.runner import GpuRunner
from pronk.backends.common.settings import Settings
from pronk.backends.cpu.runner import CpuRunner
from pronk.backends.webgpu import devices, process
from pronk.backends.webgpu.device import WebGpuDevice
from pronk.backends.webgpu.runner import WebGpuRunner
from pronk.backends.webgpu.shaders import generate
from pronk.errors import DeviceError, DeviceMemoryError
from pronk.model.checkpoint import open_checkpoint
from pronk.model.parts import Norm
from pronk.model.quantize import quantize
from pronk.quant.formats import Q2_K, Q4_0, Q5_1, Q6_K, Q8_0
from pronk.quant.tensor import Tensor
from tests.backends.builders import feed
from tests.backends.common.gpu.cases import ALL_CASES, SMALL, batch_of, product, skip_if_slow
from tests.backends.conformance import SETTINGS, agrees
from tests.shared import data, require, smollm2

# Software takes seven seconds over a model in each format, so one of each kind runs. All have a single product's test.
_WORTH_THE_TIME = ("F16", "BF16", "Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ4_NL", "long sequences")


@pytest.fixture(autouse=True)
def adapter():
    require(find_spec("wgpu") and devices.list_devices(), "needs the webgpu extra, and a GPU or mesa-vulkan-drivers")
    return devices.find_adapter(0)


def on(adapter, free_bytes=None, max_buffer_bytes=None, **traits):
    """Makes runners on a lesser, or a greater, adapter."""

    def make(decoder, settings):
        device = WebGpuDevice(replace(adapter, traits=replace(adapter.traits, **traits)))
        device.max_buffer_bytes = max_buffer_bytes or device.max_buffer_bytes
        device.free_bytes = lambda: free_bytes
        return GpuRunner(device, decoder, settings)

    return make


@pytest.mark.parametrize("case", ALL_CASES)
def test_case(adapter, case):
    if case not in _WORTH_THE_TIME:
        skip_if_slow(case, adapter.info.is_software)
    if case.startswith("product"):
        ALL_CASES[case](on(adapter, packed_dot=False))
    else:
        ALL_CASES[case](WebGpuRunner)


@pytest.mark.parametrize("form", [Q4_0, Q5_1, Q8_0, Q2_K, Q6_K], ids=str)
def test_packed_dot_products(adapter, form):
    product(form, on(adapter, packed_dot=True), tiled=[False], tolerance=0.01)


def test_without_optional_features(adapter):
    plain = on(adapter, subgroups=False, f16=False, packed_dot=False, workgroup_bytes=16384)
    product(Q4_0, plain)
    ALL_CASES["a program runs again on new input"](plain)


@pytest.mark.parametrize("lanes", [32, 64])
def test_wide_subgroups(adapter, lanes, monkeypatch):
    """Software has narrow ones, so their shuffles are emulated."""
    shuffle = """
        var<workgroup> shuffled: array<vec4f, 128>;
        fn shuffle(v: vec4f, mask: u32) -> vec4f {
            workgroupBarrier(); shuffled[t] = v; workgroupBarrier();
            return shuffled[t ^ (i32(mask) & (lanes - 1))];
        }"""

    def widened(*arguments):
        source = (shader := generate(*arguments)).source
        if "subgroupShuffleXor" in source:
            assert "lanes = i32(n)" in source
            source = source.replace("lanes = i32(n)", f"lanes = {lanes}").replace("subgroupShuffleXor", "shuffle")
            source += shuffle
        return replace(shader, source=source)

    require(adapter.traits.subgroups, "needs subgroups")
    monkeypatch.setattr("pronk.backends.webgpu.device.generate", widened)
    agrees(replace(SMALL, head_norms=True), on(adapter), lengths=(3,), chunks=(1,))


def test_nan_survives_packing_into_bytes(adapter):
    decoder = replace(SMALL, formats=(Q8_0,)).build()
    gain = Tensor.from_floats("gain", np.array([np.nan] + [1] * 31))
    runner = on(adapter, packed_dot=True)(replace(decoder, final_norm=Norm(gain, 1e-5)), SETTINGS)
    assert np.isnan(runner.submit(batch_of([1])).result()).all()


def test_stories260k_tells_its_story():
    model = pronk.load(data("stories260K/stories260K.bin"), device="webgpu", speculate=False)
    text = model.generate([1], max_tokens=200, temperature=0).text.strip()
    assert text == data("stories260K/expected_greedy_200.txt").read_text().strip()
    on_cpu = pronk.load(data("stories260K/stories260K.bin"), device="cpu")
    for options in (
        {"temperature": 0, "repetition_penalty": 1.5},
        {"temperature": 0, "logit_bias": {300: 30}},
        {"seed": 1},
    ):
        assert (
            model.generate([1], max_tokens=12, **options).tokens
            == on_cpu.generate([1], max_tokens=12, **options).tokens
        )


def test_smollm2_diverges_from_float32_no_more_than_on_the_cpu(adapter):
    """The passage's end goes through the kernels for a few tokens, which round their inputs as on most hardware."""
    checkpoint = open_checkpoint(smollm2())
    tokens = checkpoint.load_tokenizer().encode(data("text/wiki.test.raw").read_text()[1000:2000])[:32]
    quantized, settings = quantize(checkpoint.decoder, to="q4_0"), Settings(cache_tokens=256)

    def log_probabilities(runner):
        (logits,) = np.array(feed(runner, [tokens], [28, 4]), np.float64)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    exact = log_probabilities(CpuRunner(checkpoint.decoder, settings))
    on_gpu, on_cpu = (
        (np.exp(exact) * (exact - log_probabilities(kind(quantized, settings)))).sum(1).mean()
        for kind in (on(adapter, packed_dot=True), CpuRunner)
    )
    print(f"KL {on_gpu:.4f}, against {on_cpu:.4f} on the CPU")
    assert 0 < on_gpu < 1.1 * on_cpu


def test_the_cache_is_sized_to_the_device(adapter, caplog):
    decoder, default = SMALL.build(), replace(SETTINGS, cache_tokens=None)
    assert on(adapter, max_buffer_bytes=1 << 20)(decoder, default).spec.cache_groups[0].n_pages == 512
    assert 1 < on(adapter, free_bytes=2 << 20)(decoder, default).spec.cache_groups[0].n_pages < 512
    assert not caplog.text
    on(adapter, max_buffer_bytes=1 << 20)(decoder, replace(SETTINGS, cache_tokens=20000))
    assert "16,384 tokens, not 20,000" in caplog.text
    with pytest.raises(DeviceMemoryError, match=r"needs [\d.]+ GB, but webgpu:0 .* has [\d.]+: put fewer layers"):
        on(adapter, free_bytes=1000)(decoder, default)


def test_a_card_that_does_not_say_its_size_is_probed(adapter, monkeypatch):
    card = replace(adapter, info=replace(adapter.info, is_software=False, shares_memory=False))
    allocate, alive = WebGpuDevice.allocate, weakref.WeakKeyDictionary()

    def within_three_megabytes(device, n_bytes, element):
        if sum(alive.values()) + n_bytes > 3 << 20:
            raise DeviceMemoryError("full")
        alive[memory := allocate(device, n_bytes, element)] = n_bytes
        return memory

    monkeypatch.setattr(WebGpuDevice, "allocate", within_three_megabytes)
    runner = on(card, max_buffer_bytes=1 << 20)(SMALL.build(), replace(SETTINGS, cache_tokens=None))
    assert 128 < (n_pages := runner.spec.cache_groups[0].n_pages) < 512
    assert runner.spec.cache_groups[0].page_bytes * n_pages < 3 << 20


def test_a_driver_that_dies_is_an_error_and_the_next_load_works(monkeypatch):
    monkeypatch.setattr(process, "_processes", {})  # not the one that other tests share
    runner = WebGpuRunner(SMALL.build(), SETTINGS)
    want, pending = runner.submit(batch_of([1])).result(), runner.submit(batch_of([1]))
    runner.device.process.child.kill()  # wgpu aborts if it loses the device during a step
    for attempt in (pending.result, lambda: runner.submit(batch_of([1]))):
        with pytest.raises(DeviceError, match="failed or was lost; load the model again"):
            attempt()
    again = WebGpuRunner(SMALL.build(), SETTINGS)
    assert np.array_equal(again.submit(batch_of([1])).result(), want)
    again.device.process.stop()


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(DeviceError, match="there is no webgpu:99, only webgpu:0"):
        devices.find_adapter(99)
    monkeypatch.setattr(devices, "_enumerate", devices._enumerate.__wrapped__)
    monkeypatch.setattr(process.DriverProcess, "call", lambda *_: [])
    with pytest.raises(DeviceError, match="found no GPU: install"):
        devices.find_adapter(0)
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(DeviceError, match=r'pip install "\.\[webgpu\]"'):
        devices.list_devices()


def test_auto_trusts_a_card_only_once_it_has_passed_its_trial(adapter, monkeypatch, caplog):
    card = replace(adapter, info=replace(adapter.info, is_software=False), identity="a sound driver")
    verdicts, fetch = {}, WebGpuDevice.fetch
    monkeypatch.setattr(gpu_trial, "read_object", verdicts.get)
    monkeypatch.setattr(gpu_trial, "write_object", verdicts.__setitem__)
    monkeypatch.setattr(placement, "_may_have_gpu", lambda: True)
    monkeypatch.setattr(devices, "_enumerate", lambda: [card])
    assert str(placement.automatic_device()) == "webgpu:0"
    monkeypatch.setattr(WebGpuDevice, "fetch", lambda device: 1.1 * fetch(device))
    assert str(placement.automatic_device()) == "webgpu:0"  # the verdict was kept
    assert not caplog.text
    card = replace(card, identity="a faulty driver")
    assert str(placement.automatic_device()) == "cpu"
    assert "computed a trial model wrongly, so auto passes it over" in caplog.text
    runners.make_runner(SMALL.build(), SETTINGS, {"device": "webgpu"}, False)
    assert "do not trust its results" in caplog.text


def test_use_after_a_fork_is_refused(monkeypatch):
    runner = WebGpuRunner(SMALL.build(), SETTINGS)
    monkeypatch.setitem(shared._owners, "webgpu", -1)
    with pytest.raises(DeviceError, match="spawn"):
        runner.submit(batch_of([1]))
