from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from pronk.backends.reference.forward import forward
from pronk.model.architectures import ARCHITECTURES
from pronk.model.checkpoint import open_checkpoint
from pronk.model.parts import Attention, Decoder, Heads, Layer, Linear, Mixture, Norm, Rope, rewrite
from tests.model.folders import TOKENS, converted, copy_of, logits_of
from tests.tiny import FAMILIES, ORIGINAL_CONTEXT, WINDOW, tiny_model

TOLERANCE = 1e-3
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": ORIGINAL_CONTEXT}


def assert_matches(source, model, tokens=TOKENS):
    assert_allclose(logits_of(source, tokens), model.logits(tokens), atol=TOLERANCE)


def test_every_architecture_has_a_tiny_model():
    assert {open_checkpoint(tiny_model(name).path).architecture.name for name in FAMILIES} == set(ARCHITECTURES)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in FAMILIES),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 4, "beta_slow": 0.1}}),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, "use_sliding_window": False}),
        ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": WINDOW}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": WINDOW}),
        ("gemma2", {"attn_logit_softcapping": None, "layer_types": ["full_attention", "sliding_attention"]}),
        ("starcoder2", {"use_bias": False, "tie_word_embeddings": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_logits_match_transformers_from_a_folder_and_from_gguf(tmp_path, name, changes):
    model = tiny_model(name, **changes)
    for source in (model.path, converted(model.path, tmp_path / "m.gguf")):
        assert_matches(source, model)
        assert_matches(source, model, TOKENS[:ORIGINAL_CONTEXT])  # the longest for LongRoPE's short factors


def unscaled(rope):
    return replace(rope, frequencies=tuple(1e4 ** -np.linspace(0, 1, len(rope.frequencies), endpoint=False)))


def setting(**values):
    return lambda part: replace(part, **values)


SWITCHES = {
    "window": (Heads, setting(window=None), "starcoder2 mistral qwen2 phi3 gemma2 gemma3"),
    "full layers": (Heads, setting(window=WINDOW), "qwen2 gemma2 gemma3"),
    "score scale": (Heads, lambda heads: replace(heads, scale=heads.size**-0.5), "gemma2 gemma3"),
    "score cap": (Heads, setting(softcap=None), "gemma2"),
    "logit cap": (Decoder, setting(logit_softcap=None), "gemma2"),
    "embedding scale": (Decoder, setting(embedding_scale=1.0), "gemma2 gemma3"),
    "long factors": (Decoder, setting(short_context=None), "phi3"),
    "rope scaling": (Rope, unscaled, "llama llama3 llama_yarn gemma3"),
    "rope magnitude": (Rope, setting(magnitude=1.0), "llama_yarn phi3"),
    "layers without rope": (Attention, lambda part: replace(part, rope=part.rope or Rope((0.1,) * 8)), "smollm3"),
    "bias": (Linear, setting(bias=None), "llama starcoder2 qwen2"),
    "centring": (Norm, setting(centred=False), "starcoder2"),
    "head norms": (Attention, setting(q_norm=None, k_norm=None), "qwen3 gemma3 qwen3_moe"),
    "output norms": (Layer, setting(feed_forward_out_norm=None), "gemma2 gemma3"),
    "renormalising": (Mixture, setting(renormalise=False), "mixtral qwen3_moe"),
}


@pytest.mark.parametrize(
    ("feature", "name"), [(f, name) for f, (*_, names) in SWITCHES.items() for name in names.split()]
)
def test_the_comparison_fails_without_each_feature(feature, name):
    kind, switch_off, _ = SWITCHES[feature]
    model = tiny_model(name)
    decoder = rewrite(open_checkpoint(model.path).decoder, kind, switch_off)
    assert np.abs(forward(decoder, TOKENS).logits - model.logits(TOKENS)).max() > 20 * TOLERANCE


@pytest.mark.parametrize(
    "name", ["llama", "llama3", "llama_yarn", "starcoder2", "qwen2", "phi3", "gemma2", "gemma3", "smollm3", "qwen3_moe"]
)
def test_configs_as_older_transformers_wrote_them(tmp_path, name):
    model = tiny_model(name)
    scaling = dict(model.model.config.rope_parameters)
    scaling = dict(scaling.get("full_attention", scaling))
    old = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    kind = scaling.pop("rope_type")
    old["rope_scaling"] = None if kind == "default" else scaling | {"type": kind.replace("longrope", "su")}
    old |= {"gemma3": {"sliding_window_pattern": 3}, "qwen3_moe": {"num_experts": 8}}.get(name, {})
    new_keys = ("rope_parameters", "layer_types", "no_rope_layers", "num_local_experts")
    assert_matches(copy_of(name, tmp_path, without=new_keys, **old), model)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_part_of_a_multimodal_gemma(tmp_path, prefix):
    import transformers

    text = tiny_model("gemma3")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.model.config.to_dict(), vision_config=vision, eos_token_id=[5, 6]
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.model.state_dict())
    whole.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({name.replace("language_model.model.", prefix): t for name, t in load_file(path).items()}, path)
    assert_matches(tmp_path, text)
    assert open_checkpoint(tmp_path).end_ids == {2, 5, 6}


def test_sharded_bfloat16(tmp_path):
    import torch
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    load(tiny_model("mixtral").path, dtype=torch.bfloat16).save_pretrained(tmp_path, max_shard_size="150KB")
    shards = list(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1
    model = replace(tiny_model("mixtral"), model=load(tmp_path, dtype=torch.float32))
    assert_matches(tmp_path, model)
    assert_matches(shards[0], model)


def test_llama_3_1_frequencies(tmp_path):
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    model = tiny_model("llama3", head_dim=128, rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **scaling})
    for source in (model.path, converted(model.path, tmp_path / "m.gguf")):
        frequencies = open_checkpoint(source).decoder.layers[0].attention.rope.frequencies
        assert_allclose([frequencies[i] for i in (0, 30, 63)], [1.0, 1.371894e-3, 3.068926e-7], rtol=1e-6)
