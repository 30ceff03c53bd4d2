import io
import json
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
import sentencepiece
import tokenizers

from pronk.errors import Error, ModelFileError, UnsupportedError
from pronk.formats.gguf import read_gguf
from pronk.text.load import from_file, from_folder, from_gguf
from pronk.text.splits import SPLIT_RULES
from pronk.text.to_gguf import gguf_metadata
from tests.shared import data
from tests.text.support import awkward_texts, byte_metadata

CORPUS = ["the quick brown fox jumps over the lazy dog 123", "Hello there, how are you?"] * 5


def small_sentencepiece(**options):
    model = io.BytesIO()
    settings = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=320,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        **settings | options,
    )
    return model.getvalue()


def small_json(pre_tokenizer):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False))
    return tokenizer.to_str()


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    """Llama's vocabulary as transformers converts and saves it, with added tokens."""
    from transformers import AddedToken, LlamaTokenizer

    folder = tmp_path_factory.mktemp("llama")
    shutil.copy(data("llama2c-tokenizer/tokenizer.model"), folder)
    oracle = LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    oracle.add_tokens([AddedToken("<|user|>", rstrip=True, special=True), AddedToken("<note>", normalized=False)])
    oracle.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    oracle.save_pretrained(folder)
    return folder, oracle


def test_sentencepiece_style_json_matches_transformers(llama_folder):
    folder, oracle = llama_folder
    tokenizer = from_folder(folder)
    for text in [*awkward_texts(200), "<s>Hi</s> there<|user|>\n you<note> and<note>me"]:
        assert tokenizer.encode(text, bos=tokenizer.adds_bos) == oracle.encode(text)
    assert tokenizer.chat_templates == {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    assert tokenizer.decode([32000, 32001]) == "<note>"


def test_the_older_json_layout_matches_the_library(llama_folder, tmp_path):
    spec = json.loads((llama_folder[0] / "tokenizer.json").read_bytes())
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    spec |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    (tmp_path / "old").write_text(json.dumps(spec), encoding="utf-8-sig")
    tokenizer, oracle = from_file(tmp_path / "old"), tokenizers.Tokenizer.from_str(json.dumps(spec))
    for text in [*awkward_texts(100), "<s>Hi</s> there"]:
        assert tokenizer.encode(text) == oracle.encode(text, add_special_tokens=False).ids


def test_a_folder_with_only_the_older_files(tmp_path):
    shutil.copy(data("llama2c-tokenizer/tokenizer.model"), tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<done>": 32001}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<done>"}}')
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ 1 }}"}')
    tokenizer = from_folder(tmp_path)
    assert tokenizer.encode("This<done>", bos=True) == [1, 910, 32001]
    assert (tokenizer.eos_id, tokenizer.end_ids, tokenizer.token_bytes(32000)) == (32001, {2, 32001}, b"")
    assert tokenizer.chat_templates == {"default": "{{ 1 }}"}


def test_sentencepiece_options_are_followed(tmp_path):
    (tmp_path / "m").write_bytes(small_sentencepiece(add_dummy_prefix=False, user_defined_symbols=["<b>", "▁▁▁"]))
    tokenizer, oracle = from_file(tmp_path / "m"), sentencepiece.SentencePieceProcessor(str(tmp_path / "m"))
    for text in [*awkward_texts(100), "the<b> fox"]:
        assert tokenizer.encode(text) == oracle.encode(text)


@pytest.mark.parametrize(
    ("options", "cause"), [({"model_type": "unigram"}, "unigram"), ({"normalization_rule_name": "nfkc"}, "normaliz")]
)
def test_other_sentencepiece_models_are_refused(tmp_path, options, cause):
    (tmp_path / "m").write_bytes(small_sentencepiece(**options))
    with pytest.raises(UnsupportedError, match=cause):
        from_file(tmp_path / "m")


