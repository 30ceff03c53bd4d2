"""Files as other programs write them. Each is one of ours, rewritten with that program's keys and names."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pronk.errors import UnsupportedError
from pronk.formats.gguf import read_gguf
from pronk.model.checkpoint import open_checkpoint
from pronk.model.config import from_gguf
from tests.formats.files import finish
from tests.model.folders import TOKENS, converted, copy_of, logits_of
from tests.tiny import tiny_model

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
VISION = {"v.blk.0.attn_q.weight": np.ones((4, 4), np.float32), "mm.input_projection.weight": np.ones(4, np.float32)}


def rewritten(model, folder, *, name=None, without=(), settings=None, general=None, tensors=dict):
    """`without` and `settings` are keys after the architecture's name, and `tensors` changes the dict of arrays."""
    file = read_gguf(converted(model.path, folder / "ours.gguf"))
    old = file.metadata["general.architecture"]
    kept = {key.removeprefix(f"{old}."): value for key, value in file.metadata.items() if key.startswith(old)}
    kept = {key: value for key, value in kept.items() if not key.startswith(without)} | (settings or {})
    writer = gguf.GGUFWriter(folder / "theirs.gguf", name or old)
    for key, value in ({f"{name or old}.{key}": value for key, value in kept.items()} | (general or {})).items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, values in tensors({key: tensor.to_floats() for key, tensor in file.tensors.items()}).items():
        writer.add_tensor(key, values)
    finish(writer)
    return folder / "theirs.gguf"


def assert_matches(source, model):
    assert_allclose(logits_of(source), model.logits(TOKENS), atol=1e-3)


def test_ollamas_gemma_3_with_vision_states_neither_epsilon_nor_rope(tmp_path):
    model = tiny_model("gemma3")
    changes = {"without": ("rope.", "attention.layer_norm"), "settings": {"vision.block_count": 1}}
    assert_matches(rewritten(model, tmp_path, tensors=lambda text: text | VISION, **changes), model)


def test_ollamas_small_gemma_3_states_a_cap_that_it_does_not_have(tmp_path):
    bases = {"full_attention": 5e5, "sliding_attention": 2e4}
    parameters = {kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()}
    model = tiny_model("gemma3", rope_scaling=None, rope_parameters=parameters)
    settings = {"final_logit_softcapping": 30.0, "rope.global.freq_base": 5e5, "rope.local.freq_base": 2e4}
    assert_matches(rewritten(model, tmp_path, without=("rope.",), settings=settings), model)


@pytest.mark.parametrize(("base", "window"), [(1e4, 4096), (1e6, None)], ids=["v0.1", "v0.2"])
def test_only_the_first_mistral_gets_back_the_window_that_the_converter_drops(base, window):
    shape = {"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336, "context_length": 32768}
    heads = {"attention.head_count": 32, "attention.head_count_kv": 8, "attention.layer_norm_rms_epsilon": 1e-5}
    stated = shape | heads | {"rope.freq_base": base, "vocab_size": 32000}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in stated.items()}
    _, config = from_gguf(metadata, {}, "mistral.gguf")
    assert (config.window, config.windowed) == (window, (bool(window),) * 32)


def test_mixtral_with_a_tensor_for_each_expert(tmp_path):
    def unstacked(tensors):
        stacks = {name: tensors.pop(name) for name in list(tensors) if "_exps" in name}
        return tensors | {name.replace("_exps", f".{n}"): x for name in stacks for n, x in enumerate(stacks[name])}

    assert_matches(rewritten(tiny_model("mixtral"), tmp_path, tensors=unstacked), tiny_model("mixtral"))


def test_the_text_part_of_mistral_small_3(tmp_path):
    import transformers

    text = tiny_model("mistral")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(
        text_config=text.model.config.to_dict(), vision_config=vision, tie_word_embeddings=False
    )
    whole = transformers.Mistral3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.model.state_dict())
    whole.lm_head.load_state_dict(text.model.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    assert_matches(tmp_path / "whole", text)
    assert_matches(rewritten(text, tmp_path, name="mistral3"), text)


def test_ministral_has_a_window_in_some_layers():
    model = tiny_model("mistral", model_type="ministral", layer_types=["full_attention", "sliding_attention"])
    assert_matches(model.path, model)


def test_a_text_part_of_another_family_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="ministral3"):
        open_checkpoint(copy_of("mistral", tmp_path, model_type="mistral3", text_config={"model_type": "ministral3"}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general": {"prism.hadamard.version": 1}}, "hadamard"),
        ({"name": "mistral3", "settings": {"attention.temperature_scale": 0.1}}, "temperature_scale"),
    ],
)
def test_gguf_features_that_would_change_the_result_are_refused(tmp_path, changes, cause):
    with pytest.raises(UnsupportedError, match=cause):
        open_checkpoint(rewritten(tiny_model("mistral"), tmp_path, **changes))


def test_yarns_attn_factor_as_in_deepseek_r1_0528_qwen3(tmp_path):
    factor = 0.8782488562869419  # which cancels the magnitude that stretching by 4 brings
    model = tiny_model("qwen3", rope_parameters=YARN | {"attention_factor": 1.0})
    assert_matches(copy_of("qwen3", tmp_path, rope_parameters=YARN | {"attn_factor": factor}), model)
    changes = {"without": ("rope.scaling.attn",), "settings": {"rope.scaling.yarn_attn_factor": factor}}
    assert_matches(rewritten(model, tmp_path, **changes), model)


def test_yarns_attention_factor_as_llama_cpps_converter_stores_it(tmp_path):
    model = tiny_model("qwen3", rope_parameters=YARN | {"attention_factor": 1.5})
    changes = {"without": ("rope.scaling.attn",), "settings": {"rope.scaling.yarn_attn_factor": 1.5}}
    assert_matches(rewritten(model, tmp_path, **changes), model)
