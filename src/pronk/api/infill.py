"""Fill in the middle, for code models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from pronk.engine.request import Options, Request
from pronk.errors import OptionError
from pronk.text.infill import Infill

if TYPE_CHECKING:
    from pronk.engine.handle import Handle
    from pronk.engine.results import Completion
    from pronk.text.tokenizer import Tokenizer


def infill_request(
    tokenizer: Tokenizer,
    context: int,
    prefix: str,
    suffix: str,
    options: Options,
    *,
    middle: str = "",
    files: Sequence[tuple[str, str]] = (),
    leave: int | None = None,
) -> Request:
    """`middle` is what has been typed so far. To `leave` that many tokens free, text far from the gap is dropped."""
    for name, text in (("prefix", prefix), ("suffix", suffix)):
        if not isinstance(text, str):
            raise OptionError(f"{name} must be text, not {type(text).__name__}", name)
    if not isinstance(files, list | tuple) or not all(map(_is_file, files)):
        raise OptionError("files must be a list of (name, text) pairs", "files")
    infill, limit = Infill(tokenizer), None if leave is None else context - leave
    prompt = infill.encode(prefix, suffix, middle=middle, files=files, limit=limit)
    return Request(prompt, options | {"stop_token_ids": [*(options.get("stop_token_ids") or ()), *infill.end_ids]})


def _is_file(pair: object) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], str)


class InfillMethods(ABC):
    """The part of `Model` that fills in the middle."""

    tokenizer: Tokenizer

    @property
    @abstractmethod
    def longest_sequence(self) -> int: ...

    @abstractmethod
    def submit(self, request: Request) -> Handle: ...

    def infill(
        self, prefix: str, suffix: str, *, files: Sequence[tuple[str, str]] = (), **options: Unpack[Options]
    ) -> Completion:
        """The text between `prefix` and `suffix`. `files` are (name, text) pairs that the model sees first."""
        with self.submit(
            infill_request(self.tokenizer, self.longest_sequence, prefix, suffix, options, files=files)
        ) as handle:
            return handle.results()[0]
