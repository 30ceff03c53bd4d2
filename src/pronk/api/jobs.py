"""Check a request, in the caller's thread and before it is queued, and make the engine's job of it."""

import hashlib
import operator
import os
import reprlib
from collections.abc import Iterable, Mapping
from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np

from pronk.engine.constraints import Constraint, ConstraintCompiler
from pronk.engine.job import Job
from pronk.engine.kv_cache import longest_sequence
from pronk.engine.request import Options, Prompt, Request, Resume
from pronk.engine.sampling.random import first_state
from pronk.engine.sampling.sampler import Sampling
from pronk.errors import ContextError, OptionError
from pronk.model.runner import RunnerSpec
from pronk.text.stops import StopFilter
from pronk.text.tokenizer import Tokenizer

# For a model whose files do not say how to draw. If they give any such setting, none of these applies.
COOL_SAMPLING = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.05}

MAX_SAMPLES = 1024
MAX_TOP_LOGPROBS = 100
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}


class JobMaker:
    def __init__(
        self, spec: RunnerSpec, tokenizer: Tokenizer, end_ids: frozenset[int], sampling: Mapping[str, float]
    ) -> None:
        self.spec, self._tokenizer, self.end_ids = spec, tokenizer, end_ids
        self.longest = longest_sequence(spec)
        self._constraints = ConstraintCompiler(tokenizer, spec.vocab_size, end_ids)
        self.defaults: Mapping[str, float] = dict(
            sampling if sampling.keys() - {"repetition_penalty"} else {**COOL_SAMPLING, **sampling}
        )

    def make(self, request: Request) -> Job:
        check_request(request)
        for unknown in request.options.keys() - Options.__optional_keys__:
            raise OptionError(f"there is no option {unknown!r}", unknown)
        options: dict[str, Any] = {name: value for name, value in request.options.items() if value is not None}
        prompt, stops = self.prompt_ids(request.prompt), read_stops(options.get("stop", ()))
        n = whole(request.n, "n", 1, 1 if request.resume is not None else MAX_SAMPLES)
        seed = (
            whole(options["seed"], "seed", -(2**63), 2**64 - 1) if "seed" in options else int.from_bytes(os.urandom(8))
        )
        constraint, function = options.get("constraint"), options.get("logits_function")
        if constraint is not None and not isinstance(constraint, Constraint):
            raise OptionError("constraint must be a Regex, JsonSchema, Choice or Grammar", "constraint")
        if not isinstance(options.get("ignore_eos", False), Integral | np.bool_):
            raise OptionError("ignore_eos must be True or False", "ignore_eos")
        if constraint and options.get("ignore_eos"):
            raise OptionError("ignore_eos cannot go with a constraint, which decides where the text ends", "ignore_eos")
        if function is not None and not callable(function):
            raise OptionError("logits_function must be callable", "logits_function")
        max_tokens, shown = self._max_tokens(len(prompt), options.get("max_tokens")), request.show_special
        stop_ids = frozenset(self._ids(options.get("stop_token_ids", ()), "stop_token_ids"))
        spelled = (self._tokenizer.specials.ids.get(stop) for stop in stops)
        logprobs, prompt_logprobs = (
            whole(options[name], name, 0, MAX_TOP_LOGPROBS) if name in options else None
            for name in ("logprobs", "prompt_logprobs")
        )
        return Job(
            prompt,
            max_tokens=max_tokens,
            random_states=tuple(first_state(seed, sample) for sample in range(n)),
            sampling=self._sampling({**self.defaults, **options}),
            stops=stops,
            end_ids=stop_ids if options.get("ignore_eos") else stop_ids | self.end_ids,
            shown_ids=frozenset(
                [*self._ids(shown, "show_special"), *(token for token in spelled if token is not None)]
            ),
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            constraint=constraint,
            matcher=self._constraints.start(constraint) if constraint else None,
            logits_function=function,
            cache_salt=_salt(options.get("cache_salt", "")),
            resume=None if request.resume is None else self._resume(request.resume, max_tokens),
        )

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """Text gets the start token if the model wants one; ids are taken as they are."""
        context, tokenizer = self.spec.context, self._tokenizer
        if isinstance(prompt, str):
            prompt = encode_prompt(tokenizer, prompt, context)
        ids = self._ids(prompt, "prompt")
        if not ids:
            raise OptionError("the prompt is empty", "prompt")
        if len(ids) > context:
            raise ContextError(f"the prompt has {len(ids):,} tokens, but the context is {context:,}", "prompt")
        self._check_cache(len(ids))
        return ids

    def _max_tokens(self, n_prompt: int, wanted: object) -> int:
        if wanted is None:
            return max(1, self.longest - n_prompt)
        # The last token is never fed, so it needs no position.
        count = min(whole(wanted, "max_tokens", 0, inf), self.spec.context + 1 - n_prompt)
        self._check_cache(n_prompt + count - 1)
        return count

    def _resume(self, given: Resume, max_tokens: int) -> Resume:
        if not isinstance(given, Resume):
            raise OptionError(f"resume must be a Resume, not {type(given).__name__}", "resume")
        tokens = self._ids(given.tokens, "resume")
        if tokens and len(tokens) >= max_tokens:
            raise OptionError(f"resume has {len(tokens):,} tokens, but the reply ends at {max_tokens:,}", "resume")
        return Resume(tokens, whole(given.random_state, "resume", 1, 2**64 - 1))

    def _check_cache(self, n_positions: int) -> None:
        if n_positions > self.longest:
            cause = f"the request needs {n_positions:,} tokens of KV cache, but there is room for {self.longest:,}"
            raise ContextError(f"{cause}; load the model with more cache_tokens", "max_tokens")

    def _sampling(self, options: Mapping[str, Any]) -> Sampling:
        settings: dict[str, Any] = {n: _real(options[n], n, *bounds) for n, bounds in _RANGES.items() if n in options}
        biases = options.get("logit_bias", {})
        if not isinstance(biases, Mapping):
            raise OptionError("logit_bias must map token ids to numbers", "logit_bias")
        amounts = map(_bias, biases.values())
        top_k = whole(options.get("top_k", 0), "top_k", -1, inf)
        by_token = dict(zip(self._ids(biases, "logit_bias"), amounts, strict=True))
        return Sampling(**settings, top_k=max(top_k, 0), logit_bias=by_token)

    def _ids(self, given: Iterable[Any], option: str) -> list[int]:
        try:
            ids = list(map(operator.index, None if isinstance(given, bytes) else given))  # type: ignore[arg-type]
        except TypeError:
            kind = "be text or" if option == "prompt" else "hold"
            raise OptionError(f"{option} must {kind} token ids, not {reprlib.repr(given)}", option) from None
        vocab_size = self.spec.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
            wrong = next(token for token in ids if not 0 <= token < vocab_size)
            raise OptionError(
                f"{option}: token id {reprlib.repr(wrong)} is outside the vocabulary of {vocab_size:,}", option
            )
        return ids


