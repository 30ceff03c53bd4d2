import json
import shutil
from random import Random

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import pronk
from pronk.errors import Error, ModelFileError, UnsupportedError
from pronk.formats.gguf import read_gguf
from pronk.model.checkpoint import open_checkpoint, open_tokenizer
from pronk.model.parts import Linear, find
from tests.formats.files import EDITS, finish, mutated, write_llama2c
from tests.model.folders import converted, copy_of, logits_of
from tests.shared import data
from tests.tiny import FAMILIES, VOCAB_SIZE, tiny_model

SEEDED = settings(derandomize=True, max_examples=250, deadline=None, database=None)


def test_stories260k_begins_its_published_story():
    path = data("stories260K/stories260K.bin")
    checkpoint = open_checkpoint(path)
    tokens = [1]
    while len(tokens) < 20:
        tokens.append(int(logits_of(path, tokens)[-1].argmax()))
    text = checkpoint.load_tokenizer().decode(tokens)
    assert len(text) > 40
    assert data("stories260K/expected_greedy_200.txt").read_text().startswith(text.lstrip())
    assert (checkpoint.kind, checkpoint.end_ids) == ("llama2c", {1})
    assert checkpoint.sampling == {"temperature": 1.0, "top_p": 0.9}


def test_tokenizer_bin_is_sought_beside_the_checkpoint_then_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    checkpoint = open_checkpoint(shutil.copy(data("stories260K/stories260K.bin"), "out"))
    with pytest.raises(ModelFileError, match=r"no tokenizer\.bin"):
        checkpoint.load_tokenizer()
    shutil.copy(data("llama2c-tokenizer/tokenizer-current.bin"), "tokenizer.bin")
    with pytest.raises(ModelFileError, match="has 32000 tokens, but the model has 512"):
        checkpoint.load_tokenizer()
    shutil.copy(data("stories260K/tok512.bin"), "out/tokenizer.bin")
    assert checkpoint.load_tokenizer().vocab_size == 512


def test_a_padded_embedding_is_fine_but_a_strangers_tokenizer_is_not():
    path = tiny_model("qwen2").path
    assert open_checkpoint(path).load_tokenizer().vocab_size == VOCAB_SIZE < open_checkpoint(path).decoder.vocab_size
    with pytest.raises(ModelFileError, match="has 512 tokens, but the model has 352"):
        open_checkpoint(path, tokenizer=data("stories260K/tok512.bin")).load_tokenizer()


@pytest.mark.parametrize(
    ("source", "size"),
    [
        ("ggml-vocab/ggml-vocab-llama-spm.gguf", 32000),
        ("llama2c-tokenizer/tokenizer.model", 32000),
        ("llama2c-tokenizer/tokenizer-gen1.bin", 32000),
        ("stories260K/tok512.bin", 512),
        ("stories260K/stories260K.bin", 512),
    ],
)
def test_a_tokenizer_from_any_file(source, size):
    assert open_tokenizer(data(source)).vocab_size == size


@pytest.mark.parametrize("file", ["", "config.json", "model.safetensors", "tokenizer.json"])
def test_a_tokenizer_from_a_folder_or_its_files(file):
    assert open_tokenizer(tiny_model("llama").path / file).vocab_size == VOCAB_SIZE


def test_files_that_are_not_models(tmp_path):
    (tmp_path / "empty").touch()
    for path, cause in [
        (tmp_path / "empty", "is empty"),
        (tmp_path, "neither a GGUF file nor config.json"),
        (data("text/wiki.test.raw"), "not a GGUF, safetensors or llama2.c model"),
        (data("ggml-vocab/ggml-vocab-llama-spm.gguf"), "only a vocabulary"),
    ]:
        with pytest.raises(ModelFileError, match=cause):
            open_checkpoint(path)


def test_sampling_and_end_tokens_come_from_the_files_and_survive_conversion(tmp_path):
    folder = copy_of("llama", tmp_path)
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "repetition_penalty": 1.1}
    assert open_checkpoint(folder).sampling == {}
    text = json.dumps({**sampling, "do_sample": True, "eos_token_id": [0, 7.0, 8, 9, 50256, -1]}, indent=1)
    (folder / "generation_config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for source in (folder, converted(folder, tmp_path / "m.gguf")):
        assert (open_checkpoint(source).sampling, open_checkpoint(source).end_ids) == (sampling, {0, 2, 7, 8, 9})


def test_a_tied_head_stored_twice_is_kept_once(tmp_path):
    folder = copy_of("qwen3", tmp_path)
    for offset, tied in ((0, True), (1, False)):
        tensors = load_file(folder / "model.safetensors")
        save_file(
            tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + offset}, folder / "model.safetensors"
        )
        decoder = open_checkpoint(folder).decoder
        assert (decoder.head.weight is decoder.embedding.weight) == tied


