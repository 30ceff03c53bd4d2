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
from tests.model.adapters.peft_models import lora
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


def test_a_damaged_file_never_gives_a_wrong_result(cache):
    def damage():
        (file,) = cache.iterdir()
        with file.open("r+b") as opened:
            opened.seek(file.stat().st_size // 2)
            opened.write(bytes(20_000))

    path = tiny_model("smollm3", num_hidden_layers=6).path
    before = streamed(path).logits(TOKENS)
    damage()
    model = streamed(path)
    assert np.array_equal(model.logits(TOKENS), before)
    assert np.array_equal(streamed(path).logits(TOKENS), model.logits(TOKENS))  # sharing it is no change
    damage()
    with pytest.raises(DeviceError, match="was changed while its weights were in use"):
        model.logits(TOKENS[::-1])


def test_a_model_replaced_with_its_size_and_date_kept_is_noticed(cache, tmp_path):
    path = shutil.copytree(tiny_model("smollm3", num_hidden_layers=6).path, tmp_path / "model")
    before, stat = streamed(path).logits(TOKENS), (file := path / "model.safetensors").stat()
    with file.open("r+b") as opened:
        opened.seek(-2000, os.SEEK_END)
        opened.write(bytes(400))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not np.array_equal(streamed(path).logits(TOKENS), before)


def test_a_later_adapter_takes_its_memory_from_the_weights(cache, monkeypatch):
    path, adapter = tiny_model("starcoder2").path, lora("starcoder2", r=1).path
    whole, keep_all = pronk.load(path, device="cpu", adapters={"a": adapter}), streaming.Streamer
    n_bytes = sum(matrix.n_bytes for matrix in whole._driver._engine._runner._weights.matrices.values())
    monkeypatch.setattr(streaming, "room_for_weights", lambda *_: n_bytes + 1000)
    with pytest.raises(DeviceError, match=r"reading it needs [\d.]+ MB, but the memory limit leaves"):
        pronk.load(path, device="cpu", memory_limit="1GB").load_adapter("a", adapter)

    monkeypatch.setattr(streaming, "room_for_weights", lambda *_: 0)
    monkeypatch.setattr(streaming, "Streamer", lambda a, b, _, *more: keep_all(a, b, 1 << 30, *more))
    model = pronk.load(path, device="cpu", memory_limit="1GB")
    streamer = model._driver._engine._runner._streamer
    streamer._spare_bytes = sum(matrix.n_bytes for matrix in streamer._resident)  # so it is just full
    assert not streamer.streamed_bytes
    model.load_adapter("a", adapter)
    assert streamer.streamed_bytes
    assert np.array_equal(model.logits(TOKENS, adapter="a"), whole.logits(TOKENS, adapter="a"))


def test_calibration_and_a_draft_keep_to_the_limit(tmp_path, monkeypatch):
    path = tiny_model("smollm3", max_position_embeddings=1 << 20).path
    for module in (budget, streaming):
        monkeypatch.setattr(module, "resident_memory", lambda: 10**9 - 1000)
    (text := tmp_path / "text").write_text("Once upon a time")
    for options, what in (({"quantize": "q8_0", "calibration": text}, "calibration"), ({"draft": path}, "draft model")):
        with pytest.raises(DeviceError, match=f"{what} needs [\\d.]+ MB, but the memory limit leaves 0.0"):
            pronk.load(path, device="cpu", memory_limit="1GB", **options)

    limits = []
    monkeypatch.setattr(budget, "resident_memory", lambda: 0)
    monkeypatch.setattr(streaming, "room_for_weights", lambda limit, *_: limits.append(limit) or limit)
    pronk.load(path, device="cpu", memory_limit="1GB", draft=path)
    assert 1 / 17 < 1 - limits[0] / 1e9 < 1 / 14  # a sixteenth for its cache, and its activations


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
