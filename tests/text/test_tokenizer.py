import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
import tokenizers

from pronk.errors import ContextError, OptionError
from pronk.formats.gguf import read_gguf
from pronk.text.load import from_file, from_gguf
from pronk.text.tokenizer import Tokenizer
from tests.shared import data, smollm2
from tests.text.support import awkward_texts, byte_metadata, byte_tokenizer

LLAMA_FILES = ["tokenizer-gen1.bin", "tokenizer-gen2.bin", "tokenizer-current.bin", "tokenizer.model"]


def shakespeare():
    return data("text/tinyshakespeare-300k.txt").read_text()[:100_000]


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "starcoder", "refact"])
def test_gguf_vectors_pass_before_and_after_the_whole_model_is_built(name):
    path = data(f"ggml-vocab/ggml-vocab-{name}.gguf")
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = from_gguf(read_gguf(path).metadata, name)
    assert len(texts) == 46
    assert [tokenizer.encode(text) for text in texts] == expected
    tokenizer.encode(shakespeare())
    assert [tokenizer.encode(text) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.mark.parametrize("name", ["baichuan", "gpt-neox"])
def test_vocabularies_without_vectors_round_trip(name):
    tokenizer = from_gguf(read_gguf(data(f"ggml-vocab/ggml-vocab-{name}.gguf")).metadata, name)
    for text in awkward_texts(30):
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("file", LLAMA_FILES)
def test_every_llama_file_matches_sentencepiece(file):
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(data("llama2c-tokenizer/tokenizer.model")))
    tokenizer = from_file(data(f"llama2c-tokenizer/{file}"))
    for vector in json.loads(data("llama2c-tokenizer/vectors.json").read_text()):
        assert tokenizer.encode(vector["prompt"], bos=True) == vector["ids"]
    assert tokenizer.encode("This is 🦙.cpp", bos=True) == [1, 910, 338, 29871, 243, 162, 169, 156, 29889, 8223]
    for text in [*awkward_texts(300), shakespeare()]:
        assert tokenizer.encode(text) == oracle.encode(text)
        assert tokenizer.decode(oracle.encode(text)) == text


def test_tokenizer_json_matches_the_library(smol):
    oracle = tokenizers.Tokenizer.from_file(str(smollm2() / "tokenizer.json"))
    for text in [*awkward_texts(300), "a<|im_start|> b <|im_end|><|im_end|>\n<|im_", shakespeare()]:
        assert smol.encode(text) == oracle.encode(text).ids
    assert (smol.eos_id, smol.end_ids, smol.adds_bos) == (2, {0, 2}, False)


def test_special_spellings_can_stay_text(smol):
    text = "<|im_start|>Hello World<|im_end|>"
    assert smol.encode(text) == [1, *smol.encode("Hello World"), 2]
    plain = smol.encode(text, special=False)
    assert smol.special_ids.isdisjoint(plain)
    assert smol.decode(plain) == smol.decode(smol.encode(text), special=True) == text
    assert smol.decode(smol.encode(text)) == "Hello World"


def test_threads_share_a_tokenizer_while_it_changes_model(llama):
    fresh, texts = Tokenizer(llama.vocabulary), awkward_texts(400)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fresh.encode, texts)) == [llama.encode(text) for text in texts]


def test_stream_never_shows_half_a_character(llama):
    stream = llama.stream([1, 910])
    assert [stream.push(3 + byte) for byte in "🦙".encode()] == ["", "", "", "🦙"]
    assert "".join(stream.push(3 + byte) for byte in b"a\xffb") == "a\ufffdb"
    assert [stream.push(3 + 0xF0), stream.push(3 + 0x9F), stream.flush(), stream.flush()] == ["", "", "\ufffd", ""]
    assert llama.stream([1, 3 + 0xC3]).push(3 + 0xA9) == "é"


def test_stream_drops_the_dummy_space_only_after_bos(llama):
    assert [llama.stream(after).push(910) for after in ([], [1], [1, 910])] == ["This", "This", " This"]
    assert byte_tokenizer(add_space_prefix=False).stream([1]).push(259) == " "


def test_stream_hides_special_and_padding_tokens(llama):
    stream = llama.stream([910])
    assert [stream.push(2), stream.push(2, special=True), stream.push(32001)] == ["", "</s>", ""]


def test_end_tokens_are_found_by_name_but_html_is_not():
    metadata = byte_metadata(["<eos>", "<end_of_turn>", "<｜User｜>"], eos_token_id=260)
    kinds = metadata["tokenizer.ggml.token_type"]
    kinds[2] = kinds[261] = kinds[262] = 4
    tokenizer = from_gguf(metadata, "gemma")
    assert tokenizer.end_ids == {260, 261}
    assert tokenizer.special_ids == {0, 1, 260, 261, 262}


@pytest.mark.parametrize("token", [-1, 32000, None, 2.5])
def test_ids_outside_the_vocabulary_are_refused(llama, token):
    with pytest.raises(OptionError, match=str(token)):
        llama.decode([token])
    with pytest.raises(OptionError, match=str(token)):
        llama.token_bytes(token)


def test_a_lone_surrogate_is_refused(llama):
    with pytest.raises(OptionError, match="ud83e"):
        llama.encode("a\ud83e")


def test_a_long_text_without_spaces_is_encoded_like_its_parts(smol):
    assert smol.encode("你好。\n" * 5000) == smol.encode("你好。\n") * 5000


def test_exporting_the_whole_model_does_not_change_later_ids(llama):
    fresh, long = from_file(data("llama2c-tokenizer/tokenizer.model")), "The quick brown fox. " * 2000
    assert fresh.encoder.complete and fresh.encode("a") == llama.encode("a")
    assert fresh.encode(long) == llama.encode(long)


@pytest.mark.parametrize("name", ["llama", "smol", "starcoder"])
def test_cutting_a_long_text_changes_no_id(request, monkeypatch, name):
    tokenizer, text = request.getfixturevalue(name), "".join(awkward_texts(1500))
    monkeypatch.setattr("pronk.text.encoder._CHUNK_CHARACTERS", len(text))
    whole = tokenizer.encode(text)
    monkeypatch.setattr("pronk.text.encoder._CHUNK_CHARACTERS", 30)
    assert tokenizer.encoder.complete and tokenizer.encode(text) == whole


@pytest.mark.parametrize("unit", ["你好。", "🦙", "ab", "<s>", "a<s>"])
def test_a_text_far_past_its_limit_is_not_read_to_its_end(llama, monkeypatch, unit):
    assert llama.encode(unit * 300, limit=256) == llama.encode(unit * 300)
    sizes, encode_each = [], llama.encoder._encode_each
    monkeypatch.setattr(llama.encoder, "_encode_each", lambda *all: sizes.extend(map(len, all)) or encode_each(*all))
    with pytest.raises(ContextError, match="context of 256"):
        llama.encode(unit * 1_000_000, limit=256)
    assert sum(sizes) < 150_000


@pytest.mark.parametrize("special", [False, True])
def test_any_tokens_decode_as_they_stream(llama, special):
    rng = random.Random(0)
    for _ in range(500):
        ids, stream = rng.choices([0, 1, 2, 910, 29871, 3 + 0x20, 3 + 0xC3, 3 + 0xA9], k=5), llama.stream()
        assert "".join(stream.push(id_, special) for id_ in ids) + stream.flush() == llama.decode(ids, special=special)
