"""Python's side of the sampling kernels."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pronk.engine.results import TokenLogprob
from pronk.engine.sampling import kernels
from pronk.engine.sampling.kernels import ENTRY_WORDS, HEADER_WORDS, N_CLAIMED, N_ROWS, VALUE
from pronk.jit import Call, Kernel, Plan, Slot, aligned_zeros, shared_team
from pronk.model.runner import Cut

_LOGITS_WORTH_SHARING = 1 << 16  # fewer are done before another thread would have started


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn. Each default leaves the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class Rules:
    """One sequence's `Sampling` as the kernel reads it, with the tokens that it has seen and room for a mask."""

    def __init__(self, sampling: Sampling, vocab_size: int, prompt: Iterable[int] = (), masked: bool = False) -> None:
        s = sampling
        self.greedy = s.temperature == 0
        self.penalises = (s.repetition_penalty, s.presence_penalty, s.frequency_penalty) != (1, 0, 0)
        inverse_temperature = 0 if self.greedy else min(1 / s.temperature, 1e30)
        floats = (inverse_temperature, s.top_p, s.min_p, s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
        self._words = words = array("q", struct.pack("6d", *floats).ljust(8 * kernels.RULE_WORDS, b"\0"))
        self._biased, self._biases = array("i", s.logit_bias), array("f", s.logit_bias.values())
        self._mask = array("I", bytes(4 * -(-vocab_size // 32) if masked else 0))
        self._seen = array("i")  # pairs of a token and how often it was generated
        self._count_at: dict[int, int] = {}
        self.address = _address(words)
        words[kernels.TOP_K] = s.top_k if s.top_k < vocab_size else 0
        words[kernels.BIASED], words[kernels.N_BIASED] = self._biased.buffer_info()
        words[kernels.BIASES] = _address(self._biases)
        cut = Cut(s.temperature, words[kernels.TOP_K], s.top_p, s.min_p)
        self.cut = cut if self.greedy or cut.top_k or cut.top_p < 1 or cut.min_p > 0 else None
        if s.repetition_penalty != 1:
            for token in set(prompt):
                self.see(token, times=0)

    def try_unmasked(self) -> bool:
        """Have the next draw give what any mask that allows it would, or `NEEDS_MASK`. False if it seldom could."""
        self._words[kernels.MASK] = kernels.UNKNOWN_MASK
        return self.cut is not None

    def mask(self, fill: Callable[[int], None]) -> None:
        """Have the next draw keep to the tokens whose bits `fill` sets at an address."""
        fill(address := _address(self._mask))
        self._words[kernels.MASK] = address

    def see(self, token: int, times: int = 1) -> None:
        if token not in self._count_at:
            self._count_at[token] = len(self._seen) + 1
            self._seen.extend((token, 0))
            self._words[kernels.SEEN], self._words[kernels.N_SEEN] = _address(self._seen), len(self._count_at)
        self._seen[self._count_at[token]] += times


class Sampler:
    """Works on up to `max_rows` rows at once, each given as the address of `vocab_size` float32 logits."""

    def __init__(self, vocab_size: int, max_rows: int, threads: int) -> None:
        self._vocab_size, self._team = vocab_size, shared_team(threads)
        self._entries = aligned_zeros(HEADER_WORDS + max_rows * ENTRY_WORDS, np.int64)
        self._table = self._entries.data
        self._buffers = aligned_zeros((self._team.threads, kernels.buffer_words(vocab_size)), np.int64)
        self._n_threads = Slot()
        self._draw = self._plan(kernels.draw(vocab_size))

    def draw(self, rows: Sequence[tuple[int, int, int]]) -> list[int]:
        """A token for each (row, address of its rules, coin); or one of the kernels' negative codes."""
        end = self._run(self._draw, rows)
        return self._table[HEADER_WORDS + VALUE : end : ENTRY_WORDS].tolist()

    def score(self, rows: Sequence[tuple[int, int, int]]) -> list[TokenLogprob]:
        """For each (row, token, number of best tokens). The log-probability is NaN if the row is not finite."""
        results = [array("i", [n_best] * (kernels.BEST + 2 * n_best)) for _, _, n_best in rows]
        self._run(
            self._score, [(row, _address(out), token) for (row, token, _), out in zip(rows, results, strict=True)]
        )
        return [_read_score(token, out) for (_, token, _), out in zip(rows, results, strict=True)]

    @cached_property
    def _score(self) -> Plan:
        return self._plan(kernels.score(self._vocab_size))

    def _plan(self, kernel: Kernel) -> Plan:
        return Plan([Call(kernel, [self._entries, self._buffers], count=self._n_threads)])

    def _run(self, plan: Plan, entries: Sequence[tuple[int, int, int]]) -> int:
        table, at, n_rows = self._table, HEADER_WORDS, len(entries)
        for entry in entries:
            table[at], table[at + 1], table[at + 2] = entry
            at += ENTRY_WORDS
        table[N_ROWS], table[N_CLAIMED] = n_rows, 0
        alone = n_rows == 1 or n_rows * self._vocab_size < _LOGITS_WORTH_SHARING
        self._n_threads.value = 1 if alone else self._team.threads
        self._team.run(plan, 0, 1, alone)
        return at


def _address(values: array[int] | array[float]) -> int:
    return values.buffer_info()[0]


def _read_score(token: int, result: array[int]) -> TokenLogprob:
    floats = array("f", result.tobytes())
    log_sum = math.log(floats[kernels.WEIGHT_SUM])
    best = zip(result[kernels.BEST :: 2], floats[kernels.BEST + 1 :: 2], strict=True)
    top = {other: logit - log_sum for other, logit in best if logit > -math.inf}
    return TokenLogprob(token, floats[kernels.TOKEN_LOGIT] - log_sum, top)
