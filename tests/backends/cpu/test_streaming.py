import json
import logging
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import pronk
from pronk.api import budget
from pronk.backends.cpu import streaming
from pronk.errors import DeviceError
from tests.shared import smollm2
from tests.tiny import tiny_model

TOKENS = list(range(3, 80))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of streamed weights. Any limit leaves room for about two layers of a tiny model."""
    monkeypatch.setattr("pronk.backends.cpu.tile_file.cache_directory", lambda: tmp_path)
    monkeypatch.setattr(streaming, "room_for_weights", lambda *_: 330_000)
    return tmp_path / "weights"


def streamed(path, **options):
    model = pronk.load(path, device="cpu", memory_limit="1GB", **options)
    assert model._driver._engine._runner._streamer.streamed_bytes
    return model


@pytest.mark.parametrize(("family", "quantize"), [("smollm3", None), ("mixtral", "q8_0"), ("gemma3", "bf16")])
def test_streaming_gives_the_same_bits(cache, family, quantize):
    path = tiny_model(family, num_hidden_layers=6).path
    whole, model = pronk.load(path, device="cpu", quantize=quantize), streamed(path, quantize=quantize)
    assert np.array_equal(model.logits(TOKENS), whole.logits(TOKENS))
    assert model.generate(TOKENS, max_tokens=9, seed=1).tokens == whole.generate(TOKENS, max_tokens=9, seed=1).tokens


def test_the_disk_cache_is_reused_only_while_it_is_right_and_keeps_to_its_cap(cache, tmp_path, monkeypatch):
    path = shutil.copytree(tiny_model("smollm3", num_hidden_layers=6).path, tmp_path / "model")
    before = streamed(path).logits(TOKENS)
    (first,) = cache.iterdir()
    inode = first.stat().st_ino
    assert np.array_equal(streamed(path).logits(TOKENS), before)
    assert [file.stat().st_ino for file in cache.iterdir()] == [inode]

    with (path / "model.safetensors").open("r+b") as file:
        file.seek(-2000, os.SEEK_END)
        file.write(bytes(400))
    monkeypatch.setenv("PRONK_CACHE_LIMIT", str(first.stat().st_size + 1000))
    after = streamed(path).logits(TOKENS)
    assert np.array_equal(after, pronk.load(path, device="cpu").logits(TOKENS))
    assert not np.array_equal(after, before)
    (second,) = cache.iterdir()
    assert second != first

    os.truncate(second, 5000)
    assert np.array_equal(streamed(path).logits(TOKENS), after)
    monkeypatch.setenv("PRONK_CACHE_LIMIT", "1kB")
    with pytest.raises(DeviceError, match="raise PRONK_CACHE_LIMIT"):
        streamed(path, quantize="f16")


def test_a_model_too_large_for_the_machine_streams_with_a_notice(cache, monkeypatch, caplog):
    monkeypatch.setattr(budget, "total_memory", lambda: 1_000_000)
    monkeypatch.setattr(budget, "available_memory", lambda: 500_000)
    with caplog.at_level(logging.WARNING):
        pronk.load(tiny_model("smollm3", num_hidden_layers=6).path, device="cpu")
    assert "read from disk" in caplog.text
    assert any(cache.iterdir())


def test_a_limit_below_two_layers_says_how_much_more_is_enough(monkeypatch):
    monkeypatch.setattr(streaming, "resident_memory", lambda: 200_000_000)
    path = tiny_model("smollm3", max_position_embeddings=1 << 20).path  # so the cache takes its whole share
    with pytest.raises(DeviceError, match=r"the memory limit leaves 0\.0") as refusal:
        pronk.load(path, device="cpu", memory_limit="20MB")
    more = int(re.search(r"raise it by (\d+) MB", str(refusal.value))[1])
    assert pronk.load(path, device="cpu", memory_limit=f"{20 + more}MB").logits(TOKENS).any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_stays_below_the_limit(tmp_path):
    program = """
import json, re, sys, pronk
model = pronk.load(sys.argv[1], device="cpu", memory_limit="400MB")
out = model.generate("The capital of France is Paris. " * 45, max_tokens=3, temperature=0)
print(json.dumps([out.tokens, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024]))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program, smollm2()], env=os.environ | {"PRONK_CACHE": str(tmp_path)}
    )
    tokens, peak_bytes = json.loads(printed)
    assert peak_bytes < 400e6
    whole = pronk.load(smollm2(), device="cpu")
    assert tokens == whole.generate("The capital of France is Paris. " * 45, max_tokens=3, temperature=0).tokens
    assert any((tmp_path / "weights").iterdir())
