"""Whole models through `pronk.load`, against transformers and published outputs."""

import gc
import json
import shutil
import weakref
from itertools import count, islice

import numpy as np
import pytest
import tokenizers
from numpy.testing import assert_allclose

import pronk
from pronk.api.perplexity import measure_quality
from pronk.engine.request import Request
from pronk.errors import ContextError, NumericError, OptionError
from tests.shared import data, smollm2
from tests.tiny import FAMILIES, VOCAB_SIZE, tiny_model

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 90).tolist()  # past every window and unscaled context


@pytest.fixture(scope="module")
def stories():
    return pronk.load(data("stories260K/stories260K.bin"))


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_logits_match_transformers(family):
    tiny = tiny_model(family)
    model = pronk.load(tiny.path, device="cpu")
    for tokens in (TOKENS, TOKENS[:20]):
        assert_allclose(model.logits(tokens), tiny.logits(tokens), atol=1e-3)


def test_a_trained_model_matches_transformers_and_survives_quantizing():
    import torch
    from transformers import AutoModelForCausalLM

    model = pronk.load(smollm2(), quantize="f32", device="cpu")
    tokens = model.tokenizer.encode(data("text/wiki.test.raw").read_text(encoding="utf-8")[:900])[:128]
    with torch.no_grad():
        want = AutoModelForCausalLM.from_pretrained(smollm2(), dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    assert_allclose(model.logits(tokens), want, atol=1e-3)

    truth = want.log_softmax(-1)
    for options, most in [
        ({}, 1e-5),
        ({"quantize": "q8_0", "kv_type": "q8"}, 0.02),
        ({"quantize": "Q4_K_M"}, 0.12),
    ]:
        got = torch.from_numpy(pronk.load(smollm2(), device="cpu", **options).logits(tokens)).log_softmax(-1)
        assert (truth.exp() * (truth - got)).sum(-1).mean() < most


def test_streaming_and_batching_give_what_generate_gives(stories):
    prompts, options = ["Once", "The dog", [1, 403]], {"max_tokens": 30, "seed": 5}
    alone = [stories.generate(prompt, **options) for prompt in prompts]
    assert [len(out.tokens) for out in alone] == [30] * 3
    assert ["".join(stories.stream(prompt, **options)) for prompt in prompts] == [out.text for out in alone]
    assert stories.generate_many(prompts, **options) == alone
    assert stories.generate_many([Request("Once", {"max_tokens": 4})], **options)[0].tokens == alone[0].tokens[:4]
    first, second = stories.sample("Once", 2, **options)
    assert first.tokens == alone[0].tokens != second.tokens


def test_generate_many_reads_an_endless_input_only_as_needed(stories):
    numbers = count()
    results = stories.generate_many(([1, 3 + n % 500] for n in numbers), max_tokens=2)
    assert len(list(islice(results, 300))) == 300
    assert next(numbers) < 600
    results.close()
    assert stories.stats().pages_in_use == 0


def test_a_bad_item_raises_after_the_results_before_it(stories):
    results = stories.generate_many(iter(["Once", [9999], "The"]), max_tokens=2)
    assert len(next(results).tokens) == 2
    with pytest.raises(OptionError, match="9999"):
        next(results)


def test_embeddings_are_pooled_hidden_states():
    import torch

    tiny = tiny_model("llama3")
    model = pronk.load(tiny.path)
    with torch.no_grad():
        hidden = tiny.model.model(torch.tensor([TOKENS])).last_hidden_state[0].numpy()
    for pooling, want in [("mean", hidden.mean(0)), ("last", hidden[-1])]:
        assert_allclose(model.embed([TOKENS], pooling=pooling)[0], want / np.linalg.norm(want), atol=1e-4)


def test_the_context_is_never_cut_silently():
    model = pronk.load(data("stories260K/stories260K.bin"), context=256)
    with pytest.raises(ContextError, match="300 tokens, but the context is 256"):
        model.generate([1] * 300)
    out = model.generate([1] * 250, ignore_eos=True)
    assert (len(out.tokens), out.finish_reason) == (6, "length")
    with pytest.raises(ContextError, match=r"needs 109 tokens of KV cache, but there is room for 64"):
        pronk.load(data("stories260K/stories260K.bin"), cache_tokens=64).generate([1] * 10, max_tokens=100)


@pytest.mark.parametrize(
    "wrong",
    [
        {"prompt": [512]},
        {"prompt": [-1]},
        {"prompt": []},
        {"prompt": [1.5]},
        {"prompt": b"bytes"},
        {"max_tokens": -1},
        {"max_tokens": 2.5},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 1.5},
        {"top_k": -2},
        {"seed": 2**64},
        {"stop": [1]},
        {"stop_token_ids": [999999]},
        {"logit_bias": {"AI": -100}},
        {"logit_bias": {999999: 5}},
        {"logprobs": 101},
        {"constraint": "[a-z]+"},
        {"logits_function": 3},
        {"ignore_eos": "no"},
        {"cache_salt": 3},
        {"temprature": 1},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(stories, wrong):
    with pytest.raises(OptionError) as caught:
        stories.generate(**wrong)
    assert [caught.value.option] == list(wrong)
    assert caught.value.option in str(caught.value)


@pytest.mark.parametrize(
    "wrong",
    [{"threads": 0}, {"context": 513}, {"kv_type": "f8"}, {"device": "tpu"}, {"memory_limit": "lots"}, {"quantise": 1}],
    ids=str,
)
def test_a_wrong_load_option_is_named(wrong):
    with pytest.raises(OptionError, match=next(iter(wrong))):
        pronk.load(data("stories260K/stories260K.bin"), **wrong)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: pronk.load(None),
        lambda model: pronk.load("any", speculate="no"),
        lambda model: pronk.load("any", revision=3),
        lambda model: pronk.load_tokenizer(3),
        lambda model: model.submit("Once"),
        lambda model: model.submit(Request("Once", None)),
        lambda model: model.submit(Request("Once", show_special=1)),
        lambda model: model.submit(Request("Once", resume=([5], 1))),
        lambda model: model.submit(Request("Once", resume=pronk.Resume([5], "x"))),
        lambda model: model.submit(Request("Once", resume=pronk.Resume([5] * 600, 1))),
        lambda model: model.generate("Once", logits_function=lambda _, logits: ["x"] * len(logits)),
        lambda model: model.generate_many(3),
        lambda model: model.generate_many([Request("Once", None)]),
        lambda model: model.logits("Once upon", last=1.5),
        lambda model: model.embed(3),
        lambda model: model.unload_adapter([]),
        lambda model: measure_quality(model, "Once upon a time. " * 9, length=2),
        lambda model: measure_quality(model, "Once upon a time. " * 9, length=8, chunks=-1),
    ],
)
def test_a_wrong_argument_is_an_option_error(stories, call):
    with pytest.raises(OptionError):
        call(stories)


