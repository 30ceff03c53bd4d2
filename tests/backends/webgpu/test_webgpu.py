"""The WebGPU back end on the best adapter there is, which in CI is Mesa's software one."""

import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest

import pronk
from pronk.backends.common.gpu import device as shared
from pronk.backends.common.gpu.runner import GpuRunner
from pronk.backends.webgpu import devices
from pronk.backends.webgpu.runner import WebGpuRunner
from pronk.errors import DeviceError, DeviceMemoryError
from pronk.quant.formats import Q2_K, Q4_0, Q5_1, Q6_K, Q8_0
from tests.backends.common.gpu.cases import ALL_CASES, SMALL, batch_of, product, skip_if_slow
from tests.backends.conformance import SETTINGS
from tests.shared import data, require

_ALSO_SLOW = ("small heads", "quantized experts", "partial rope", "unnormalised experts with biases")


@pytest.fixture(autouse=True)
def adapter():
    require(find_spec("wgpu") and devices.list_devices(), "needs the webgpu extra, and a GPU or mesa-vulkan-drivers")
    return devices.find_adapter(0)


def on(adapter, free_bytes=None, max_buffer_bytes=None, **traits):
    """Makes runners on a lesser, or a greater, adapter."""
    from pronk.backends.webgpu.driver import WebGpuDevice

    def make(decoder, settings):
        device = WebGpuDevice(replace(adapter, traits=replace(adapter.traits, **traits)))
        device.max_buffer_bytes = max_buffer_bytes or device.max_buffer_bytes
        device.free_bytes = lambda: free_bytes
        return GpuRunner(device, decoder, settings)

    return make


@pytest.mark.parametrize("case", ALL_CASES)
def test_case(adapter, case):
    skip_if_slow(case, adapter.info.is_software, _ALSO_SLOW)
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


def test_the_cache_is_sized_to_the_device(adapter, caplog):
    decoder, default = SMALL.build(), replace(SETTINGS, cache_tokens=None)
    assert on(adapter, max_buffer_bytes=1 << 20)(decoder, default).spec.cache_groups[0].n_pages == 512
    assert 1 < on(adapter, free_bytes=2 << 20)(decoder, default).spec.cache_groups[0].n_pages < 512
    assert not caplog.text
    on(adapter, max_buffer_bytes=1 << 20)(decoder, replace(SETTINGS, cache_tokens=20000))
    assert "16,384 tokens, not 20,000" in caplog.text
    with pytest.raises(DeviceMemoryError, match=r"needs [\d.]+ GB, but webgpu:0 .* has [\d.]+: put fewer layers"):
        on(adapter, free_bytes=1000)(decoder, default)


def test_a_lost_device_is_an_error(monkeypatch):
    from pronk.backends.webgpu import driver

    monkeypatch.setattr(driver, "_open", driver._open.__wrapped__)  # not the one that other tests share
    runner = WebGpuRunner(SMALL.build(), SETTINGS)
    runner.submit(batch_of([1])).result()
    runner.device._device.destroy()
    with pytest.raises(DeviceError, match="failed or was lost"):
        runner.submit(batch_of([1])).result()


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(DeviceError, match="there is no webgpu:99, only webgpu:0"):
        devices.find_adapter(99)
    monkeypatch.setattr(devices, "_enumerate", devices._enumerate.__wrapped__)
    monkeypatch.setattr("wgpu.gpu.enumerate_adapters_sync", list)
    with pytest.raises(DeviceError, match="found no GPU: install"):
        devices.find_adapter(0)
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(DeviceError, match=r'pip install "\.\[webgpu\]"'):
        devices.list_devices()


def test_use_after_a_fork_is_refused(monkeypatch):
    runner = WebGpuRunner(SMALL.build(), SETTINGS)
    monkeypatch.setitem(shared._owners, "webgpu", -1)
    with pytest.raises(DeviceError, match="spawn"):
        runner.submit(batch_of([1]))