@pytest.mark.parametrize(
    ("splitter", "cause"), [(tokenizers.pre_tokenizers.Whitespace(), "Whitespace"), (None, "only byte-level")]
)
def test_other_json_pipelines_are_refused(tmp_path, splitter, cause):
    (tmp_path / "t").write_text(small_json(splitter), encoding="utf-8")
    with pytest.raises(UnsupportedError, match=cause):
        from_file(tmp_path / "t")


def test_unknown_gguf_rules_are_refused_by_name():
    with pytest.raises(UnsupportedError, match="novel"):
        from_gguf(byte_metadata(model="gpt2", pre="novel"), "x")
    with pytest.raises(UnsupportedError, match="bert"):
        from_gguf(read_gguf(data("ggml-vocab/ggml-vocab-bert-bge.gguf")).metadata, "x")


def test_every_split_rule_keeps_all_text_and_is_recognised_again(smol):
    metadata = gguf_metadata(smol, smol.vocab_size)
    for name in {rule: name for name, rule in SPLIT_RULES.items()}.values():
        tokenizer = from_gguf(metadata | {"tokenizer.ggml.pre": name}, name)
        text = "It's 3333+777 café\n\n  你好 🦙 "
        assert tokenizer.decode(tokenizer.encode(text)) == text
        tokenizer.vocabulary.split_rule = None
        found = SPLIT_RULES[gguf_metadata(tokenizer, smol.vocab_size)["tokenizer.ggml.pre"]]
        assert (found.patterns, found.whole_words) == SPLIT_RULES[name][:2]


def test_llama3_cuts_numbers_into_threes():
    keys = {"model": "gpt2", "tokens": [*"37+", "33", "333", "3333", "77", "777"], "token_type": [1] * 8}
    metadata = byte_metadata(**keys, merges=["3 3", "33 33", "33 3", "7 7", "77 7"])
    assert from_gguf(metadata | {"tokenizer.ggml.pre": "llama-bpe"}, "x").encode("3333+777") == [4, 0, 2, 7]
    assert from_gguf(metadata | {"tokenizer.ggml.pre": "gpt-2"}, "x").encode("3333+777") == [5, 2, 7]


@pytest.mark.parametrize(
    ("architecture", "markers", "rule"),
    [
        ("llama", {128_006: "<|start_header_id|>"}, "llama-bpe"),
        ("mistral3", {3: "[INST]", 4: "[/INST]"}, "tekken"),
        ("qwen2", {}, "qwen2"),
        ("llama", {}, "default"),
    ],
)
def test_a_gguf_that_names_no_split_rule_gets_its_familys(architecture, markers, rule):
    tokens = [markers.get(token, "a") for token in range(max(markers, default=0) + 1)]
    metadata = byte_metadata(model="gpt2", pre="default", tokens=tokens, token_type=[1] * len(tokens), merges=[])
    assert from_gguf(metadata | {"general.architecture": architecture}, "x").vocabulary.split_rule == rule


def test_a_split_rule_that_gives_up_is_an_error_of_ours(tmp_path):
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex("(a|aa)+(?=b)"), "isolated")
    spec = json.loads(small_json(tokenizers.pre_tokenizers.Sequence([split, tokenizers.pre_tokenizers.ByteLevel()])))
    (tmp_path / "t").write_text(json.dumps(spec))
    with pytest.raises(Error, match="cannot split"):
        from_file(tmp_path / "t").encode("a" * 80)
    spec["model"]["type"] = "B\nPE"
    (tmp_path / "t").write_text(json.dumps(spec))
    with pytest.raises(UnsupportedError, match=r"^.*BPE$"):
        from_file(tmp_path / "t")


def test_every_source_survives_gguf(smol, llama, llama_folder):
    for source in (smol, llama, from_folder(llama_folder[0]), from_file(data("stories260K/tok512.bin"))):
        copy = from_gguf(gguf_metadata(source, source.vocab_size + 5), "copy")
        assert copy.vocab_size == source.vocab_size + 5
        for name in ("bos_id", "eos_id", "end_ids", "special_ids", "adds_bos", "chat_templates"):
            assert getattr(copy, name) == getattr(source, name)
        for text in awkward_texts(100):
            assert copy.encode("A" + text) == source.encode("A" + text)