def test_a_tied_table_may_be_stored_under_the_name_of_the_head(tmp_path):
    folder = copy_of("qwen3", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight").copy()
    save_file(tensors, folder / "model.safetensors")
    assert open_checkpoint(folder).config.tied
    assert np.array_equal(logits_of(folder), logits_of(tiny_model("qwen3").path))


def test_a_few_added_tokens_may_have_no_row_as_in_code_llama(tmp_path):
    folder = copy_of("llama", tmp_path)
    added = {f"<infill{n}>": VOCAB_SIZE + n for n in range(4)}
    (folder / "added_tokens.json").write_text(json.dumps(added))
    model = pronk.load(folder, device="reference")
    assert len(model.generate("the", max_tokens=2, ignore_eos=True).tokens) == 2
    with pytest.raises(Error, match="outside the vocabulary"):
        model.generate("<infill3>")


def test_a_context_beyond_what_kernels_can_count_is_cut(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 1e29, "original_max_position_embeddings": 32}
    assert open_checkpoint(copy_of("llama", tmp_path, rope_parameters=scaling)).decoder.context == 1 << 24


def test_modules_are_named_as_in_the_checkpoint_whatever_the_source(tmp_path):
    for name in ("phi3", "mixtral"):
        path = tiny_model(name).path
        matrices = {
            key.removesuffix(".weight") for key, t in load_file(path / "model.safetensors").items() if t.ndim > 1
        }
        for source in (path, converted(path, tmp_path / f"{name}.gguf")):
            assert {linear.module for linear in find(open_checkpoint(source).decoder, Linear)} == matrices


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' is not supported, only gemma2"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized by 'awq'"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama", {"rope_parameters": {"factor": 2}}, "no rope_type"),
        ("llama", {"eos_token_id": ["</s>"]}, "'</s>', which is not a token id"),
        ("llama", {"hidden_act": "gelu"}, "activation 'gelu'"),
        ("llama", {"partial_rotary_factor": 0.5}, "part of each head"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"mlp_bias": False}, r"no place for 'model.layers.0.mlp.down_proj.bias' \(nor for 5 more"),
        ("llama", {"num_hidden_layers": 1}, "no place for 'model.layers.1"),
        ("llama", {"num_hidden_layers": 10**9}, "above 1024"),
        ("llama", {"num_hidden_layers": 3}, r"'model\.layers\.2\..*' is missing"),
        ("llama", {"intermediate_size": 97}, r"is \[96, 64\], but the config implies \[97, 64\]"),
        ("llama", {"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ("llama", {"hidden_size": "64"}, "hidden_size is '64', but should be a whole number"),
        ("llama3", {"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 of 4 experts"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused_by_name(tmp_path, name, changes, cause):
    with pytest.raises((ModelFileError, UnsupportedError), match=cause):
        open_checkpoint(copy_of(name, tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "changes", "unstated"),
    [
        ("gemma2", {"num_hidden_layers": 46, "sliding_window": 4096}, ["sliding_window", "freq_base"]),
        (
            "gemma3",
            {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32},
            ["pattern", "freq_base"],
        ),
        ("starcoder2", {"sliding_window": 4096, "max_position_embeddings": 16384}, ["sliding_window"]),
        ("smollm3", {}, ["rope_pattern", "key_length", "value_length", "dimension_count"]),
    ],
)
def test_gguf_may_leave_unstated_what_the_whole_family_shares(tmp_path, name, changes, unstated):
    model = tiny_model(name, **changes)
    full = read_gguf(converted(model.path, tmp_path / "full.gguf"))
    writer = gguf.GGUFWriter(tmp_path / "terse.gguf", name)
    for key, value in full.metadata.items():
        if key.startswith(name) and not any(word in key for word in [*unstated, "attention.scale"]):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in full.tensors.items():
        writer.add_tensor(key, tensor.to_floats())
    finish(writer)
    assert open_checkpoint(tmp_path / "terse.gguf").config == open_checkpoint(tmp_path / "full.gguf").config


def assert_runs_or_is_refused(path):
    """If it opens, its shapes must agree with each other, or NumPy will object."""
    try:
        with np.errstate(all="ignore"):
            assert len(logits_of(path, [0, 0])) == 2
    except Error as error:
        assert "\n" not in str(error)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Each kind of file, and the length of its header."""
    folder = tmp_path_factory.mktemp("samples")
    files = {}
    for version in (0, 2):
        write_llama2c(folder / "m.bin", version)
        files[f"v{version}"] = (folder / "m.bin").read_bytes(), 48
    whole = (tiny_model("phi3").path / "model.safetensors").read_bytes()
    files["safetensors"] = whole, 8 + int.from_bytes(whole[:8], "little")
    for name in ("phi3", "qwen3_moe", "gemma3"):
        whole = converted(tiny_model(name).path, folder / "m.gguf").read_bytes()
        reach = whole.index(b"tokenizer.ggml") if name == "gemma3" else whole.index(b"output_norm") + 64
        files[name] = whole, reach
    return files


@pytest.mark.parametrize("kind", ["v0", "v2", "safetensors", "phi3", "qwen3_moe", "gemma3"])
@SEEDED
@given(edits=EDITS)
def test_a_damaged_header_never_crashes(tmp_path_factory, samples, kind, edits):
    path = tmp_path_factory.getbasetemp() / f"damaged-{kind}"
    path.unlink(missing_ok=True)
    path.write_bytes(mutated(samples[kind][0], edits, samples[kind][1]))
    shutil.copy(tiny_model("phi3").path / "config.json", path.parent)
    assert_runs_or_is_refused(path)


ODD_VALUES = [
    None,
    0,
    -1,
    1,
    2,
    0.5,
    1e-320,
    1e29,
    2**31 - 1,
    10**400,
    float("nan"),
    True,
    "x\n",
    [],
    [0],
    [[]],
    {"a": 1},
]


@settings(SEEDED, max_examples=800)
@given(name=st.sampled_from(FAMILIES), seed=st.integers(0, 1 << 32))
def test_a_damaged_config_never_crashes(tmp_path_factory, name, seed):
    random = Random(seed)
    folder = tmp_path_factory.getbasetemp() / "configs" / name
    if not folder.exists():
        shutil.copytree(tiny_model(name).path, folder)
    config = json.loads((tiny_model(name).path / "config.json").read_text())
    table = random.choice([config, config, config["rope_parameters"]])
    table[random.choice(sorted(table))] = random.choice(ODD_VALUES)
    (folder / "config.json").write_text(json.dumps(config))
    assert_runs_or_is_refused(folder)
