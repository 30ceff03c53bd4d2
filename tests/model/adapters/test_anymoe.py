"""AnyMoE: building the mixture, and training its gates."""

import copy
import csv

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import pronk
from pronk.api.moe import train_moe
from pronk.cli import main
from pronk.errors import ModelFileError, UnsupportedError
from pronk.model.adapters.anymoe_config import read_config
from tests.model.adapters.peft_models import TOKENS, anymoe, experts_of, lora, write_config, write_gates
from tests.shared import data
from tests.tiny import TinyModel, tiny_model


@pytest.mark.parametrize("quantize", [None, "q4_0"])
@pytest.mark.parametrize("family", ["llama", "starcoder2"])
def test_identical_experts_are_the_base(tmp_path, family, quantize):
    base = tiny_model(family).path
    write_gates(tmp_path, 3)
    mixture = pronk.load(base, anymoe=write_config(tmp_path, family, [base, base], "fine_tuned"), quantize=quantize)
    assert_array_equal(mixture.logits(TOKENS), pronk.load(base, quantize=quantize).logits(TOKENS))


@pytest.mark.parametrize("family", ["llama", "starcoder2", "phi3"])
def test_a_forced_gate_is_its_expert(tmp_path, family):
    base, experts = tiny_model(family), experts_of(family)
    config = write_config(tmp_path, family, [expert.path for expert in experts])
    for number, expert in enumerate([base, *experts]):
        write_gates(tmp_path, 3, forced=number)
        assert_allclose(pronk.load(base.path, anymoe=config).logits(TOKENS), expert.logits(TOKENS), atol=1e-3)
    assert_array_equal(
        pronk.load(base.path, anymoe=config, quantize="q8_0").logits(TOKENS),
        pronk.load(base.path, merge=experts[1].path, quantize="q8_0").logits(TOKENS),
    )


def test_a_fine_tuned_expert_gives_only_the_chosen_feed_forwards(tmp_path):
    base, tuned = tiny_model("starcoder2"), copy.deepcopy(lora("starcoder2").model).merge_and_unload()
    tuned.model.layers[1].mlp.c_fc.bias.data += 0.5
    tuned.save_pretrained(tmp_path / "tuned")
    expected = copy.deepcopy(base.model)
    expected.model.layers[1].mlp = tuned.model.layers[1].mlp
    write_gates(tmp_path, 2, forced=1)
    config = write_config(tmp_path, "starcoder2", ["tuned"], "fine_tuned", top="layers = [1]")
    assert_allclose(
        pronk.load(base.path, anymoe=config).logits(TOKENS), TinyModel(None, expected).logits(TOKENS), atol=1e-3
    )


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_the_config_may_narrow_and_rescale_an_adapter(tmp_path):
    import peft

    write_gates(tmp_path, 2, forced=1)
    base, table = (
        tiny_model("llama"),
        "[anymoe.config.expert_type.lora_adapter]\nrank = 4\nalpha = 12\ntarget_modules = ['up_proj']",
    )
    config = write_config(tmp_path, "llama", [lora("llama").path], None, more=table)
    narrow = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["up_proj"])
    expected = peft.PeftModel.from_pretrained(copy.deepcopy(base.model), lora("llama").path, config=narrow)
    assert_allclose(
        pronk.load(base.path, anymoe=config).logits(TOKENS), TinyModel(None, expected).logits(TOKENS), atol=1e-3
    )


def test_each_token_goes_by_the_mean_so_far_whatever_the_cache_or_batch():
    base, theirs = tiny_model("llama"), anymoe("llama")
    model, greedy = pronk.load(base.path, anymoe=theirs.path), {"max_tokens": 30, "temperature": 0, "logprobs": 0}
    assert_allclose(model.logits(TOKENS), theirs.logits(TOKENS), atol=1e-3)
    assert len(theirs.model.chosen) > 1
    cold = pronk.load(base.path, anymoe=theirs.path, speculate=False, threads=1).generate(TOKENS, **greedy)
    _, warm = model.generate_many([TOKENS[5:], TOKENS], **greedy)
    assert warm.n_cached_tokens == 64
    assert warm.logprobs == cold.logprobs


def labelled_prompts(count, seed, length=30):
    """Each expert's prompts have an alphabet of their own."""
    rng, alphabets = np.random.default_rng(seed), ["0123456789", "ABCDEFGHIJ", "+-*/=<>()!"]
    return [("".join(rng.choice(list(alphabets[n % 3]), length + n % 7)), n % 3) for n in range(count)]


def write_rows(folder, rows):
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "expert"), *rows])


