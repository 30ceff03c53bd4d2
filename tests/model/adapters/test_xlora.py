"""X-LoRA through the public API, against PEFT without its cache."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import pronk
from pronk.backends.common.memory import reserve, resident_memory
from pronk.errors import ModelFileError, OptionError, UnsupportedError
from pronk.jit import shared_team
from tests.model.adapters.peft_models import TOKENS, lora, xlora
from tests.tiny import tiny_model

LAYERWISE = {"layerwise_scalings": True, "xlora_depth": 3, "softmax_temperature": 0.5}
CASES = {
    "shared scalings": ("llama", {}),
    "layerwise": ("llama", LAYERWISE),
    "starcoder2": ("starcoder2", LAYERWISE),
    "fused modules": ("phi3", LAYERWISE),
    "two windows": ("gemma2", {"xlora_depth": 2, "xlora_dropout_p": 0.0, "global_scaling_weight": 1.5}),
    "top k": ("starcoder2", {**LAYERWISE, "top_k_lora": 2}),
    "softmax of the top k": ("llama", {"enable_softmax": False, "top_k_lora": 2, "enable_softmax_topk": True}),
    "adapters in the scaling pass": ("llama", {**LAYERWISE, "scaling_pass_value": 0.3, "global_scaling_weight": 0.8}),
}
GREEDY = {"max_tokens": 70, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def load(family, settings, **options):
    return pronk.load(tiny_model(family).path, xlora=xlora(family, **settings).path, **options)


def bits(completion):
    return [(each.token, each.logprob) for each in completion.logprobs]


def logprobs_of(logits, tokens):
    return logits[np.arange(len(tokens)), tokens] - np.log(np.exp(logits).sum(-1))


@pytest.mark.parametrize(("family", "settings"), CASES.values(), ids=CASES)
def test_logits_match_peft(family, settings):
    expected = xlora(family, **settings).logits(TOKENS)
    assert_allclose(load(family, settings).logits(TOKENS), expected, atol=1e-3)
    assert np.abs(expected - tiny_model(family).logits(TOKENS)).max() > 0.05


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("value", [0.0, 0.3])
def test_scalings_and_cached_generation_match_peft(device, value):
    settings = {**LAYERWISE, "scaling_pass_value": value}
    model, theirs = load("starcoder2", settings, device=device), xlora("starcoder2", **settings)
    out = model.generate(TOKENS, **GREEDY)
    expected = logprobs_of(theirs.logits(TOKENS + out.tokens)[len(TOKENS) - 1 : -1], out.tokens)
    assert_allclose([each.logprob for each in out.logprobs], expected, atol=1e-3)
    assert_allclose(model.scalings(TOKENS + out.tokens), theirs.model.get_latest_scalings()[0], atol=1e-4)


@pytest.mark.parametrize("freeze", [None, 3])
def test_bits_do_not_depend_on_batch_cache_speculation_or_preemption(freeze):
    prompts = [TOKENS[:30], TOKENS[20:35] * 2, TOKENS[40:], TOKENS, TOKENS]
    plain = {"xlora_freeze": freeze, "threads": 1, "speculate": False}
    alone = [bits(load("llama", LAYERWISE, **plain).generate(prompt, **GREEDY)) for prompt in prompts]
    model = load("llama", LAYERWISE, xlora_freeze=freeze, cache_tokens=160)
    for _ in range(2):
        results = model.generate_many(prompts, **GREEDY)
        assert [bits(result) for result in results] == alone
    assert model.stats().preemptions and model.stats().cached_tokens


@pytest.mark.parametrize("freeze", [0, 2])
def test_frozen_scalings_match_peft_with_those_scalings(freeze):
    theirs, position = xlora("llama", **LAYERWISE), len(TOKENS) - 1 + freeze
    out = load("llama", LAYERWISE, xlora_freeze=freeze).generate(TOKENS, **GREEDY)

    def hold(module, inputs, scalings):
        scalings[:, position + 1 :] = scalings[:, position, None]

    with theirs.model.internal_xlora_classifier.register_forward_hook(hold):
        logits = theirs.logits(TOKENS + out.tokens)[len(TOKENS) - 1 : -1]
    assert_allclose([each.logprob for each in out.logprobs], logprobs_of(logits, out.tokens), atol=1e-3)


def test_on_a_base_quantized_at_load():
    expected = xlora("starcoder2", **LAYERWISE).logits(TOKENS)
    error = np.abs(load("starcoder2", LAYERWISE, quantize="q8_0").logits(TOKENS) - expected).mean()
    assert 1e-4 < error < 0.15 * np.abs(tiny_model("starcoder2").logits(TOKENS) - expected).mean()


def test_it_keeps_to_a_memory_limit():
    model = load("llama", LAYERWISE, device="cpu", memory_limit=resident_memory() + (150 << 20))
    assert_array_equal(model.logits(TOKENS), load("llama", LAYERWISE, device="cpu").logits(TOKENS))


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_nothing_is_read_that_an_earlier_step_left(kv_type, monkeypatch):
    """Every buffer, every page and the kernels' scratch start out as NaN."""

    def poisoned(shape, dtype):
        (memory := reserve(shape, dtype)).view(np.uint8)[...] = 0xFF
        return memory

    options = {"device": "cpu", "quantize": "q8_0", "kv_type": kv_type, "cache_tokens": 512, "threads": 1}
    settings, prompts = {**LAYERWISE, "top_k_lora": 2}, [TOKENS, TOKENS[:3], TOKENS[9:40]]
    expected = [bits(out) for out in load("starcoder2", settings, **options).generate_many(prompts, **GREEDY)]
    for module in ("buffers", "cache"):
        monkeypatch.setattr(f"pronk.backends.cpu.{module}.reserve", poisoned)
    model = load("starcoder2", settings, **options)
    shared_team(1)._scratch[:] = 0xFF
    assert [bits(out) for out in model.generate_many(prompts, **GREEDY)] == expected


