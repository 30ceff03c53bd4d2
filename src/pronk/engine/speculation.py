"""Guess the next tokens, so that one read of the weights can yield several. A guess never changes the output."""

from __future__ import annotations

import time

from pronk.engine.draft_model import DraftModel
from pronk.engine.generation import Generation
from pronk.engine.lookup import PromptLookup
from pronk.model.runner import Chunk, Runner, RunnerSpec

_LONGEST_DRAFT = 15
_BUSY_BATCH = 16  # tokens; a step of this many is bound by arithmetic, so guesses would only add to it
_LEAST_CHANCE = 0.2  # however cheap a guess looks
_LEARNING_RATE = 0.1


class StepCost:
    """The time of a short step, relative to one token's. It is learned, as it differs widely by format and machine."""

    def __init__(self) -> None:
        self._single_seconds = 0.0
        self._slope = 0.25

    def __call__(self, n_tokens: int) -> float:
        return 1 + self._slope * self._extra(n_tokens)

    def observe(self, n_tokens: int, seconds: float) -> None:
        """Each sample is clamped, since a step may have waited for anything."""
        single = self._single_seconds
        if n_tokens == 1:
            self._single_seconds = (
                single + _LEARNING_RATE * min(seconds - single, single) if seconds > single / 2 > 0 else seconds
            )
        elif single and n_tokens <= _BUSY_BATCH:
            slope = (seconds / single - 1) / self._extra(n_tokens)
            self._slope += _LEARNING_RATE * (min(max(slope, 0), 1) - self._slope)

    @staticmethod
    def _extra(n_tokens: int) -> float:
        return max(0, n_tokens - 1.5)  # a second token half hides behind the reading of the weights


class Speculator:
    def __init__(self, spec: RunnerSpec, look_up: bool, draft: Runner | None, threads: int) -> None:
        self._spec = spec
        self._lookups: dict[Generation, PromptLookup] | None = {} if look_up else None
        self._model = DraftModel(draft, spec.vocab_size, threads) if draft else None
        self._cost, self._last_size, self._last_began = StepCost(), 0, 0.0

    def propose(self, sequences: list[Generation], chunks: list[Chunk]) -> list[tuple[Generation, Chunk, list[int]]]:
        """Drafts for the chunks that end their sequences, within the batch's limits."""
        if self._last_size:
            self._cost.observe(self._last_size, time.perf_counter() - self._last_began)
        n_tokens = n_outputs = 0
        for chunk in chunks:
            n_tokens += len(chunk.tokens)
            n_outputs += chunk.n_outputs
        spare = min(self._spec.max_tokens - n_tokens, self._spec.max_outputs - n_outputs)
        proposals, unguessed = [], []
        for sequence, chunk in zip(sequences, chunks, strict=True):
            length = len(sequence.tokens)
            most = min(spare, sequence.max_length - length - 1)
            if most <= 0 or chunk.start + len(chunk.tokens) < length:
                continue
            if sequence.forced:
                draft = list(sequence.forced)[:most]
            elif n_tokens >= _BUSY_BATCH:
                continue
            elif not (draft := self._look_up(sequence, most, n_tokens)):
                unguessed.append((sequence, chunk))
                continue
            proposals.append((sequence, chunk, draft))
            spare -= len(draft)
            n_tokens += len(draft)
        if self._model and unguessed and (most := min(spare, _BUSY_BATCH - n_tokens) // len(unguessed)) > 0:
            drafts = self._model.propose([sequence for sequence, _ in unguessed], most)
            proposals += [(sequence, chunk, drafts[sequence]) for sequence, chunk in unguessed if drafts.get(sequence)]
        self._last_size = sum(len(chunk.tokens) for chunk in chunks) + sum(len(draft) for *_, draft in proposals)
        self._last_began = time.perf_counter()
        return proposals

    def forget(self, sequence: Generation) -> None:
        self._last_size = 0  # the next step may be long in coming
        if self._lookups:
            self._lookups.pop(sequence, None)
        if self._model:
            self._model.forget(sequence)

    def forget_all(self) -> None:
        if self._lookups:
            self._lookups.clear()
        if self._model:
            self._model.forget_all()

    def _look_up(self, sequence: Generation, most: int, n_tokens: int) -> list[int]:
        """Each token of the draft must be likely enough to raise the batch's tokens per second."""
        if self._lookups is None:
            return []
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = PromptLookup(sequence.tokens)
        draft: list[int] = []
        if lookup.follow():
            expected = float(n_tokens)
            for token, chance in lookup.guesses(min(most, _LONGEST_DRAFT)):
                cost = self._cost(n_tokens + len(draft))
                if (
                    chance < _LEAST_CHANCE
                    or (expected + chance) / self._cost(n_tokens + len(draft) + 1) < expected / cost
                ):
                    break
                draft.append(token)
                expected += chance
        return draft
