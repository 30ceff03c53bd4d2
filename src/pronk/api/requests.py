"""From a caller's request to a job. Every mistake is found here, before anything is queued."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from math import inf
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from pronk.engine.job import Job
from pronk.engine.kv_cache import longest_sequence
from pronk.engine.request import Options, Prompt, Request, Resume
from pronk.engine.sampling.random import first_state
from pronk.engine.sampling.sampler import Sampling
from pronk.errors import ContextError, OptionError
from pronk.model.runner import RunnerSpec
from pronk.text.stops import StopFilter
from pronk.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pronk.engine.constraints import ConstraintCompiler

COOL_SAMPLING = {"temperature": 0.7, "top_p": 0.9}  # for a model whose files say nothing
MAX_SAMPLES = 1024
MAX_LOGPROBS = 1024

_LARGEST = 1e6  # of a temperature, penalty or bias: far past any use, and far from overflow
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, inf),
    "temperature": (float, 0, _LARGEST),
    "top_k": (int, 0, inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 1 / _LARGEST, _LARGEST),
    "presence_penalty": (float, -_LARGEST, _LARGEST),
    "frequency_penalty": (float, -_LARGEST, _LARGEST),
    "seed": (int, -inf, inf),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS),
}


def prompt_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Text gets the BOS that the model asks for, unless it spells one. No text at all is BOS alone."""
    ids, bos = tokenizer.encode(text), tokenizer.bos_id
    return [bos, *ids] if bos is not None and (tokenizer.adds_bos or not ids) and ids[:1] != [bos] else ids


def checked_number(value: Any, option: str, kind: type, least: float, most: float) -> Any:
    if isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool) and least <= value <= most:  # type: ignore[operator]
        return kind(value)
    bounds = "" if least == -inf else f", {least:g} or more" if most == inf else f" from {least:g} to {most:,.0f}"
    wanted = "a whole number" if kind is int else "a number"
    raise OptionError(f"{option} must be {wanted}{bounds}, not {reprlib.repr(value)}", option)


