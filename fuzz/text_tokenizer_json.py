"""A folder's tokenizer.json and the files beside it, as one JSON list."""

import json

from fuzz.common.mutate import mutate_json
from fuzz.common.text import use_tokenizer
from pronk.text.load import from_folder

_FILES = ("tokenizer", "tokenizer_config", "special_tokens_map", "added_tokens", "chat_template")
_WORDS = ["NFC", "Lowercase", "Digits", "Punctuation", "Metaspace", "Sequence", "Removed", "MergedWithNext", "first"]
_WORDS += ["lstrip", "rstrip", "legacy", "add_prefix_space", "ignore_merges", "unk_token", "<s>", " ", "(a*)*b", "a b"]


def seeds():
    vocab = {piece: token for token, piece in enumerate(["<unk>", "<s>", "a", "b", "ab", "Ġ", "▁", "<0x0A>"])}
    model = {"type": "BPE", "vocab": vocab, "merges": [["a", "b"]], "byte_fallback": True, "unk_token": "<unk>"}
    split = {"type": "Split", "pattern": {"Regex": r" ?\w+"}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    start = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}]}
    spec = {"model": model, "added_tokens": [{"id": 1, "content": "<s>", "special": True}], "post_processor": start}
    config = {"eos_token": "<s>", "added_tokens_decoder": {"9": {"content": "<x>"}}, "chat_template": "{{ messages }}"}
    splitter = {"type": "Sequence", "pretokenizers": [split, to_bytes]}
    yield json.dumps([spec | {"pre_tokenizer": splitter, "normalizer": {"type": "NFC"}}, config]).encode()
    older = [{}, {"eos_token": {"content": "<x>"}}, {"<x>": 8}, {"chat_template": [{"name": "a", "template": "b"}]}]
    yield json.dumps([spec | {"pre_tokenizer": {"type": "Metaspace"}}, *older]).encode()


def mutate(data, random):
    return mutate_json(data, random, _WORDS)


def run(data, folder):
    try:
        contents = [json.dumps(content).encode() for content in list(json.loads(data))]
    except (ValueError, TypeError, RecursionError):
        contents = [data]
    for name, content in zip(_FILES, contents, strict=False):
        (folder / f"{name}.json").write_bytes(content)
    use_tokenizer(from_folder(folder))
