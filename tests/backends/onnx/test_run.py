"""Graphs that pronk did not write."""

import json
import shutil

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from pronk.backends.onnx import pool, whole
from pronk.errors import DeviceError
from pronk.model.runner import Batch, Chunk
from tests.backends.onnx.helpers import (
    POOLED,
    TOKENS,
    exported,
    feed,
    genai_folder,
    open_runner,
    optimum_fixture,
    stepwise_logits,
    torch_split_folder,
)
from tests.shared import data
from tests.tiny import tiny_model


@pytest.mark.parametrize("layout", ["single", "pair", "merged"])
def test_optimum_matches_transformers(layout):
    expected = np.load(optimum_fixture("expected.npz"))
    logits = stepwise_logits(open_runner(optimum_fixture(layout)), expected["tokens"].tolist())
    assert_allclose(logits, expected["logits"], atol=1e-3)


_LONGROPE = {"type": "longrope", "rope_theta": 1e4, "short_factor": [1.1] * 8, "long_factor": [3.0] * 8}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3", {}), ("gemma2", {}), ("phi3", {"rope_parameters": _LONGROPE, "sliding_window": None})],
)
def test_genai_matches_transformers_as_its_buffer_grows(family, changes, monkeypatch):
    monkeypatch.setattr(whole, "_FIRST_CAPACITY", 8)
    tiny = tiny_model(family, **changes)
    runner = open_runner(genai_folder(tiny.path, "fp32"))
    for tokens in (TOKENS, TOKENS[:30]):
        assert_allclose(stepwise_logits(runner, tokens), tiny.logits(tokens), atol=1e-3)


def test_genai_int4_matches_genai_itself():
    import onnxruntime_genai as genai

    folder = genai_folder(tiny_model("qwen3").path, "int4")
    model = genai.Model(str(folder))
    generator, runner = genai.Generator(model, genai.GeneratorParams(model)), open_runner(folder)
    for start, stop in [(0, 10), (10, 11), (11, 12)]:
        generator.append_tokens(TOKENS[start:stop])
        assert_allclose(feed(runner, TOKENS[start:stop], start), generator.get_output("logits")[0], atol=1e-4)


def test_gpt2_with_joined_pasts_gives_its_published_tokens():
    folder = data("onnx/tiny-random-gpt2")
    expected, runner = json.loads((folder / "expected_greedy.json").read_text()), open_runner(folder)
    texts = [list(prompt) for prompt in expected["input_ids"]]
    for start in [0, *range(4, 9)]:
        rows = runner.submit(Batch([Chunk(n, text[start:], start, [], 1) for n, text in enumerate(texts)])).result()
        texts = [[*text, int(row.argmax())] for text, row in zip(texts, rows, strict=True)]
    assert texts == expected["output_ids"]


def test_a_graph_that_gives_only_its_last_row_still_gives_every_row_wanted(tmp_path):
    tiny = tiny_model("llama")
    folder = shutil.copytree(exported(tiny.path), tmp_path / "pruned")
    model = onnx.load(folder / "model.onnx")
    model.graph.node[-1].output[0] = "all"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
    model.graph.node.append(onnx.helper.make_node("Gather", ["all", "last"], ["logits"], axis=1))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(model, folder / "model.onnx")
    runner = open_runner(folder)
    assert feed(runner, TOKENS[:5], 0, n_outputs=0).shape == (0, 320)
    assert_allclose(feed(runner, TOKENS[5:20], 5, n_outputs=3), tiny.logits(TOKENS[:20])[-3:], atol=1e-3)


@pytest.mark.parametrize("memory_limit", [None, POOLED + 1_000_000])
@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-3), (True, 0.03)])
def test_split_folder_from_torch_matches_transformers(half, tolerance, memory_limit, monkeypatch):
    monkeypatch.setattr(pool, "_SLICE_VALUES", 3000)  # seven slices, which do not divide the vocabulary
    runner = open_runner(torch_split_folder(half), memory_limit=memory_limit)
    assert (runner.pool is None) == (memory_limit is None)
    assert_allclose(stepwise_logits(runner, TOKENS), tiny_model("llama").logits(TOKENS), atol=tolerance)


def test_the_pool_keeps_what_fits_and_loads_the_rest_once_for_a_batch():
    tiny = tiny_model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=6)
    folder = exported(tiny.path, split=True)
    layer_bytes, head_bytes = (folder / "decoder-merge-0.onnx").stat().st_size, 320 * 256 * 4
    runner = open_runner(folder, memory_limit=POOLED + 3 * layer_bytes)  # a buffer, and two to keep
    runner.submit(Batch([Chunk(n, TOKENS[n : n + 5], 0, [], 0) for n in range(3)]))
    before = runner.pool.bytes_loaded
    rows = runner.submit(Batch([Chunk(n, TOKENS[n + 5 : n + 6], 5, [], 1) for n in range(3)])).result()
    assert runner.pool.bytes_loaded - before == pytest.approx(4 * layer_bytes + head_bytes, rel=0.01)
    assert_allclose(rows, [tiny.logits(TOKENS[n : n + 6])[-1] for n in range(3)], atol=1e-3)

    feed(runner, (TOKENS * 3)[:128], 0, sequence=3, n_outputs=0)  # its cache and activations need the room
    before = runner.pool.bytes_loaded
    feed(runner, [5], 128, sequence=3)
    assert runner.pool.bytes_loaded - before > 5 * layer_bytes


def test_a_limit_that_cannot_be_met_says_what_is_needed():
    with pytest.raises(DeviceError, match=r"memory_limit is 50 MB, but this model needs 19\d MB"):
        open_runner(torch_split_folder(), memory_limit=50_000_000)


@pytest.mark.parametrize("split", [False, True])
def test_a_new_sequence_reuses_only_the_prefix_that_it_shares_with_the_last(split, monkeypatch):
    tiny = tiny_model("llama")
    runner = open_runner(exported(tiny.path, split))
    feed(runner, TOKENS[:40], 0, n_outputs=1)
    runner.release(0)
    ran, run = [], runner._run
    monkeypatch.setattr(runner, "_run", lambda works, hidden: ran.extend(works) or run(works, hidden))
    tokens = [*TOKENS[:25], 4, *TOKENS[26:45]]
    feed(runner, tokens[:20], 0, sequence=1, n_outputs=0)
    assert_allclose(feed(runner, tokens[20:], 20, sequence=1, n_outputs=2), tiny.logits(tokens)[-2:], atol=1e-3)
    assert [(work.start, work.end) for work in ran] == [(25, 45)]