def test_a_split_rule_that_gguf_cannot_name_is_refused(tmp_path):
    (tmp_path / "t").write_text(small_json(tokenizers.pre_tokenizers.ByteLevel(use_regex=False)), encoding="utf-8")
    with pytest.raises(UnsupportedError, match="no name"):
        gguf_metadata(from_file(tmp_path / "t"), 1000)


@pytest.mark.parametrize("name", ["tokenizer-gen1.bin", "tokenizer-current.bin", "tokenizer.model"])
@pytest.mark.parametrize("size", [0, 20, -1])
def test_truncated_files_are_refused(tmp_path, name, size):
    (tmp_path / "cut").write_bytes(data(f"llama2c-tokenizer/{name}").read_bytes()[:size])
    with pytest.raises(ModelFileError, match="cut"):
        from_file(tmp_path / "cut")


def test_missing_files_are_named(tmp_path):
    with pytest.raises(ModelFileError, match="absent"):
        from_file(tmp_path / "absent")
    with pytest.raises(ModelFileError, match=r"tokenizer\.json"):
        from_folder(tmp_path)


def exercise(load):
    """Whether a damaged source still loaded. Any exception but ours fails the test."""
    with suppress(Error):
        tokenizer = load()
        for text in ("the fox <s> é", "the lazy dog " * 200):
            assert all(0 <= token < tokenizer.vocab_size for token in tokenizer.encode(text, bos=True))
        tokenizer.decode(range(tokenizer.vocab_size), special=True)
        return True
    return False


@pytest.mark.parametrize("kind", ["bin", "model", "json"])
def test_mutated_files_load_or_raise_our_errors(tmp_path, kind):
    original = {
        "bin": lambda: data("stories260K/tok512.bin").read_bytes(),
        "model": small_sentencepiece,
        "json": lambda: small_json(tokenizers.pre_tokenizers.ByteLevel()).encode(),
    }[kind]()
    rng, outcomes = random.Random(1), set()
    for _ in range(200):
        damaged = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.choice([rng.randrange(256), *b'0 9"'])
        (tmp_path / "t").write_bytes(damaged)
        outcomes.add(exercise(lambda: from_file(tmp_path / "t")))
    assert outcomes == {True, False}


def test_json_of_the_wrong_shape_loads_or_raises_our_errors(tmp_path):
    config = {"eos_token": "<s>", "added_tokens_decoder": {"200": {"content": "<x>"}}, "chat_template": "x"}
    original = f"[{small_json(tokenizers.pre_tokenizers.Metaspace())}, {json.dumps(config)}]"
    rng, outcomes = random.Random(2), set()
    for _ in range(300):
        node = files = json.loads(original)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.2:
                break
            node = node[key]
        node[key] = rng.choice([None, -1, 2**40, 1.5, True, "", "\ud800", "x", [], [[]], {}])
        for name, content in zip(("tokenizer.json", "tokenizer_config.json"), files, strict=True):
            (tmp_path / name).write_text(json.dumps(content))
        outcomes.add(exercise(lambda: from_folder(tmp_path)))
    assert outcomes == {True, False}


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_gguf_keys_of_the_wrong_type_load_or_raise_our_errors(model):
    good = byte_metadata(model=model, merges=["a b"], scores=np.zeros(260), pre="gpt-2", bos_token_id=1)
    wrong = ["", 2**32 - 1, 0.5, True, [], ["a"], [""] * 260, np.full(260, np.nan), np.full(260, 3), np.arange(260)]
    assert {exercise(lambda k=key, v=value: from_gguf(good | {k: v}, "x")) for key in good for value in wrong} == {0, 1}
