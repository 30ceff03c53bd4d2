"""LoRA through the public API, against PEFT."""

import gc
import json
import shutil
import weakref

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import pronk
from pronk.cli import main
from pronk.engine.request import Request
from pronk.errors import ModelFileError, OptionError, UnsupportedError
from pronk.formats import hub
from tests.model.adapters.peft_models import TOKENS, lora, together
from tests.tiny import FAMILIES, tiny_model

ENDS = ["embed_tokens", "lm_head", "v_proj"]
VARIANTS = {
    "rslora": ("llama", {"use_rslora": True, "r": 16, "lora_alpha": 8}),
    "dora": ("llama", {"use_dora": True}),
    "dora with biases, ungated": ("starcoder2", {"use_dora": True}),
    "dora on fused modules": ("phi3", {"use_dora": True}),
    "patterns": (
        "llama",
        {"rank_pattern": {"q_proj": 9, r"1\.mlp\..*": 1}, "alpha_pattern": {"proj": 99, "up_proj": 2}},
    ),
    "embedding and head": ("llama", {"target_modules": ENDS}),
    "tied and scaled embedding": ("gemma2", {"target_modules": ENDS}),
    "dora on the embedding": ("gemma2", {"target_modules": ENDS, "use_dora": True}),
    "some layers": ("starcoder2", {"target_modules": ["c_fc"], "layers_to_transform": [1]}),
}
CASES = {
    **{
        name: (name, {"target_modules": ["q_proj", "o_proj"]} if "moe" in name or name == "mixtral" else {})
        for name in FAMILIES
    },
    **VARIANTS,
}
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def load(family, **options):
    return pronk.load(tiny_model(family).path, **options)


def bits(completion):
    return [(each.token, each.logprob) for each in completion.logprobs]


@pytest.mark.parametrize(("family", "settings"), CASES.values(), ids=CASES)
def test_chosen_or_merged_it_matches_peft(family, settings):
    adapter = lora(family, **settings)
    expected, model = adapter.logits(TOKENS), load(family, adapters={"a": adapter.path})
    assert_allclose(model.logits(TOKENS, adapter="a"), expected, atol=1e-3)
    assert_allclose(load(family, merge=adapter.path).logits(TOKENS), expected, atol=1e-3)
    assert_allclose(model.logits(TOKENS), tiny_model(family).logits(TOKENS), atol=1e-3)
    assert np.abs(expected - model.logits(TOKENS)).max() > 0.05


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_several_apply_in_order_at_their_weights(device):
    paths = {"plain": lora("llama").path, "dora": lora("llama", use_dora=True).path, "last": lora("llama", seed=2).path}
    weights = {"plain": 0.5, "dora": 1.0, "last": -0.25}
    pairs = [(paths[name], weight) for name, weight in weights.items()]
    expected = together("llama", pairs).logits(TOKENS)
    assert_allclose(load("llama", adapters=paths, device=device).logits(TOKENS, adapter=weights), expected, atol=1e-3)
    assert_allclose(load("llama", merge=pairs, device=device).logits(TOKENS), expected, atol=1e-3)


def test_on_a_base_quantized_at_load():
    adapter = lora("starcoder2")
    expected, base = adapter.logits(TOKENS), tiny_model("starcoder2").logits(TOKENS)
    chosen = load("starcoder2", quantize="q8_0", adapters={"a": adapter.path}).logits(TOKENS, adapter="a")
    merged = load("starcoder2", quantize="q8_0", merge=adapter.path).logits(TOKENS)
    for logits in (chosen, merged):
        assert 1e-4 < np.abs(logits - expected).mean() < 0.1 * np.abs(base - expected).mean()


