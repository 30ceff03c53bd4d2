"""Faults that users of other engines have met, tried through `pronk.load`. Llama 3.1's is in test_architectures."""

import shutil
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pronk
from pronk.errors import ModelFileError
from tests.formats.files import write_llama2c
from tests.model.folders import TOKENS, converted
from tests.shared import data
from tests.tiny import ORIGINAL_CONTEXT, tiny_model


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_longrope_switches_factors_in_the_middle_of_a_reply(device):
    tiny, prompt = tiny_model("phi3"), TOKENS[: ORIGINAL_CONTEXT - 2]
    with pronk.load(tiny.path, device=device, threads=1) as model:
        out = model.generate(prompt, max_tokens=11, temperature=0, ignore_eos=True, logprobs=0)
    for n, (token, found) in enumerate(zip(out.tokens, out.logprobs, strict=True)):
        uncached = tiny.logits(prompt + out.tokens[:n])[-1]
        assert_allclose(found.logprob, uncached[token] - np.logaddexp.reduce(uncached), atol=1e-3)


def test_longrope_factors_do_not_depend_on_the_allocated_context():
    tiny, results = tiny_model("phi3", max_position_embeddings=4096), []
    for context in (ORIGINAL_CONTEXT, 4096):
        with pronk.load(tiny.path, context=context, threads=1) as model:
            results.append(model.logits(TOKENS[:20]))
    assert_array_equal(*results)
    assert_allclose(results[0], tiny.logits(TOKENS[:20]), atol=1e-3)


@pytest.mark.parametrize("end", [0, 20, 100, -1])
@pytest.mark.parametrize("name", ["model.gguf", "model.bin", "model.safetensors"])
def test_an_incomplete_download_fails_at_load_and_is_named(tmp_path, name, end):
    folder = shutil.copytree(tiny_model("llama").path, tmp_path / "model")
    converted(folder, folder / "model.gguf")
    write_llama2c(folder / "model.bin", version=0)
    (folder / name).write_bytes((folder / name).read_bytes()[:end])
    with pytest.raises(ModelFileError, match=name):
        pronk.load(folder if name.endswith("safetensors") else folder / name)


def test_a_missing_shard_fails_at_load_and_is_named(tmp_path):
    tiny_model("llama").model.save_pretrained(tmp_path, max_shard_size="150KB")
    (shard := max(tmp_path.glob("*.safetensors"))).unlink()
    with pytest.raises(ModelFileError, match=shard.name):
        pronk.load(tmp_path)


def test_a_wrong_tokenizer_bin_gives_both_sizes(tmp_path):
    large = tmp_path / "large.bin"  # one layer, 8 wide, with the vocabulary of stories15M
    large.write_bytes(struct.pack("<7i", 8, 8, 1, 1, 1, 32000, 4) + bytes(4 * (32000 * 8 + 7 * 64 + 3 * 8 + 4 * 8)))
    for model, tokenizer, sizes in [
        (large, "stories260K/tok512.bin", "512 .* 32000"),
        (data("stories260K/stories260K.bin"), "llama2c-tokenizer/tokenizer-current.bin", "32000 .* 512"),
    ]:
        with pytest.raises(ModelFileError, match=sizes):
            pronk.load(model, tokenizer=data(tokenizer), device="reference")
