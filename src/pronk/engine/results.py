"""What comes back from a request."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from pronk.engine.constraints import Constraint

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(slots=True)
class TokenLogprob:
    """By the model's own distribution: before temperature, penalties, biases and constraints."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass(slots=True)
class Delta:
    """What one step added to sample number `index`. Text may trail its tokens, while it could begin a stop string."""

    index: int
    text: str
    tokens: list[int]
    random_state: int  # with the tokens so far, all that `Resume` needs
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None
    stop: str | int | None = None


@dataclass(frozen=True)
class Timings:
    queue_seconds: float  # until the first step
    prompt_seconds: float  # from there to the first token
    generate_seconds: float  # from the first token to the last


@dataclass
class Completion:
    """The new text and ids only. A token that ends the reply is in `stop`, and not in `tokens`."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stop: str | int | None  # the stop string or the token that ended it
    n_prompt_tokens: int
    n_cached_tokens: int  # those of the prompt that the prefix cache supplied
    timings: Timings = field(compare=False)
    logprobs: list[TokenLogprob] | None = None  # for each of `tokens`, then for the token that ended the reply
    prompt_logprobs: list[TokenLogprob | None] | None = None  # nothing predicts the first token, so it has None
    constraint: Constraint | None = field(default=None, repr=False, compare=False)

    @cached_property
    def parsed(self) -> Any:
        """The text as its constraint reads it; None if there was none, or the text was cut short."""
        whole = self.finish_reason == "stop" and not isinstance(self.stop, str)
        return self.constraint.parse(self.text) if self.constraint is not None and whole else None


@dataclass
class Stats:
    """The load at this moment, then totals since the model was loaded. Each of a request's samples counts as one."""

    queued: int = 0
    running: int = 0
    pages_in_use: int = 0
    pages_cached: int = 0  # free, but holding a prefix that may be asked for again
    pages_total: int = 0
    requests: int = 0
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    queueing_seconds: float = 0.0  # handing steps to a device that computes apart from Python
    computing_seconds: float = 0.0