def write_gguf_adapter(adapter, path):
    """As llama.cpp's convert_lora_to_gguf.py does."""
    config, names = adapter.model.config, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, adapter.model.peft_config["default"].lora_alpha)
    for name, values in load_file(adapter.path / "adapter_model.safetensors").items():
        module, _, factor = name.removeprefix("base_model.model.").removesuffix(".weight").partition(".lora_")
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}.get(module[-6:])
        if heads and factor == "B":
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if factor:
            stored = np.ascontiguousarray(values.T if factor == "embedding_A" else values)
            writer.add_tensor(f"{names.get_name(module)}.weight.lora_{factor[-1].lower()}", stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_either_kind_of_adapter_fits_either_kind_of_base(tmp_path):
    adapter = lora("llama", target_modules=["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"])
    sources = {"peft": adapter.path, "gguf": write_gguf_adapter(adapter, tmp_path / "adapter.gguf")}
    assert main(["convert", str(tiny_model("llama").path), str(tmp_path / "base.gguf")]) == 0
    for base in (tiny_model("llama").path, tmp_path / "base.gguf"):
        model = pronk.load(base, adapters=sources)
        for name in sources:
            assert_allclose(model.logits(TOKENS, adapter=name), adapter.logits(TOKENS), atol=1e-3)
    with pytest.raises(ModelFileError, match="it is for llama, but this model is starcoder2"):
        load("starcoder2", adapters={"a": sources["gguf"]})
    with pytest.raises(ModelFileError, match="not an adapter"):
        load("llama", adapters={"a": tmp_path / "base.gguf"})


def test_convert_merges_even_into_a_coarse_file(tmp_path):
    adapter, coarse, merged = lora("llama"), str(tmp_path / "coarse.gguf"), str(tmp_path / "merged.gguf")
    assert main(["convert", str(tiny_model("llama").path), coarse, "--quantize", "q4_0"]) == 0
    assert main(["convert", coarse, merged, "--merge", str(adapter.path)]) == 0
    model = pronk.load(coarse, adapters={"a": adapter.path})
    expected = model.logits(TOKENS, adapter="a")
    assert (
        np.abs(pronk.load(merged).logits(TOKENS) - expected).mean()
        < 0.1 * np.abs(model.logits(TOKENS) - expected).mean()
    )


def test_a_hub_id_downloads_only_the_adapter(monkeypatch, tmp_path):
    shutil.copytree(lora("llama").path, tmp_path / "sql")
    files = ["README.md", "chat/adapter_config.json", "sql/adapter_config.json", "sql/adapter_model.safetensors"]
    chosen = []
    monkeypatch.setattr(hub, "fetch", lambda repo, choose: (tmp_path, chosen.extend(choose(files)) or chosen))
    logits = load("llama", adapters={"a": "someone/adapters:sql"}).logits(TOKENS, adapter="a")
    assert_allclose(logits, lora("llama").logits(TOKENS), atol=1e-3)
    assert chosen == files[2:]


def test_a_mixed_batch_and_the_prefix_cache_leave_each_request_its_own_bits():
    paths = {"a": lora("llama").path, "b": lora("llama", use_dora=True).path}
    choices = ["a", "b", None, {"a": 0.5}, ["b", "a"], "a"]
    cold = [bits(load("llama", adapters=paths, threads=1).generate(TOKENS, adapter=each, **GREEDY)) for each in choices]
    assert len(set(map(tuple, cold))) == 5
    model = load("llama", adapters=paths)
    for _ in range(2):
        handles = [model.submit(Request(TOKENS, {"adapter": each, **GREEDY})) for each in choices]
        results = [handle.results()[0] for handle in handles]
        assert [bits(result) for result in results] == cold
    assert all(result.n_cached_tokens == 64 for result in results)


def test_replacing_and_unloading_while_a_request_runs(tmp_path):
    old, new = (load("llama", adapters={"a": lora("llama", seed=n).path}) for n in (1, 2))
    folder = shutil.copytree(lora("llama", seed=1).path, tmp_path / "adapter")
    model = load("llama", adapters={"a": folder})
    alive = weakref.ref(model.adapters.blend("a").adapters[0])
    stream = model.stream(TOKENS, adapter="a", **GREEDY)
    first = next(stream)
    shutil.copytree(lora("llama", seed=2).path, folder, dirs_exist_ok=True)  # as training in place would
    model.load_adapter("a", folder)
    assert bits(model.generate(TOKENS, adapter="a", **GREEDY)) == bits(new.generate(TOKENS, adapter="a", **GREEDY))
    assert dict(model.adapters) == {"a": str(folder)}
    model.unload_adapter("a")
    assert first + "".join(stream) == old.generate(TOKENS, adapter="a", **GREEDY).text
    with pytest.raises(OptionError, match="no adapter is named 'a'") as error:
        model.generate(TOKENS, adapter="a")
    assert error.value.option == "adapter"
    del stream, error
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("choice", ["b", {"b": 0}, {"a": float("nan")}, {"a": "1"}, 3, "", ["a"] * 129])
def test_a_bad_choice_is_an_error_and_never_the_base(choice):
    with pytest.raises(OptionError, match="adapter"):
        load("llama", adapters={"a": lora("llama").path}).generate(TOKENS, adapter=choice)


def altered(tmp_path, adapter, change_tensors=None, **settings):
    folder = shutil.copytree(adapter.path, tmp_path / "adapter")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if change_tensors:
        save_file(change_tensors({name: values.copy() for name, values in load_file(weights).items()}), weights)
    return folder


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("peft_type", "IA3"), ("bias", "all"), ("lora_bias", True), ("modules_to_save", ["lm_head"])],
        *[("fan_in_fan_out", True), ("layer_replication", [[0, 2]]), ("trainable_token_indices", [5])],
        *[("alora_invocation_tokens", [7]), ("init_lora_weights", "pissa"), ("use_next_years_variant", True)],
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, key, value):
    with pytest.raises(UnsupportedError, match=key):
        load("llama", adapters={"a": altered(tmp_path, lora("llama"), **{key: value})})


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (
            lambda t: {n: v for n, v in t.items() if "1.self_attn.v_proj.lora_B" not in n},
            {},
            "lora_B of .*v_proj is missing",
        ),
        (lambda t: {n: v * np.nan if "lora_A" in n else v for n, v in t.items()}, {}, "lora_A.weight' holds NaN"),
        (lambda t: {n: v * 2 if "base_layer" in n else v for n, v in t.items()}, {}, "replaces the base's weights"),
        (lambda t: {}, {}, "holds no LoRA weights"),
        (None, {"r": 8}, r"rank 8, but its lora_A is \[4, "),
        (None, {"use_dora": True}, "lora_magnitude_vector of .* is missing"),
        (None, {"alpha_pattern": {"(": 1}}, "not a regular expression"),
    ],
)
def test_damage_is_named_and_the_loaded_adapter_stays(tmp_path, change, settings, cause):
    model = load("llama", adapters={"a": lora("llama").path})
    with pytest.raises(pronk.Error, match=cause):
        model.load_adapter("a", altered(tmp_path, lora("llama", target_modules=ENDS), change, **settings))
    assert_allclose(model.logits(TOKENS, adapter="a"), lora("llama").logits(TOKENS), atol=1e-3)


