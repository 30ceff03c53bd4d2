"""Turns constraints into matchers for one model, and remembers the recent ones."""

from collections.abc import Iterable
from typing import Any

from pronk.engine.constraints.kinds import Constraint
from pronk.engine.constraints.matcher import Matcher


class ConstraintCompiler:
    def __init__(self, tokenizer: Any, vocab_size: int, end_ids: Iterable[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, sorted(end_ids)

    def start(self, constraint: Constraint) -> Matcher:
        raise NotImplementedError
