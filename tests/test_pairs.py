"""Every two features, together: they agree with transformers and PEFT, or are refused by name."""

import random
import re
from importlib.util import find_spec
from itertools import combinations, product

import numpy as np
import pytest

import pronk
from pronk.api.onnx import export_onnx
from pronk.api.weights import prepare_decoder
from pronk.backends.cpu import streaming
from pronk.model.checkpoint import open_checkpoint
from tests.model.adapters.peft_models import TOKENS, anymoe, lora, xlora
from tests.shared import require
from tests.tiny import tiny_model

# No value is in two factors, so a case is just a set of them.
FACTORS = {
    "family": ("llama", "starcoder2", "qwen3", "phi3", "gemma2", "gemma3", "mixtral"),
    "weights": ("f32", "f16", "q8_0", "q4_0"),
    "kv": ("own_kv", "kv_f32", "kv_f16", "kv_q8"),
    "back_end": ("cpu", "reference", "webgpu", "split", "onnx"),
    "adapter": ("base", "lora", "merged", "xlora", "anymoe"),
    "constraint": ("free", "regex", "schema"),
    "speculation": ("plain", "lookup", "draft"),
    "memory": ("unlimited", "limited"),
}
REFUSED = {
    ("mixtral", "anymoe"): "AnyMoE needs a dense base",
    ("mixtral", "onnx"): "experts cannot be exported to ONNX",
    ("onnx", "anymoe"): "experts cannot be exported to ONNX",
    ("onnx", "lora"): "adapters does not apply to an ONNX model",
    ("onnx", "xlora"): "xlora does not apply to an ONNX model",
    ("onnx", "draft"): "draft does not apply to an ONNX model",
    **{(kv, "onnx"): "kv_type does not apply to an ONNX model" for kv in FACTORS["kv"][1:]},
    ("reference", "limited"): "cannot keep to a memory_limit",
}

# The typical error of a log-probability that each value may add.
ROUNDING = {"f16": 0.005, "kv_f16": 0.005, "kv_q8": 0.04, "q8_0": 0.06, "q4_0": 0.06}
LETTERS = "ab"
REGEX = "[ab]{4} and so [ab]{16}"
SCHEMA = {"type": "array", "items": {"enum": ["abab", "baab"]}, "minItems": 4, "maxItems": 4}


def covering_array():
    """Cases that hold every pair that is not refused: each is the best of many random ones, then bettered."""
    rng = random.Random(0)
    uncovered = {pair for two in combinations(FACTORS.values(), 2) for pair in product(*two)} - REFUSED.keys()

    def gain(case):
        pairs = set(combinations(case, 2))
        return len(pairs & uncovered) - 100 * len(pairs & REFUSED.keys())

    while uncovered:
        case = max((tuple(map(rng.choice, FACTORS.values())) for _ in range(100)), key=gain)
        for n, values in [*enumerate(FACTORS.values())] * 2:
            case = max(((*case[:n], value, *case[n + 1 :]) for value in values), key=gain)
        if gain(case) > 0:
            uncovered -= set(combinations(case, 2))
            yield case


@pytest.fixture(autouse=True)
def stream_every_weight(tmp_path, monkeypatch):
    """A limit is on the whole process, beside which a tiny model is nothing."""
    streamer = streaming.Streamer
    monkeypatch.setattr("pronk.backends.cpu.tile_file.cache_directory", lambda: tmp_path)
    monkeypatch.setattr(streaming, "room_for_weights", lambda *_: 0)
    monkeypatch.setattr(streaming, "choose_resident", lambda *_: set())
    monkeypatch.setattr(streaming, "Streamer", lambda *given: streamer(*given[:2], 1 << 30, *given[3:]))


def adapted(family, adapter):
    """The options that load it, and transformers' or PEFT's version."""
    match adapter:
        case "lora":
            return {"adapters": {"a": lora(family).path}}, lora(family)
        case "merged":
            return {"merge": lora(family).path}, lora(family)
        case "xlora":
            return {"xlora": xlora(family, layerwise_scalings=True).path}, xlora(family, layerwise_scalings=True)
        case "anymoe":
            theirs = anymoe("llama" if family == "mixtral" else family)  # which is refused, whatever the config
            return {"anymoe": theirs.path}, theirs
    return {}, tiny_model(family)