def test_an_adapter_for_another_base_names_the_tensor_and_both_shapes():
    with pytest.raises(ModelFileError, match=r"k_proj.lora_B.weight' is \[16, 4\], but this model needs \[32, 4\]"):
        load("llama", adapters={"a": lora("mistral").path})
    with pytest.raises(ModelFileError, match=r"no place for tensor '.*c_fc"):
        load("llama", adapters={"a": lora("starcoder2").path})


def test_pickles_and_missing_folders_are_refused(tmp_path):
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(UnsupportedError, match="pickled"):
        load("llama", adapters={"a": tmp_path})
    with pytest.raises(ModelFileError, match="absent"):
        load("llama", adapters={"a": tmp_path / "absent"})


def test_an_adapter_of_experts_can_only_be_merged(tmp_path):
    rng, module = np.random.default_rng(0), "model.layers.0.block_sparse_moe.experts.1.w2"
    a, b = rng.standard_normal((4, 96), np.float32), rng.standard_normal((64, 4), np.float32)
    folder = altered(tmp_path, lora("llama"), lambda _: {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b})
    with pytest.raises(UnsupportedError, match="can only be merged"):
        load("mixtral", adapters={"a": folder})
    by_hand = shutil.copytree(tiny_model("mixtral").path, tmp_path / "model")
    tensors = load_file(tiny_model("mixtral").path / "model.safetensors")
    save_file(tensors | {f"{module}.weight": tensors[f"{module}.weight"] + 1.5 * b @ a}, by_hand / "model.safetensors")
    assert_allclose(load("mixtral", merge=folder).logits(TOKENS), pronk.load(by_hand).logits(TOKENS), atol=1e-3)


def test_a_hundred_adapters_are_served_at_once():
    model = load("llama", adapters={str(n): lora("llama", seed=1 + n % 2).path for n in range(100)})
    results = model.generate_many([Request(TOKENS[:5], {"adapter": name}) for name in model.adapters], **GREEDY)
    assert bits(results[0]) != bits(results[1])
    assert [bits(result) for result in results] == [bits(results[0]), bits(results[1])] * 50


def test_idle_adapters_move_to_disk_and_come_back_unchanged(tmp_path, monkeypatch):
    expected = [
        bits(load("llama", adapters={"a": lora("llama", seed=n).path}).generate(TOKENS, adapter="a", **GREEDY))
        for n in (1, 2)
    ]
    n_bytes = sum(values.nbytes for values in load_file(lora("llama").path / "adapter_model.safetensors").values())
    monkeypatch.setattr("pronk.api.adapters.total_memory", lambda: 8 * 2 * n_bytes)
    monkeypatch.setattr("pronk.model.adapters.shelf.cache_directory", lambda: tmp_path / "cache")
    model, alive = load("llama"), []
    for n in range(6):
        model.load_adapter(str(n), shutil.copytree(lora("llama", seed=1 + n % 2).path, tmp_path / "source"))
        shutil.rmtree(tmp_path / "source")
    for n in [*range(6)] * 2:
        out = model.generate(TOKENS, adapter=str(n), **GREEDY)
        assert (bits(out), out.n_cached_tokens) == (expected[n % 2], 64 * (len(alive) >= 6))
        alive.append(weakref.ref(model.adapters.blend(str(n)).adapters[0]))
    assert [each() is not None for each in alive] == [False] * 10 + [True] * 2
    assert not any((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(("use_rslora", "scale"), [(False, 2.0), (True, 8.0)])
def test_the_scale_of_rank_16_and_alpha_32(use_rslora, scale):
    path = lora("llama", r=16, lora_alpha=32, use_rslora=use_rslora).path
    stored = load_file(path / "adapter_model.safetensors")["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"]
    (adapter,) = load("llama", adapters={"a": path}).adapters.blend("a").adapters
    assert_array_equal(adapter.updates["ffn_up", 0].up, stored.T * scale)


def test_a_weight_of_zero_is_the_base():
    model = load("llama", adapters={"a": lora("llama").path})
    assert_array_equal(model.logits(TOKENS, adapter={"a": 0}), model.logits(TOKENS))
