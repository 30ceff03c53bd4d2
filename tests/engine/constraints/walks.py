"""Drives matchers without a model."""

import random
from functools import cache

import numpy as np

from pronk.engine.constraints import ConstraintCompiler
from pronk.text import load
from tests.shared import data, smollm2

PADDING = 37  # models often have more rows than their tokenizer has tokens
TOKENIZERS = {
    "tok512": lambda: load.from_file(data("stories260K/tok512.bin")),
    "llama": lambda: load.from_file(data("llama2c-tokenizer/tokenizer.model")),
    "smollm2": lambda: load.from_folder(smollm2()),
}


class Walker:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.vocab_size = tokenizer.vocab_size + PADDING
        self.compiler = ConstraintCompiler(tokenizer, self.vocab_size, tokenizer.end_ids)
        self.pieces = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if token not in tokenizer.special_ids}

    def mask(self, matcher):
        words = np.full(-(-self.vocab_size // 32) + 1, 0xDEADBEEF, np.uint32)
        matcher.fill_mask(words.ctypes.data)
        assert words[-1] == 0xDEADBEEF
        return np.unpackbits(words[:-1].view(np.uint8), bitorder="little").view(bool)

    def allowed(self, matcher):
        return set(np.flatnonzero(self.mask(matcher)).tolist())

    def text(self, tokens):
        return b"".join(self.pieces[token] for token in tokens).decode()

    def accepts(self, constraint, text):
        matcher = self.compiler.start(constraint)
        try:
            for byte in text.encode():
                matcher.consume(self.ids[bytes([byte])])
        except ValueError:
            return False
        return bool(self.mask(matcher)[self.tokenizer.eos_id])

    def walk(self, constraint, seed, favourites='"]}', closers=None, wander=12, limit=400):
        """A random output, or None if cut off. It leans on `favourites`, after `wander` steps only on `closers`."""
        rng = random.Random(seed)
        matcher = self.compiler.start(constraint)
        tokens = []
        for step in range(limit):
            mask = self.mask(matcher)
            assert not mask[self.tokenizer.vocab_size :].any()
            liked = (closers or favourites) if step >= wander else favourites
            choices = [token for text in liked if (token := self.ids.get(text.encode())) and mask[token]]
            if not choices or rng.random() < (0.5 if step < wander else 0.1):
                choices = np.flatnonzero(mask)
            token = int(rng.choice(choices))
            if token in self.tokenizer.end_ids or (step >= wander and mask[self.tokenizer.eos_id]):
                return self.text(tokens)
            matcher.consume(token)
            tokens.append(token)
        return None

    def outputs(self, constraint, count, **options):
        """The walks that end, which must be a good part of them."""
        texts = [text for seed in range(count) if (text := self.walk(constraint, seed, **options)) is not None]
        assert len(texts) >= count / 3
        return texts


@cache
def walker(name="tok512"):
    return Walker(TOKENIZERS[name]())
