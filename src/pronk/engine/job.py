"""A checked request, and the mailbox through which the engine answers it."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pronk.engine.request import LogitsFunction, Resume
from pronk.engine.results import Delta, TokenLogprob
from pronk.engine.sampling.sampler import Sampling

if TYPE_CHECKING:
    from pronk.engine.constraints import Constraint, Matcher


@dataclass(frozen=True)
class RowReader:
    """Takes the prompt's rows from position `first` on, as `read(position, rows)`. They may start over."""

    read: Callable[[int, NDArray[np.float32]], None]
    first: int = 0
    hidden: bool = False  # hidden states instead of logits


@dataclass
class Progress:
    """Of one sample. The times are from `time.perf_counter`."""

    n_cached_tokens: int = 0
    started_at: float = 0.0
    first_token_at: float = 0.0
    finished_at: float = 0.0


@dataclass(eq=False)
class Job:
    prompt: list[int]
    max_tokens: int = 0
    random_states: tuple[int, ...] = (1,)  # one for each sample
    sampling: Sampling = field(default_factory=Sampling)
    stops: tuple[str, ...] = ()
    end_ids: frozenset[int] = frozenset()
    shown_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None
    matcher: Matcher | None = None  # at its start; each sample takes a copy
    logits_function: LogitsFunction | None = None
    adapter: Hashable = None
    cache_salt: bytes = b""
    resume: Resume | None = None
    reader: RowReader | None = None

    def __post_init__(self) -> None:
        self.submitted_at = time.perf_counter()
        # A token counts once its delta is here: after an interruption, each sample is rebuilt from these.
        self.deltas: list[Delta] = []
        self.prompt_scores: list[TokenLogprob | None] = [None]
        self.progress = [Progress() for _ in self.random_states]
        self.done = False
        self.error: Exception | None = None
        self.watchers: dict[Callable[[], object], float] = {}  # how to wake each, and how many deltas it has seen

    def post(self, delta: Delta) -> None:
        self.deltas.append(delta)
        if self.watchers:
            self.wake()

    def end(self, error: Exception | None = None) -> None:
        """Any thread may call this. The engine drops whatever is left of the job at its next step."""
        if not self.done:
            self.error = error
            self.done = True
        self.wake()

    def wake(self) -> None:
        for wake, n_seen in self.watchers.copy().items():
            if self.done or len(self.deltas) > n_seen:
                wake()