def package_layout(folder, names, slots):
    """PEFT's layerwise X-LoRA as the xlora package saves one, with its classifier's slots in another order."""
    source = xlora("llama", **LAYERWISE).path
    config, tensors = json.loads((source / "adapter_config.json").read_text()), {}
    for name, path in zip("xyz", config["adapters"].values(), strict=True):
        shutil.copytree(path, folder / name)
    for name, values in load_file(source / "adapter_model.safetensors").items():
        *_, number, kind = name.split(".")
        if number == "6":
            tensors[f"last.{kind}"] = values.reshape(len(slots), 3, -1)[np.argsort(slots)].reshape(values.shape)
        else:
            tensors[f"inner.{number}.{kind}"] = values
    save_file(tensors, folder / "xlora_classifier.safetensors")
    (folder / "xlora_config.json").write_text(json.dumps({"hidden_size": 64, "adapters": names, **LAYERWISE}))


@pytest.mark.parametrize("names", [list("xyz"), {name: f"/elsewhere/{name}" for name in "xyz"}])
def test_the_xlora_package_layout(tmp_path, names):
    package_layout(tmp_path, names, range(14))
    logits = pronk.load(tiny_model("llama").path, xlora=tmp_path).logits(TOKENS)
    assert_allclose(logits, xlora("llama", **LAYERWISE).logits(TOKENS), atol=1e-3)


def test_an_ordering_file_orders_adapters_and_slots(tmp_path):
    slots = np.random.default_rng(0).permutation(14).tolist()
    package_layout(tmp_path, list("zyx"), slots)
    modules = [name for name, _ in tiny_model("llama").model.named_modules() if name.endswith("_proj")]
    layers, path = dict(zip(modules, slots, strict=True)), tmp_path / "order.json"
    path.write_text(json.dumps({"order": list("xyz"), "layers": layers}))
    logits = pronk.load(tiny_model("llama").path, xlora=tmp_path, xlora_order=path).logits(TOKENS)
    assert_allclose(logits, xlora("llama", **LAYERWISE).logits(TOKENS), atol=1e-3)
    del layers[modules[3]]
    path.write_text(json.dumps({"order": list("xyz"), "layers": layers}))
    with pytest.raises(ModelFileError, match=f"no slot for {modules[3]}"):
        pronk.load(tiny_model("llama").path, xlora=tmp_path, xlora_order=path)


def test_mistakes_are_named(tmp_path):
    base = tiny_model("llama").path
    package_layout(tmp_path, list("xy"), range(14))
    with pytest.raises(ModelFileError, match=r"'last.bias' is \[42\], but this model needs \[28\]"):
        pronk.load(base, xlora=tmp_path)
    shutil.copytree(lora("llama", use_dora=True).path, tmp_path / "x", dirs_exist_ok=True)
    with pytest.raises(UnsupportedError, match="DoRA"):
        pronk.load(base, xlora=tmp_path)
    with pytest.raises(ModelFileError, match="not an X-LoRA"):
        pronk.load(base, xlora=lora("llama").path)
    with pytest.raises(ModelFileError, match="xlora option"):
        pronk.load(base, adapters={"a": xlora("llama").path})
    with pytest.raises(UnsupportedError, match="X-LoRA"):
        load("llama", {}, adapters={"a": lora("llama").path})
    with pytest.raises(OptionError, match="xlora_freeze"):
        pronk.load(base, xlora_freeze=1)
    with pytest.raises(OptionError, match="X-LoRA"):
        pronk.load(base).scalings(TOKENS)
