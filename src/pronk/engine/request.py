"""What a caller asks for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias, TypedDict

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from pronk.engine.constraints import Constraint

Prompt: TypeAlias = str | Sequence[int]
AdapterChoice: TypeAlias = str | Sequence[str] | Mapping[str, float] | None
LogitsFunction: TypeAlias = Callable[[list[int], "NDArray[np.float32]"], "NDArray[np.float32] | None"]


class Options(TypedDict, total=False):
    """The keyword arguments of everything that generates. None means the default."""

    max_tokens: int | None  # new tokens; by default, until the reply ends or the context is full
    temperature: float | None  # 0 always takes the likeliest token
    top_k: int | None  # 0 keeps all
    top_p: float | None  # 1 keeps all
    min_p: float | None  # keeps tokens at least this share as likely as the best
    repetition_penalty: float | None  # divides the logits of tokens in the prompt or the reply
    presence_penalty: float | None  # subtracted from tokens in the reply
    frequency_penalty: float | None  # subtracted once for each time that a token is in the reply
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None  # ends the text just before any of these
    stop_token_ids: Collection[int] | None
    ignore_eos: bool | None
    logprobs: int | None  # report each new token's log-probability, with this many of the likeliest tokens
    prompt_logprobs: int | None  # the same for the prompt
    constraint: Constraint | None
    adapter: AdapterChoice  # a loaded LoRA adapter's name; or several, perhaps each with a weight
    cache_salt: str | None  # requests share cached prompts only with those of the same salt
    logits_function: LogitsFunction | None  # given all ids so far and the logits; changes them, or returns others


@dataclass(frozen=True)
class Resume:
    """How far a sample got: the tokens of its deltas so far, and the last one's `random_state`."""

    tokens: Sequence[int]
    random_state: int


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    options: Options = field(default_factory=Options)
    n: int = 1  # samples, which share the prompt's pages
    show_special: Collection[int] = ()  # special tokens to spell out in the text, which others never enter
    resume: Resume | None = None  # carry on an earlier run of this request; only what is new comes back