def test_trained_gates_send_unseen_prompts_to_their_experts(tmp_path, capsys):
    import torch
    from transformers import AutoTokenizer

    base, more = tiny_model("starcoder2"), "epochs = 30\nloss_csv_path = 'loss.csv'"
    write_rows(tmp_path, labelled_prompts(60, 0))
    experts = [expert.path for expert in experts_of("starcoder2")]
    config = write_config(tmp_path, "starcoder2", experts, top="dataset_csv = 'rows.csv'", more=more)
    with pytest.raises(ModelFileError, match="pronk moe train"):
        pronk.load(base.path, anymoe=config)
    assert main(["moe", "train", str(config)]) == 0
    assert "Accuracy on 12 held-out prompts: 100.0%" in capsys.readouterr().out
    losses = np.loadtxt(tmp_path / "loss.csv", delimiter=",", skiprows=1)
    assert losses.shape == (30, 3)
    assert (losses[-1, 1:] < 0.1 * losses[0, 1:]).all()

    gates, tokenizer = load_file(tmp_path / "gates" / "gate.safetensors"), AutoTokenizer.from_pretrained(base.path)
    for prompt, expert in labelled_prompts(9, 1):
        messages, inputs = [{"role": "user", "content": prompt}], []
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        with (
            torch.no_grad(),
            base.model.model.layers[1].mlp.register_forward_pre_hook(lambda _, x, kept=inputs: kept.append(x[0])),
        ):
            base.logits(ids)
        assert (gates["moe_gate.1.weight"] @ inputs[0][0].mean(0).numpy() + gates["moe_gate.1.bias"]).argmax() == expert
    assert np.isfinite(pronk.load(base.path, anymoe=config).logits(TOKENS)).all()


def test_prompts_longer_than_a_step_train_the_same_gates(tmp_path, monkeypatch):
    from pronk.api import moe
    from pronk.backends.common.settings import Settings

    write_rows(tmp_path, [*labelled_prompts(5, 0, length=1), *labelled_prompts(4, 0, length=130), ("x", 0), ("y", 1)])
    config = write_config(tmp_path, "llama", ["a", "b"], top="dataset_csv = 'rows.csv'", more="epochs = 3")
    whole = train_moe(config, held_out=0)
    monkeypatch.setattr(moe, "settings_from", lambda *_: Settings(max_tokens=64))
    assert_allclose(train_moe(config, held_out=0).losses, whole.losses, rtol=1e-4)
    assert whole.accuracy is None


@pytest.mark.parametrize(
    ("top", "more", "cause"),
    [
        ("layers = [2]", "", "layers includes 2"),
        ("mlp = 'ffn'", "", r"give model.layers.0.ffn.\*"),
        ("", "hidden_size = 4096", "hidden_size is 4096, but this model's is 64"),
        ("", "epoch = 3", "no key 'epoch'"),
        ("layers = ", "", "invalid TOML"),
        ("", "", r"'moe_gate.0.weight' is \[3, 64\], but this model needs \[2, 64\]"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, top, more, cause):
    write_gates(tmp_path, 3)
    config = write_config(tmp_path, "llama", [lora("llama").path], top=top, more=more)
    with pytest.raises(ModelFileError, match=cause):
        pronk.load(tiny_model("llama").path, anymoe=config)


@pytest.mark.parametrize("name", ["x" * 300, "~nobody-here/x", "two\nlines\x1b[2J"])
def test_an_impossible_name_is_one_printable_line(tmp_path, name):
    write_gates(tmp_path, 2)
    with pytest.raises(ModelFileError) as caught:
        pronk.load(tiny_model("llama").path, anymoe=write_config(tmp_path, "llama", [name]))
    assert str(caught.value).isprintable()


def test_experts_that_do_not_fit_are_refused(tmp_path):
    base = tiny_model("llama").path
    write_gates(tmp_path, 2)
    with pytest.raises(ModelFileError, match=r"nothing like model.layers.0.mlp.gate_proj"):
        pronk.load(base, anymoe=write_config(tmp_path, "llama", [tiny_model("starcoder2").path], "fine_tuned"))
    with pytest.raises(ModelFileError, match="changes none"):
        pronk.load(base, anymoe=write_config(tmp_path, "llama", [lora("llama", target_modules=["q_proj"]).path]))
    with pytest.raises(UnsupportedError, match="already has experts"):
        pronk.load(tiny_model("mixtral").path, anymoe=tmp_path / "moe.toml")


def test_the_samples_of_mistral_rs_are_read():
    whole, adapted = (read_config(data(f"mistralrs/toml-selectors/{name}.toml")) for name in ("anymoe", "anymoe_lora"))
    assert (whole.base, whole.experts) == ("mistralai/Mistral-7B-Instruct-v0.1", ("HuggingFaceH4/zephyr-7b-beta",))
    assert (whole.lora, whole.layers, whole.epochs, whole.learning_rate) == (None, tuple(range(16)), 25, 1e-3)
    assert (adapted.lora, adapted.lora_targets, adapted.layers) == ({"r": 64, "lora_alpha": 16}, ("gate_proj",), ())
