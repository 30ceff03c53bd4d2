import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import pronk
from pronk.api import placement
from pronk.api.describe import describe
from pronk.api.perplexity import measure_quality
from pronk.cli import main
from pronk.errors import OptionError
from tests.shared import data


@pytest.fixture
def story():
    return data("stories260K/stories260K.bin")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory_limit": 0.5}, "must be a size"),
        ({"threads": True}, "whole number"),
        ({"topology": {"0-2": {"isq": "Q8_0"}}}, "topology must be a string or a path, not dict"),
        ({"tokenizer": 3}, "tokenizer must be a string or a path"),
        ({"quantize": "q" * 300}, "unknown quantization type"),
    ],
)
def test_a_wrong_option_is_named(story, options, cause):
    with pytest.raises(pronk.Error, match=cause):
        pronk.load(story, **options)


def test_convert_checks_its_options(story, tmp_path, capsys):
    assert main(["convert", str(story), str(tmp_path / "out.gguf"), "--quantize", "q8_0", "--threads", "-1"]) == 1
    assert "threads must be" in capsys.readouterr().err


def test_a_memory_limit_shrinks_no_context_that_lies_on_a_gpu(story, monkeypatch):
    monkeypatch.setattr(placement, "gpus", lambda name: [])
    options = {"memory_limit": "1GB", "cache_tokens": 64}
    assert describe(story, options | {"device": "webgpu"}).settings.context == 512
    assert describe(story, options | {"device": "cpu"}).settings.context == 64


def test_perplexity_refuses_a_base_with_fewer_tokens(story):
    model = pronk.load(story)
    base = SimpleNamespace(context=512, tokenizer=SimpleNamespace(encode=model.tokenizer.encode, vocab_size=510))
    with pytest.raises(OptionError, match="510 tokens and the model 512"):
        measure_quality(model, "Once upon a time. " * 9, base=base, length=8)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_one_line(story):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "pronk", "tokenize", story, "Once"]
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (ended.returncode, ended.stderr) == (1, "pronk: [Errno 28] No space left on device\n")