def test_none_means_the_default():
    model = pronk.load(data("stories260K/stories260K.bin"), speculate=None, device=None)
    model.generate([5] * 20, max_tokens=9, logit_bias={5: 100})
    assert model.stats().accepted_tokens


def test_every_end_token_in_the_models_files_ends_a_reply_unless_all_are_ignored(tmp_path):
    folder = shutil.copytree(tiny_model("llama3").path, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 77]}))
    model = pronk.load(folder)
    for token in (2, 77):
        out = model.generate("a", logit_bias={token: 100})
        assert (out.text, out.tokens, out.finish_reason, out.stop) == ("", [], "stop", token)
    out = model.generate("a", logit_bias={2: 100, 77: 100}, temperature=5, ignore_eos=True, max_tokens=200, seed=1)
    assert (set(out.tokens), len(out.tokens), out.finish_reason) == ({2, 77}, 200, "length")


def test_infill_ends_on_the_end_of_a_text_and_of_a_turn(tmp_path):
    folder = shutil.copytree(tiny_model("qwen2").path, tmp_path / "model")
    vocabulary = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary.add_special_tokens(["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"])
    vocabulary.save(str(folder / "tokenizer.json"))
    model = pronk.load(folder)
    for token in map(vocabulary.token_to_id, ["<|endoftext|>", "<|im_end|>"]):
        out = model.infill("a", "b", logit_bias={token: 100})
        assert (out.text, out.finish_reason, out.stop) == ("", "stop", token)


def test_a_draft_with_another_vocabulary_is_refused():
    with pytest.raises(OptionError, match="vocabularies differ"):
        pronk.load(data("stories260K/stories260K.bin"), draft=tiny_model("llama3").path)


def test_a_penalty_in_the_models_files_keeps_the_cool_defaults(tmp_path):
    folder = shutil.copytree(tiny_model("llama3").path, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.1}))
    assert pronk.load(folder).sampling == {"temperature": 0.7, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}


def test_nan_weights_are_reported(tmp_path):
    stored = bytearray(data("stories260K/stories260K-v1.bin").read_bytes())
    stored[256:260] = np.float32("nan").tobytes()
    (tmp_path / "nan.bin").write_bytes(stored)
    model = pronk.load(tmp_path / "nan.bin", tokenizer=data("stories260K/tok512.bin"))
    for call in (model.generate, model.logits, model.embed):
        with pytest.raises(NumericError):
            call("Once")


def test_a_dropped_model_frees_its_weights_without_the_garbage_collector():
    gc.disable()
    try:
        model = pronk.load(data("stories260K/stories260K.bin"), device="cpu")
        model.generate(max_tokens=3)
        weights = weakref.ref(model._driver._engine._runner._weights._memory)
        del model
        assert weights() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("wrong", [[5] * 600, Request("a", {"adapter": "absent"})])
def test_a_wrong_item_in_a_list_is_pointed_out_before_any_work_is_lost(stories, wrong):
    n_steps = stories.stats().steps
    with pytest.raises(OptionError, match="item 2 of the prompts"):
        stories.generate_many(["a", "b", wrong], max_tokens=1)
    assert stories.stats().steps == n_steps


@pytest.mark.parametrize("files", [{"ab": "text"}, ["ab"], [("a.py", b"text")], None])
def test_infill_refuses_files_that_are_not_pairs(stories, files):
    with pytest.raises(OptionError, match="pairs"):
        stories.infill("a", "b", files=files)
