"""Guesses from a smaller model, which has a KV cache of its own."""

from __future__ import annotations

from pronk.engine.generation import Generation
from pronk.engine.kv_cache import KVCache, longest_sequence
from pronk.engine.sampling.random import toss
from pronk.engine.sampling.sampler import Rules, Sampler, Sampling
from pronk.engine.sequence import TokenSequence
from pronk.jit import address_of
from pronk.model.runner import Batch, Chunk, Runner

_LONGEST_DRAFT = 7
_LONGEST_REST = 32  # steps


class _Shadow(TokenSequence):
    """A sequence in the draft model. It shares the real one's list of tokens, and counts only those as computed."""

    def __init__(self, real: Generation, vocab_size: int) -> None:
        super().__init__(real.tokens, salt=real.salt)
        asked = real.job.sampling
        self.rules = Rules(Sampling(asked.temperature, asked.top_k, asked.top_p, asked.min_p), vocab_size)
        self.draft: list[int] = []
        self.random_state = 0
        self.length = 3  # of the next draft
        self.rest = 0  # steps to sit out
        self._n_misses = 0

    def review(self) -> None:
        """Keep what the last draft got right, and draft more or less accordingly."""
        if not self.draft:
            return
        real = self.tokens[self.n_computed : self.n_computed + len(self.draft)]
        n_right = next((n for n, token in enumerate(real) if token != self.draft[n]), len(real))
        self.length = min(self.length + 1, _LONGEST_DRAFT) if n_right == len(self.draft) else max(1, self.length - 1)
        self._n_misses = 0 if n_right else self._n_misses + 1
        self.rest = min(2**self._n_misses // 8, _LONGEST_REST)
        # The draft's last token was never fed, and the sequence's last must be fed to get a row.
        self.n_computed = min(self.n_computed + min(n_right, len(self.draft) - 1), len(self.tokens) - 1)
        self.draft = []


class DraftModel:
    """It draws with the coins that the real sequence will use, so where the two models agree, so do their tokens."""

    def __init__(self, runner: Runner, target_vocab_size: int, threads: int) -> None:
        self._runner, self._spec = runner, runner.spec
        self._vocab_size = min(self._spec.vocab_size, target_vocab_size)  # one family's sizes are padded differently
        self._longest = min(longest_sequence(self._spec), self._spec.short_context or self._spec.context)
        self._cache = KVCache(self._spec, runner.release)
        self._sampler = Sampler(self._vocab_size, self._spec.max_outputs, threads)
        self._shadows: dict[Generation, _Shadow] = {}

    def propose(self, sequences: list[Generation], most: int) -> dict[Generation, list[int]]:
        lengths: dict[_Shadow, int] = {}
        for sequence in sequences[: self._spec.max_outputs]:
            if shadow := self._prepare(sequence):
                room = min(sequence.max_length - 1, self._longest) - len(sequence.tokens)
                lengths[shadow] = min(shadow.length, most, room)
        for n in range(max(lengths.values(), default=0)):
            self._step([shadow for shadow, length in lengths.items() if len(shadow.draft) == n < length])
        return {sequence: shadow.draft for sequence in sequences if (shadow := self._shadows.get(sequence)) in lengths}

    def forget(self, sequence: Generation) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._cache.detach(shadow)

    def forget_all(self) -> None:
        self._shadows.clear()
        self._cache.detach_all()

    def _prepare(self, sequence: Generation) -> _Shadow | None:
        if (shadow := self._shadows.get(sequence)) is None:
            shadow = self._shadows[sequence] = _Shadow(sequence, self._vocab_size)
            self._cache.attach(shadow, self._cache.cached_pages(shadow))
        shadow.review()
        self._cache.settle(shadow)
        shadow.random_state = sequence.random_state
        shadow.rest -= 1
        can_read = shadow.n_computed < len(shadow.tokens) and max(shadow.tokens[shadow.n_computed :]) < self._vocab_size
        return shadow if shadow.rest < 0 and can_read else None

    def _step(self, shadows: list[_Shadow]) -> None:
        """One more token for each. One that is far behind catches up by a batch's worth, and drafts later."""
        budget, chunks, drawing, cuts = self._spec.max_tokens, [], [], []
        for shadow in shadows:
            start = shadow.n_computed + max(0, len(shadow.draft) - 1)
            tokens = shadow.draft[-1:] or shadow.tokens[start:]
            count = self._cache.reserve(shadow, start + min(len(tokens), budget)) - start
            if count > 0:
                budget -= count
                chunks.append(Chunk(shadow.id, tokens[:count], start, shadow.pages, int(count == len(tokens))))
                cuts += [shadow.rules.cut] if shadow.rules.cut else []
                drawing += [shadow] * (count == len(tokens))
                if not shadow.draft:
                    shadow.n_computed += count
        if not chunks:
            return
        is_cut = len(cuts) == len(chunks) and self._vocab_size == self._spec.vocab_size
        rows = self._runner.submit(Batch(chunks, cuts=cuts if is_cut else None)).result()
        entries = []
        for row, shadow in zip(rows, drawing, strict=True):
            coin, shadow.random_state = toss(shadow.random_state)
            entries.append((address_of(row), shadow.rules.address, coin))
        for shadow, token in zip(drawing, self._sampler.draw(entries), strict=True):
            shadow.draft.append(max(token, 0))  # NaN in the draft model is only a bad guess