def load(case, folder):
    family, weights, kv, back_end, adapter, _, speculation, memory = case
    source, options = tiny_model(family).path, adapted(family, adapter)[0]
    options |= {
        "kv_type": None if kv == "own_kv" else kv.removeprefix("kv_"),
        "speculate": speculation == "lookup",
        "draft": tiny_model("llama3").path if speculation == "draft" else None,
        "memory_limit": "1000GB" if memory == "limited" else None,
    }
    if back_end == "onnx":
        require(find_spec("onnxruntime"), "needs the onnx extra")
        checkpoint, merge, mixture = open_checkpoint(source), options.pop("merge", None), options.pop("anymoe", None)
        decoder, kind = prepare_decoder(checkpoint, {"merge": merge}, False, mixture), weights.removesuffix("_0")
        export_onnx(checkpoint, decoder, folder / "onnx", split=memory == "limited", weights=kind)
        return pronk.load(folder / "onnx", **options)
    if back_end in ("webgpu", "split"):
        from pronk.backends.webgpu.devices import list_devices

        require(find_spec("wgpu") and list_devices(), "needs the webgpu extra, and a GPU or mesa-vulkan-drivers")
    options |= {"device_layers": "webgpu:1,cpu"} if back_end == "split" else {"device": back_end}
    return pronk.load(source, quantize=weights, **options)


def oracle(case):
    """From tokens to logits. Quantizing changes them by more than a fault might, so NumPy runs those weights."""
    family, weights, _, _, adapter, *_ = case
    options, theirs = adapted(family, adapter)
    if weights in ("f32", "f16"):
        return theirs.logits
    model = pronk.load(tiny_model(family).path, device="reference", quantize=weights, kv_type="f32", **options)
    return lambda tokens: model.logits(tokens, adapter="a" if adapter == "lora" else None)


@pytest.mark.parametrize("case", list(covering_array()), ids="-".join)
def test_a_case_agrees_with_its_oracle(case, tmp_path):
    model, logits_of = load(case, tmp_path), oracle(case)
    letters = model.tokenizer.encode("".join(random.Random(0).choices(LETTERS, k=30)))
    constraint = {"regex": pronk.Regex(REGEX), "schema": pronk.JsonSchema(SCHEMA)}.get(case[5])
    common = {"temperature": 0, "max_tokens": 40 if constraint else 12, "adapter": "a" if "lora" in case else None}
    tolerance = 1e-3 + sum(ROUNDING.get(value, 0) for value in case)

    # The bias makes text that repeats, for lookup to guess. The second prompt shares a page with the first.
    prompts, bias = [TOKENS[:40] + letters, TOKENS[:35] + letters], dict.fromkeys(letters, 30)
    results = model.generate_many(prompts, constraint=constraint, logit_bias=bias, logprobs=3, **common)
    for prompt, out in zip(prompts, results, strict=True):
        rows = logits_of(prompt + out.tokens)[len(prompt) - 1 :]
        rows -= np.logaddexp.reduce(rows, axis=1, keepdims=True)
        scores = [{each.token: each.logprob} | each.top for each in out.logprobs]
        errors = [np.abs(row[list(top)] - list(top.values())).mean() for row, top in zip(rows, scores, strict=False)]
        assert np.median(errors) < tolerance
        assert tolerance > 0.01 or max(errors) < 10 * tolerance  # coarser rounding may tip a token to another expert
        if "schema" in case:
            assert len(out.parsed) == 4 and set(out.parsed) <= {"abab", "baab"}
        else:
            assert re.fullmatch(REGEX if constraint else "[ab]{12}", out.text)
    assert "plain" in case or model.stats().drafted_tokens

    # Without biases or log-probabilities, a back end may take a shorter way to the likeliest token.
    out = model.generate(prompts[0], ignore_eos=True, **common | {"max_tokens": 5})
    rows = logits_of(prompts[0] + out.tokens)[len(prompts[0]) - 1 : -1]
    assert np.median(rows.max(1) - rows[range(5), out.tokens]) < 3 * tolerance


@pytest.mark.parametrize(("pair", "cause"), REFUSED.items(), ids=map("-".join, REFUSED))
def test_a_pair_is_refused_by_name(pair, cause, tmp_path):
    case = [next((value for value in pair if value in values), values[0]) for values in FACTORS.values()]
    with pytest.raises(pronk.Error, match=cause):
        load(case, tmp_path)