class RequestChecker:
    def __init__(
        self, spec: RunnerSpec, tokenizer: Tokenizer, end_ids: frozenset[int], sampling: Mapping[str, float]
    ) -> None:
        self._spec, self._tokenizer, self._end_ids = spec, tokenizer, end_ids
        self.longest = longest_sequence(spec)
        self.defaults = dict(sampling) if sampling.keys() - {"repetition_penalty"} else COOL_SAMPLING | dict(sampling)

    def job(self, request: Request) -> Job:
        given: dict[str, Any] = self.defaults | self.options(request.options)
        prompt = self.prompt(request.prompt)
        n = checked_number(request.n, "n", int, 1, MAX_SAMPLES)
        max_tokens = self._max_tokens(len(prompt), given.get("max_tokens"))
        seed = given["seed"] if "seed" in given else int.from_bytes(os.urandom(8))
        stops, constraint = given.get("stop", ()), given.get("constraint")
        # A constraint allows an end token only where its match is complete, and nothing may follow that.
        end_ids = frozenset() if given.get("ignore_eos") and constraint is None else self._end_ids
        spelled_stops = self._tokenizer.special_ids.intersection(self._tokenizer.token_ids(stops))
        return Job(
            prompt=prompt,
            max_tokens=max_tokens,
            random_states=tuple(first_state(seed, sample) for sample in range(n)),
            sampling=Sampling(**{name: given[name] for name in given.keys() & Sampling.__dataclass_fields__}),
            stops=stops,
            end_ids=end_ids.union(given.get("stop_token_ids", ())),
            shown_ids=spelled_stops.union(self._ids(request.show_special, "show_special")),
            logprobs=given.get("logprobs"),
            prompt_logprobs=given.get("prompt_logprobs"),
            constraint=constraint,
            matcher=None if constraint is None else self._constraints.start(constraint),
            logits_function=given.get("logits_function"),
            adapter=request.adapter,
            resume=request.resume and self._resume(request.resume, n, max_tokens),
        )

    def options(self, options: Options) -> dict[str, Any]:
        """Those that are set, as plain values that no longer share anything with the caller's."""
        for unknown in options.keys() - Options.__optional_keys__:
            raise OptionError(f"there is no option {unknown!r}", unknown)
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & _NUMBERS:
            given[name] = checked_number(given[name], name, *_NUMBERS[name])
        if "stop" in given:
            given["stop"] = _stops(given["stop"])
        if "stop_token_ids" in given:
            given["stop_token_ids"] = self._ids(given["stop_token_ids"], "stop_token_ids")
        if "logit_bias" in given:
            given["logit_bias"] = self._biases(given["logit_bias"])
        if given.get("ignore_eos", False) not in (True, False):
            raise OptionError(f"ignore_eos must be True or False, not {reprlib.repr(given['ignore_eos'])}", "ignore_eos")
        if "logits_function" in given and not callable(given["logits_function"]):
            raise OptionError("logits_function must be a function of the token ids and the logits", "logits_function")
        return given

    def prompt(self, prompt: Prompt) -> list[int]:
        ids = self._ids(prompt_ids(self._tokenizer, prompt) if isinstance(prompt, str) else prompt, "prompt")
        if not (ids := ids or prompt_ids(self._tokenizer, "")):
            raise OptionError("the prompt is empty, and the model has no BOS token to start from", "prompt")
        if len(ids) > self.longest:
            raise self._too_long(f"the prompt has {len(ids):,} tokens")
        return ids

    @cached_property
    def _constraints(self) -> ConstraintCompiler:
        from pronk.engine.constraints import ConstraintCompiler

        return ConstraintCompiler(self._tokenizer, self._spec.vocab_size, self._end_ids)

    def _max_tokens(self, n_prompt: int, asked: int | None) -> int:
        room = self.longest - n_prompt
        if asked is not None and asked <= room + 1:  # the last token is never fed back, so it needs no position
            return asked
        if not room:
            raise self._too_long(f"the prompt has {n_prompt:,} tokens and leaves no room for a reply")
        return room

    def _too_long(self, cause: str) -> ContextError:
        limit = "context" if self.longest == self._spec.context else "KV cache"
        return ContextError(f"{cause}: the {limit} holds {self.longest:,}", "prompt")

    def _ids(self, values: Any, option: str) -> list[int]:
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            wanted = "text or a list of token ids" if option == "prompt" else "a list of token ids"
            raise OptionError(f"{option} must be {wanted}, not {reprlib.repr(values)}", option)
        ids = list(values)
        for kind in set(map(type, ids)) - {int}:
            if kind is bool or not issubclass(kind, Integral):
                raise OptionError(f"{option}: a token id must be a whole number, not a {kind.__name__}", option)
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self._spec.vocab_size:
                cause = f"token id {token} is outside the vocabulary (0 to {self._spec.vocab_size - 1})"
                raise OptionError(f"{option}: {cause}", option)
        return list(map(int, ids))

    def _biases(self, biases: object) -> dict[int, float]:
        if not isinstance(biases, Mapping):
            raise OptionError(f"logit_bias must map token ids to numbers, not {reprlib.repr(biases)}", "logit_bias")
        return {
            token: -inf if bias == -inf else checked_number(bias, "logit_bias", float, -_LARGEST, _LARGEST)
            for token, bias in zip(self._ids(biases, "logit_bias"), biases.values(), strict=True)
        }

    def _resume(self, resume: Resume, n: int, max_tokens: int) -> Resume:
        tokens = self._ids(resume.tokens, "resume")
        if n != 1 or len(tokens) > max_tokens:
            raise OptionError("resume carries on a single sample, with no more than max_tokens so far", "resume")
        return Resume(tokens, checked_number(resume.random_state, "resume", int, 1, (1 << 64) - 1))


def _stops(stop: object) -> tuple[str, ...]:
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(each, str) for each in stops):
        raise OptionError(f"stop must be a string or a list of strings, not {reprlib.repr(stop)}", "stop")
    StopFilter(stops)  # refuses too many
    return tuple(filter(None, stops))