def check_request(request: object) -> None:
    if not isinstance(request, Request):
        raise OptionError(f"submit takes a Request, not {type(request).__name__}", "request")
    if not isinstance(request.options, dict):
        raise OptionError(f"a request's options must be a dict, not {type(request.options).__name__}", "options")


def encode_prompt(tokenizer: Tokenizer, text: str, limit: int | None = None) -> list[int]:
    """With one start token, if the model wants one or there is nothing else."""
    ids = tokenizer.encode(text, limit=limit)
    start = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    return [start, *ids] if start is not None and (tokenizer.adds_bos or not ids) and ids[:1] != [start] else ids


def whole(value: Any, option: str, least: float, most: float) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == inf else f"from {least} to {most}"
        raise OptionError(f"{option} must be a whole number {bounds}, not {reprlib.repr(value)}", option)
    return int(value)


def _real(value: Any, option: str, least: float, most: float) -> float:
    if not (isinstance(value, Real) and value >= least and value <= most):  # type: ignore[operator]
        raise OptionError(f"{option} must be a number from {least:g} to {most:g}, not {reprlib.repr(value)}", option)
    return float(value)


def _bias(value: object) -> float:
    return -inf if isinstance(value, Real) and value == -inf else _real(value, "logit_bias", -1e9, 1e9)


def _salt(text: object) -> bytes:
    """Longer than a page's digest, so that no salt can pass for another's prefix."""
    if not isinstance(text, str):
        raise OptionError(f"cache_salt must be text, not {type(text).__name__}", "cache_salt")
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest() if text else b""


def read_stops(given: object) -> tuple[str, ...]:
    stops = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not all(isinstance(stop, str) for stop in stops):
        raise OptionError(f"stop must be text or a list of texts, not {reprlib.repr(given)}", "stop")
    stops = tuple(filter(None, stops))
    StopFilter(stops)  # refuses too many
    return stops
