from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from pronk.api.onnx import export_onnx
from pronk.backends.onnx import graph, pool
from pronk.backends.reference.forward import forward
from pronk.errors import ModelFileError, OptionError, UnsupportedError
from pronk.model.checkpoint import open_checkpoint
from pronk.model.export import write_gguf
from pronk.model.parts import Linear, rewrite
from pronk.quant.encode import convert
from pronk.quant.formats import Q4_0, Q8_0
from pronk.quant.tensor import Tensor
from tests.backends.onnx.helpers import POOLED, TOKENS, exported, open_runner, stepwise_logits
from tests.shared import data
from tests.tiny import FAMILIES, tiny_model

MIXTURES = ("mixtral", "qwen3_moe")


def check(folder):
    for path in folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
    return folder


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in MIXTURES])
def test_every_dense_family_matches_the_reference_and_transformers(family, split):
    tiny = tiny_model(family)
    runner, decoder = open_runner(check(exported(tiny.path, split))), open_checkpoint(tiny.path).decoder
    for tokens in (TOKENS, TOKENS[:30]):  # either side of LongRoPE's switch
        logits = stepwise_logits(runner, tokens)
        assert_allclose(logits, forward(decoder, tokens).logits, atol=2e-4)
        assert_allclose(logits, tiny.logits(tokens), atol=1e-3)


@pytest.mark.parametrize(("split", "memory_limit"), [(False, None), (True, None), (True, POOLED + 1_000_000)])
@pytest.mark.parametrize("family", ["llama3", "gemma2"])
@pytest.mark.parametrize(("weights", "form"), [("f16", None), ("q8", Q8_0), ("q4", Q4_0)])
def test_narrow_weights_match_the_reference_with_the_same_weights(
    weights, form, family, split, memory_limit, monkeypatch
):
    monkeypatch.setattr(pool, "_SLICE_VALUES", 3000)
    path = tiny_model(family).path
    decoder = open_checkpoint(path).decoder
    if form:
        decoder = rewrite(
            decoder, Linear, lambda it: replace(it, weight=convert(it.weight, Q8_0 if it.layer is None else form))
        )
    runner = open_runner(check(exported(path, split, weights)), memory_limit=memory_limit)
    error = stepwise_logits(runner, TOKENS) - forward(decoder, TOKENS).logits
    assert error.std() < (0.04 if form else 0.004)  # of logits near 1; ONNX Runtime rounds activations to 8 bits


def test_rows_that_are_not_whole_blocks_are_quantized_too():
    path = data("stories260K/stories260K.bin")
    logits = stepwise_logits(open_runner(check(exported(path, weights="q8"))), [1, *TOKENS])
    expected = forward(open_checkpoint(path).decoder, [1, *TOKENS]).logits
    assert (logits - expected).std() < 0.05 * expected.std()


def test_a_plain_script_runs_a_padded_batch():
    tiny = tiny_model("mistral")
    session = onnxruntime.InferenceSession(exported(tiny.path) / "model.onnx")
    mask = np.array([[1] * 40, [0] * 7 + [1] * 33])
    ids = np.array([TOKENS[:40], [0] * 7 + TOKENS[20:53]])
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    pasts = {each.name: np.zeros((2, 2, 0, 8), np.float32) for each in session.get_inputs()[3:]}
    for start, stop in [(0, 39), (39, 40)]:
        feeds = {"input_ids": ids[:, start:stop], "position_ids": positions[:, start:stop]}
        logits, *presents = session.run(None, {**feeds, "attention_mask": mask[:, :stop], **pasts})
        pasts = dict(zip(pasts, presents, strict=True))
    assert_allclose(logits[:, 0], [tiny.logits(TOKENS[:40])[-1], tiny.logits(TOKENS[20:53])[-1]], atol=1e-3)


@pytest.mark.parametrize(("split", "memory_limit"), [(False, None), (True, POOLED + 1_000_000)])
def test_large_weights_go_to_external_data(split, memory_limit, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "EMBEDDED_BYTES", 50_000)
    tiny, reports = tiny_model("llama"), []
    checkpoint = open_checkpoint(tiny.path)
    export_onnx(
        checkpoint, checkpoint.decoder, tmp_path, split=split, weights="f32", progress=lambda *r: reports.append(r)
    )
    assert all(path.stat().st_size < 50_000 for path in check(tmp_path).glob("*.onnx"))
    assert reports[-1][0] == reports[-1][1]
    logits = stepwise_logits(open_runner(tmp_path, memory_limit=memory_limit), TOKENS)
    assert_allclose(logits, tiny.logits(TOKENS), atol=1e-3)


def test_a_layer_has_the_interface_of_llama_onnx_in_order():
    layer = onnx.load(exported(tiny_model("llama").path, True, "f16") / "decoder-merge-1.onnx").graph
    names = " ".join(value.name for value in (*layer.input, *layer.output))
    assert names == "hidden_in attn_mask position_ids past_key_in past_value_in hidden_out past_key past_value"
    assert {value.type.tensor_type.elem_type for value in layer.output} == {onnx.TensorProto.FLOAT16}


def test_longrope_survives_the_way_through_gguf(tmp_path):
    tiny = tiny_model("phi3")
    checkpoint = open_checkpoint(tiny.path)
    write_gguf(checkpoint, checkpoint.decoder, tmp_path / "phi3.gguf")
    runner = open_runner(exported(tmp_path / "phi3.gguf"))
    assert_allclose(stepwise_logits(runner, TOKENS), tiny.logits(TOKENS), atol=1e-3)


def test_experts_are_refused_by_name(tmp_path):
    checkpoint = open_checkpoint(tiny_model("mixtral").path)
    with pytest.raises(UnsupportedError, match="mixture of experts"):
        export_onnx(checkpoint, checkpoint.decoder, tmp_path / "out", split=False, weights="f32")
    assert not list(tmp_path.iterdir())


def test_a_failure_midway_leaves_nothing(tmp_path):
    checkpoint = open_checkpoint(tiny_model("llama").path)
    huge = Tensor.from_floats("head", np.full((320, 64), 1e9))
    decoder = replace(checkpoint.decoder, head=replace(checkpoint.decoder.head, weight=huge))
    with pytest.raises(ModelFileError, match="too large for F16"):
        export_onnx(checkpoint, decoder, tmp_path / "out", split=True, weights="f16")
    assert not list(tmp_path.iterdir())


def test_the_input_is_never_written_to():
    checkpoint = open_checkpoint(tiny_model("llama").path)
    for out in (checkpoint.path, checkpoint.path / "model.safetensors"):
        with pytest.raises(OptionError, match="not replaced"):
            export_onnx(checkpoint, checkpoint.decoder, out, split=False, weights="f32")
