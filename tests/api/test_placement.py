import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pronk
from pronk.api import placement, runners
from pronk.api.placement import place
from pronk.backends.common.gpu.device import DeviceInfo
from pronk.backends.common.gpu.footprint import footprint
from pronk.backends.common.settings import Settings
from pronk.errors import DeviceMemoryError, OptionError
from tests.backends.builders import Design
from tests.shared import data

DECODER = Design(n_layers=6).build()


def placed(**options):
    return [(str(device), len(layers)) for device, layers in place(DECODER, Settings(), options).stages]


def pretend(monkeypatch, memory_bytes, is_software=False, shares_memory=False, probed_bytes=1 << 40):
    card = DeviceInfo("webgpu", 0, "card", is_software, memory_bytes, (), shares_memory)
    monkeypatch.setattr("pronk.api.gpu_trial.fault_of", lambda index: "")
    monkeypatch.setattr(placement, "_probe", lambda gpu, wanted_bytes: min(wanted_bytes, probed_bytes))
    monkeypatch.setattr(placement, "find_spec", bool)
    monkeypatch.setattr(placement, "_may_have_gpu", lambda: True)
    monkeypatch.setattr(placement, "gpus", lambda name: [card])


@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({"device_layers": "webgpu:4,cpu"}, [("webgpu:0", 4), ("cpu", 2)]),
        ({"device_layers": " CPU:1, cuda "}, [("cpu", 1), ("cuda:0", 5)]),
        ({"device_layers": "cuda:0:2,cuda[1]:4"}, [("cuda:0", 2), ("cuda:1", 4)]),
        ({"device_layers": "0:2;1:3", "device": "cuda"}, [("cuda:0", 2), ("cuda:1", 3), ("cpu", 1)]),
        ({"device_layers": "4", "device": "cuda:1"}, [("cuda:1", 4), ("cpu", 2)]),
        ({"device_layers": "6"}, [("webgpu:0", 6)]),
    ],
)
def test_device_maps(options, stages):
    assert placed(**options) == stages


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("webgpu:4,cpu:1", "places 5 layers, but the model has 6"),
        ("0:4;1:4", "places 8 layers, but the model has 6"),
        ("webgpu,cpu", "only one device"),
        ("cuda:0,cpu", "cuda:0:COUNT"),
        ("tpu:3", "cannot read 'tpu:3'"),
    ],
)
def test_a_map_that_does_not_add_up_is_refused(text, cause):
    with pytest.raises(OptionError, match=cause):
        placed(device_layers=text)


def test_a_topology_places_layers(tmp_path):
    (topology := tmp_path / "topology.yml").write_text("0-2:\n  device: cuda[1]\n4:\n  device: metal[0]\n")
    assert placed(topology=topology) == [("cuda:1", 2), ("cpu", 2), ("webgpu:0", 1), ("cpu", 1)]


def test_auto_fits_a_real_gpu_and_never_takes_a_software_one(monkeypatch):
    pretend(monkeypatch, None, is_software=True)
    assert placed() == [("cpu", 6)]
    four_layers = footprint(DECODER, Settings(layers=range(4))).total_bytes(1024) / 0.85 + 1
    for said in (four_layers, None):
        pretend(monkeypatch, said, probed_bytes=four_layers)
        assert placed() == [("webgpu:0", 4), ("cpu", 2)]


def test_auto_takes_the_cpu_where_a_gpu_would_fail_or_break_a_limit(monkeypatch, caplog):
    pretend(monkeypatch, 1000)
    assert placed() == [("cpu", 6)]
    assert "one layer needs" in caplog.text
    pretend(monkeypatch, None, shares_memory=True)
    assert placed() == [("webgpu:0", 6)]
    assert place(DECODER, Settings(memory_limit=1 << 30), {}).on_cpu == [range(6)]
    monkeypatch.setattr(placement, "available_memory", lambda: 1000)
    assert placed() == [("cpu", 6)]


def test_a_gpu_that_is_fuller_than_it_seemed_gets_fewer_layers_until_they_fit(monkeypatch, caplog):
    build, story = runners.stage_runner, data("stories260K/stories260K.bin")
    want = pronk.load(story, device="cpu").logits([1, 5, 9])

    def two_layer_card(decoder, settings, device, progress):
        if device.back_end == "webgpu" and len(settings.layers) > 2:
            raise DeviceMemoryError("full")
        return build(decoder, settings, placement.CPU, progress)

    pretend(monkeypatch, None)
    monkeypatch.setattr(runners, "stage_runner", two_layer_card)
    with caplog.at_level(logging.WARNING):
        assert np.array_equal(pronk.load(story).logits([1, 5, 9]), want)
    assert "webgpu:0 holds 2 layers" in caplog.text
    with pytest.raises(DeviceMemoryError):
        pronk.load(story, device_layers="webgpu:3,cpu")


def test_a_model_split_over_back_ends_agrees_with_the_whole():
    story = data("stories260K/stories260K.bin")
    whole, split = pronk.load(story, device="cpu"), pronk.load(story, device_layers="cpu:2,reference:1,cpu")
    assert_allclose(split.logits(range(1, 70)), whole.logits(range(1, 70)), atol=1e-4)
    assert split.generate(temperature=0, max_tokens=200).text == data("stories260K/expected_greedy_200.txt").read_text()
