"""One sample of a job: how each token is chosen, what text it makes, and when the reply ends."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pronk.engine.job import Job
from pronk.engine.results import Delta, FinishReason, TokenLogprob
from pronk.engine.sampling.kernels import NEEDS_MASK, NOT_FINITE
from pronk.engine.sampling.random import toss
from pronk.engine.sampling.sampler import Rules, Sampler
from pronk.engine.sequence import HIDDEN_LANE, TokenSequence
from pronk.errors import NumericError, OptionError
from pronk.jit import address_of
from pronk.text.stops import StopFilter
from pronk.text.tokenizer import Tokenizer


class Generation(TokenSequence):
    """All its state follows from the job and the deltas posted so far, so it can be rebuilt here or elsewhere."""

    def __init__(self, job: Job, index: int, tokenizer: Tokenizer, vocab_size: int) -> None:
        super().__init__(job.prompt.copy(), job.adapter, job.cache_salt)
        self.job, self.index, self.progress = job, index, job.progress[index]
        self.max_length = len(job.prompt) + job.max_tokens
        self.rules = Rules(job.sampling, vocab_size, job.prompt, masked=job.matcher is not None)
        self.random_state = job.random_states[index]
        self.finish_reason: FinishReason | None = None
        self.forced: deque[int] = deque()  # decided by the constraint, and waiting for their log-probabilities
        self.draft: list[int] = []  # guessed tokens in this step's chunk that are still to be checked
        self.row = 0  # of this step's result, from which the next token comes
        self._matcher = job.matcher.copy() if job.matcher else None
        self._unmasked = False  # the draw under way has ignored the constraint
        self._decoder = tokenizer.stream(after=job.prompt, verbatim=job.matcher is not None)
        self._stop_filter = StopFilter(job.stops) if job.stops else None
        self._stop: str | int | None = None
        self._text, self._logprobs = "", list[TokenLogprob]()
        self._n_posted = len(job.prompt)

        earlier = [delta for delta in job.deltas if delta.index == index]
        if job.resume:
            self._replay(job.resume.tokens, job.resume.random_state)
        for delta in earlier:
            self._replay(delta.tokens, delta.random_state)
        self.reading = index == 0 and not earlier and (job.reader is not None or job.prompt_logprobs is not None)
        self.usual_lane = self.lane = HIDDEN_LANE if job.reader and job.reader.hidden else None
        adjusts = self.rules.penalises or job.sampling.logit_bias or job.matcher or job.logits_function
        self.cut = None if adjusts or job.logprobs is not None else self.rules.cut
        self._forces_at_once = job.logprobs is None and not self.reading
        if self._matcher:
            self._follow_constraint()
        self.first_output = (job.reader.first if job.reader else 0) if self.reading else len(self.tokens) - 1

    def read(self, position: int, rows: NDArray[np.float32], sampler: Sampler) -> None:
        """Take the rows of prompt positions from `position` on."""
        job = self.job
        rows = rows[: len(job.prompt) - position]
        if job.reader:
            if not np.isfinite(rows.max()):
                raise self._not_finite()
            job.reader.read(position, rows)
        if job.prompt_logprobs is not None:
            following = job.prompt[position + 1 : position + 1 + len(rows)]
            first, stride = address_of(rows), rows.strides[0]
            scores = sampler.score([(first + n * stride, id_, job.prompt_logprobs) for n, id_ in enumerate(following)])
            job.prompt_scores[position + 1 :] = map(self._checked, scores)
        self.first_output = position + len(rows)
        if self.first_output == len(job.prompt):
            self.reading, self.first_output = False, len(self.tokens) - 1

    def prepare(self, rows: NDArray[np.float32], address: int) -> tuple[int, int, int]:
        """The sampler's entry for the next token. `address` is that of `rows[self.row]`."""
        rules = self.rules
        # A mask is costly, and needless when the model would keep to the constraint anyway.
        self._unmasked = self._matcher is not None and (rules.try_unmasked() or bool(self.forced))
        if self._matcher and not self._unmasked:
            rules.mask(self._matcher.fill_mask)
        if self.forced:
            return address, rules.address, 0  # the draw is only a check for NaN, and uses no random number
        if function := self.job.logits_function:
            self._own_logits = logits = rows[self.row].copy()
            if (changed := function(self.tokens.copy(), logits)) is not None:
                if (changed := np.asarray(changed)).shape != logits.shape or changed.dtype.kind not in "fiu":
                    message = f"logits_function returned {changed.dtype} {changed.shape}, not floats {logits.shape}"
                    raise OptionError(message, "logits_function")
                logits[:] = changed
            address = address_of(logits)
        if rules.greedy:
            return address, rules.address, 0
        coin, self.random_state = toss(self.random_state)
        return address, rules.address, coin

    def choose(self, drawn: int, entry: tuple[int, int, int], sampler: Sampler) -> int:
        """The next token, given what the sampler made of the entry from `prepare`."""
        if self._unmasked and not self.forced:
            assert self._matcher
            if drawn == NEEDS_MASK or (drawn >= 0 and not self._matcher.allows(drawn)):
                self.rules.mask(self._matcher.fill_mask)
                (drawn,) = sampler.draw([entry])
        if drawn == NOT_FINITE:
            raise self._not_finite()
        if self.forced:
            return self.forced.popleft()
        if drawn < 0:
            raise OptionError("no token is left to choose: the constraint, logit_bias or logits_function bans them all")
        return drawn

    def accept(self, token: int, score: TokenLogprob | None) -> None:
        if score:
            self._logprobs.append(self._checked(score))
        if token in self.job.end_ids:
            self.finish_reason, self._stop = "stop", token
            return
        self._append(token)
        if self._matcher:
            self._follow_constraint()

    def check_draft(self) -> bool:
        """Keep the draft's tokens that proved right. True if all new tokens did, so the next row is valid too."""
        tokens, draft = self.tokens, self.draft
        while draft and self.n_computed < len(tokens) and draft[0] == tokens[self.n_computed]:
            del draft[0]
            self.n_computed += 1
            self.row += 1
        return self.n_computed == len(tokens) and not self.finish_reason

    def post(self) -> int:
        """Hand over what is new, and return the number of tokens in it."""
        tokens = self.tokens[self._n_posted :]
        if not self.generating:
            self.generating = True
            self.progress.first_token_at = self.progress.first_token_at or time.perf_counter()
        if self.finish_reason:
            self._flush_text()
            self.progress.finished_at = time.perf_counter()
        delta = Delta(self.index, self._text, tokens, self.random_state, None, self.finish_reason, self._stop)
        if self.job.logprobs is not None:
            delta.logprobs, self._logprobs = self._logprobs, []
        self._text, self._n_posted, self.first_output = "", len(self.tokens), len(self.tokens) - 1
        self.job.post(delta)
        return len(tokens)

    def _replay(self, tokens: Iterable[int], random_state: int) -> None:
        for token in tokens:
            self._append(token)
        self._text, self._n_posted, self.random_state = "", len(self.tokens), random_state

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        if self.rules.penalises:
            self.rules.see(token)
        if self._matcher:
            self._matcher.consume(token)
        if len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        self._write(self._decoder.push(token, special=token in self.job.shown_ids))

    def _write(self, text: str) -> None:
        if self._stop_filter is not None:
            text = self._stop_filter.push(text)
            if self._stop_filter.matched is not None:
                self.finish_reason, self._stop = "stop", self._stop_filter.matched
        self._text += text

    def _flush_text(self) -> None:
        if not isinstance(self._stop, str):
            self._write(self._decoder.flush())
        if self._stop_filter is not None and self._stop_filter.matched is None:
            self._text += self._stop_filter.flush()

    def _follow_constraint(self) -> None:
        """Take the text that the constraint forces, and end the reply if it allows no more."""
        assert self._matcher
        while not self.forced and not self.finish_reason and (forced := self._matcher.forced_tokens()):
            self.forced.extend(forced)
            while self._forces_at_once and self.forced and not self.finish_reason and self._has_room_for_forced():
                self._append(self.forced.popleft())
        if self._matcher.finished:
            self.finish_reason = "stop"

    def _has_room_for_forced(self) -> bool:
        return len(self.tokens) < self.max_length and self.forced[0] not in self.job.end_ids

    def _checked(self, score: TokenLogprob) -> TokenLogprob:
        if math.isnan(score.logprob):
            raise self._not_finite()
        return score

    def _not_finite(self) -> NumericError:
        source = "the model or logits_function" if self.job.logits_function else "the model"
        return NumericError(f"{source} gave NaN or infinity after {self.n_computed} tokens")
