"""What the targets for tokenizers, templates and constraints share."""

import re
from functools import cache
from random import Random

import numpy as np

from pronk.engine.constraints import ConstraintCompiler
from pronk.errors import Error
from pronk.text.chat import ChatTemplate
from pronk.text.infill import Infill
from pronk.text.load import from_gguf
from pronk.text.to_gguf import gguf_metadata

SPECIALS = ["<|im_start|>", "<|im_end|>", "</think>"]
_WORDS = ["▁", "ab", "▁a", '":', '",', '"}', "()", "12", "aa", "é", "▁▁"]
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *SPECIALS, *_WORDS]
KINDS = [2, 3, 3] + [6] * 256 + [3] * len(SPECIALS) + [1] * len(_WORDS)


def mutate_text(data, random, words):
    """Insert, replace or remove a few words of a grammar or template, drawing on `words` and on its own."""
    parts = re.findall(r"\w+|\s+|.", data.decode(errors="replace")) or [""]
    for _ in range(random.choice([1, 1, 2, 4])):
        at, source = random.randrange(len(parts)), random.randrange(len(parts))
        own = parts[source : source + random.choice([1, 3, 9])] * random.choice([1, 1, 1, 2, 40])
        parts[at : at + random.choice([0, 0, 1, 3])] = random.choice([[random.choice(words)], own, [""]])
    return "".join(parts).encode()


@cache
def small_tokenizer():
    keys = {"model": "llama", "tokens": PIECES, "token_type": list(KINDS)}
    return from_gguf({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "small")


def use_tokenizer(tokenizer):
    """Short text and long take different paths."""
    for text in ("the fox <s> é 你\n<x>", "ab, a ab. " * 450):
        ids = tokenizer.encode(text, bos=True)
        for special in (False, True):
            stream = tokenizer.stream()
            streamed = "".join(stream.push(token, special) for token in ids[:40]) + stream.flush()
            assert streamed == tokenizer.decode(ids[:40], special=special)
    tokenizer.decode(range(min(tokenizer.vocab_size, 1000)), special=True)
    for use in (
        lambda: gguf_metadata(tokenizer, tokenizer.vocab_size) if tokenizer.vocab_size < 1000 else None,
        lambda: Infill(tokenizer).encode("a", "b"),
        lambda: (ChatTemplate.resolve(tokenizer) or ChatTemplate.resolve(tokenizer, "llama2")).encode(
            [{"role": "user", "content": "<s>a"}]
        ),
    ):
        try:
            use()
        except Error as error:
            assert "\n" not in str(error)


@cache
def _compiler():
    return ConstraintCompiler(small_tokenizer(), len(PIECES), small_tokenizer().end_ids)


def follow(constraint, steps=60):
    """A random output of the constraint, or None if it is cut off. Asking after one token must agree with the mask."""
    tokenizer, matcher, random = small_tokenizer(), _compiler().start(constraint), Random(0)
    words, output = np.zeros(-(-len(PIECES) // 32), np.uint32), []
    closers = [3 + byte for byte in b'"]});,']
    for _ in range(steps):
        if not (tokens := matcher.forced_tokens()):
            asked = [*random.sample(range(len(PIECES)), 8), *closers, *tokenizer.special_ids]
            answers = list(map(matcher.allows, asked))
            matcher.fill_mask(words.ctypes.data)
            mask = np.unpackbits(words.view(np.uint8), bitorder="little")
            assert all(mask[token] for token, answer in zip(asked, answers, strict=True) if answer)
            liked = [token for token in (*closers, *tokenizer.end_ids) if mask[token]]
            tokens = [random.choice(liked if liked and random.random() < 0.4 else np.flatnonzero(mask).tolist())]
        if tokens[0] in tokenizer.end_ids:
            return b"".join(map(tokenizer.token_bytes, output)).decode(errors="replace")
        for token in tokens:
            matcher.consume(token)
        output += tokens
    return None
