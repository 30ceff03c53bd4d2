"""The `tokenizer.ggml.*` values of a GGUF file, as a JSON object."""

import json

from fuzz.common.mutate import mutate_json
from fuzz.common.text import use_tokenizer
from pronk.text.gguf import ROLE_KEYS
from pronk.text.load import from_gguf
from pronk.text.splits import SPLIT_RULES

_WORDS = [*ROLE_KEYS.values(), *list(SPLIT_RULES)[::8], "add_space_prefix", "<|im_end|>", "<fim_prefix>", " ", 4, 5, 6]


def seeds():
    keys = {"tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "<0x0A>"], "token_type": [2, 3, 3, 1, 1, 1, 1, 6]}
    yield json.dumps(keys | {"model": "llama", "scores": [-0.5] * 8, "add_bos_token": True}).encode()
    yield json.dumps(keys | {"model": "gpt2", "pre": "llama-bpe", "merges": ["a b"], "eos_token_id": 2}).encode()


def mutate(data, random):
    return mutate_json(data, random, _WORDS)


def run(data, folder):
    try:
        keys = dict(json.loads(data))
        json.dumps(keys, ensure_ascii=False).encode()  # a file's strings are UTF-8
    except (ValueError, TypeError, RecursionError):
        return
    for value in keys.values():
        if isinstance(value, list) and (len(set(map(type, value))) > 1 or 10**400 in value):  # as no file's array does
            return
    use_tokenizer(from_gguf({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "fuzzed"))
