"""Guess the next tokens, so that one read of the weights can yield several. A guess never changes the output."""

from __future__ import annotations

from pronk.engine.draft_model import DraftModel
from pronk.engine.generation import Generation
from pronk.engine.lookup import PromptLookup
from pronk.model.runner import Chunk, Runner, RunnerSpec

_LONGEST_DRAFT = 15
_BUSY_BATCH = 16  # tokens; a step of this many is bound by arithmetic, so guesses would only add to it
_LEAST_CHANCE = 0.25  # however cheap a guess looks: a model that fits the processor's cache pays for every token


def _step_cost(n_tokens: int) -> float:
    """Relative to one token. The first few hide behind the reading of the weights."""
    return 1 + 0.1 * (n_tokens - 1) + 0.1 * max(0, n_tokens - 4)


class Speculator:
    def __init__(self, spec: RunnerSpec, look_up: bool, draft: Runner | None, threads: int) -> None:
        self._spec = spec
        self._lookups: dict[Generation, PromptLookup] | None = {} if look_up else None
        self._model = DraftModel(draft, spec.vocab_size, threads) if draft else None

    def propose(self, sequences: list[Generation], chunks: list[Chunk]) -> list[tuple[Generation, Chunk, list[int]]]:
        """Drafts for the chunks that end their sequences, within the batch's limits."""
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
        return proposals

    def forget(self, sequence: Generation) -> None:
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
                cost = _step_cost(n_tokens + len(draft))
                if (
                    chance < _LEAST_CHANCE
                    or (expected + chance) / _step_cost(n_tokens + len(draft) + 1) < expected / cost
                ):
                    break
                draft.append(token)
                expected += chance
        return draft
