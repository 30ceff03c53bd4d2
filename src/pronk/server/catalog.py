"""The models on offer, by name, and all that the server needs of one."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Protocol

from pronk.errors import OptionError

if TYPE_CHECKING:
    from pathlib import Path

    from numpy.typing import NDArray

    from pronk.engine.request import Request
    from pronk.engine.results import Completion, Delta, Stats, TokenLogprob
    from pronk.text.chat import ChatTemplate
    from pronk.text.tokenizer import Tokenizer

_STARTED = datetime.now(UTC).replace(microsecond=0)


class Submitted(Protocol):
    """The part of a `Handle` that the server uses."""

    @property
    def prompt(self) -> list[int]: ...
    @property
    def n_cached_tokens(self) -> int: ...
    @property
    def prompt_logprobs(self) -> list[TokenLogprob | None] | None: ...
    def __aiter__(self) -> AsyncIterator[Delta]: ...
    async def aresults(self) -> list[Completion]: ...
    def cancel(self) -> None: ...


class Servable(Protocol):
    """The part of a `Model` that the server uses. Its methods are called off the event loop, and may block."""

    @property
    def name(self) -> str: ...
    @property
    def longest_sequence(self) -> int: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def template(self) -> ChatTemplate | None: ...
    @property
    def adapters(self) -> Mapping[str, str]: ...
    def submit(self, request: Request) -> Submitted: ...
    def embed(self, prompts: Sequence[Sequence[int]], /, *, adapter: str | None = None) -> NDArray[Any]: ...
    def stats(self) -> Stats: ...
    def load_adapter(self, name: str, source: str | Path) -> None: ...
    def unload_adapter(self, name: str) -> None: ...


class NotFoundError(OptionError):
    """A request names something that the server does not have."""


@dataclass(frozen=True)
class Target:
    """What a request's `model` field comes to."""

    name: str
    model: Servable
    adapter: str | None = None

    def card(self) -> dict[str, Any]:
        """Its entry in the list of models, which the clients of OpenAI, vLLM and Anthropic all read."""
        name, length = self.name, self.model.longest_sequence
        openai = {"id": name, "object": "model", "created": int(_STARTED.timestamp()), "owned_by": "pronk"}
        vllm = {"root": name, "parent": self.model.name if self.adapter else None, "max_model_len": length}
        anthropic = {"type": "model", "display_name": name, "created_at": _STARTED.isoformat(), "lifecycle": "active"}
        return openai | vllm | anthropic | {"max_input_tokens": length}


class Catalog:
    """The first model also answers to no name, to "default", and to the `aliases`, which may hold wildcards."""

    def __init__(self, models: Sequence[Servable], aliases: Sequence[str] = ()) -> None:
        self.models, self._aliases = models, ("default", *aliases)
        for name, count in Counter(target.name for target in self).items():
            if count > 1:
                raise OptionError(f"two of the models and adapters are named {name!r}", "model")

    def __iter__(self) -> Iterator[Target]:
        for model in self.models:
            yield Target(model.name, model)
            yield from (Target(name, model, name) for name in model.adapters)

    def find(self, name: str | None) -> Target:
        for model in self.models:
            if name == model.name:
                return Target(model.name, model)
            if name and name in model.adapters:
                return Target(name, model, name)
        if not name or any(fnmatchcase(name, alias) for alias in self._aliases):
            return next(iter(self))
        known = reprlib.Repr()
        known.maxstring = 100
        names = known.repr([target.name for target in self])
        raise NotFoundError(f"there is no model named {known.repr(name)}; there are {names}", "model")
