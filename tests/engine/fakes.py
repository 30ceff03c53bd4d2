"""A runner with no weights, whose logits change if any cached value that it reads is wrong."""

import zlib
from functools import cache
from types import SimpleNamespace

import numpy as np

import pronk
from pronk.backends.common.checks import check_batch
from pronk.model.runner import PAGE_SIZE, CacheGroup, Finished, RunnerSpec
from tests.shared import data

VOCAB, BOS = 512, 1
NOISE = np.random.default_rng(0).standard_normal(4096 + VOCAB).astype(np.float32)


@cache
def tokenizer():
    return pronk.load_tokenizer(data("stories260K/tok512.bin"))


def spec(windows=(None,), n_pages=64, **changes):
    groups = tuple(CacheGroup((n,), window, n_pages, 1) for n, window in enumerate(windows))
    sizes = {"context": 256, "max_tokens": 48, "max_outputs": 12, "adapts": True} | changes
    return RunnerSpec(vocab_size=VOCAB, width=VOCAB, cache_groups=groups, **sizes)


class FakeRunner:
    """It tends to walk a cycle of nine tokens, so that drafts are often right. `script` dictates tokens by position."""

    def __init__(self, spec, script=None):
        self.spec, self.script = spec, script or {}
        self.pages = [np.zeros((group.n_pages, PAGE_SIZE), np.int64) for group in spec.cache_groups]
        self.contiguous = {}
        self.batches = []
        self.before_step = None

    def submit(self, batch):
        check_batch(batch, self.spec)
        self.batches.append([(chunk.start, len(chunk.tokens)) for chunk in batch.chunks])
        if self.before_step:
            self.before_step(batch)
        for chunk in batch.chunks:
            self._store(chunk)
        rows = [
            self._row(chunk, offset, batch.want_hidden)
            for chunk in batch.chunks
            for offset in range(len(chunk.tokens) - chunk.n_outputs, len(chunk.tokens))
        ]
        return Finished(np.array(rows, np.float32).reshape(-1, VOCAB))

    def release(self, sequence):
        self.contiguous.pop(sequence, None)

    def _store(self, chunk):
        positions = range(chunk.start, chunk.start + len(chunk.tokens))
        values = [hash((*pair, chunk.adapter or 0, chunk.long)) for pair in zip(positions, chunk.tokens, strict=True)]
        for pages, table in zip(self.pages, chunk.pages, strict=True):
            for position, value in zip(positions, values, strict=True):
                pages[table[position // PAGE_SIZE], position % PAGE_SIZE] = value
        if not self.pages:
            self.contiguous.setdefault(chunk.sequence, [])[chunk.start :] = values

    def _row(self, chunk, offset, hidden):
        end = chunk.start + offset + 1
        digest = hash(tuple(self.contiguous.get(chunk.sequence, ())[:end]))
        for group, pages, table in zip(self.spec.cache_groups, self.pages, chunk.pages, strict=True):
            visible = pages[list(table)].ravel()[max(0, end - (group.window or end)) : end]
            digest = zlib.crc32(visible.tobytes(), digest)
        row = NOISE[digest % 4096 :][:VOCAB].copy()
        row[300 + (chunk.tokens[offset] + 1) % 9] += 8
        if end in self.script:
            row[self.script[end]] += 100
        return -row if hidden else row


def model_of(runner, speculate=False, draft=None):
    options = {"name": "fake", "end_ids": frozenset({2}), "sampling": {"temperature": 1.0}, "template": None}
    adapters = SimpleNamespace(blend=lambda number: number, for_generation=lambda number, _: number)
    return pronk.Model(runner, tokenizer(), **options, adapters=adapters, threads=1, speculate=speculate, draft=draft)
