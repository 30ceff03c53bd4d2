"""Turns constraints into matchers for one model, and remembers the recent ones."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pronk.engine.constraints import native
from pronk.engine.constraints.kinds import Constraint, Grammar
from pronk.engine.constraints.lark import GrammarError
from pronk.engine.constraints.matcher import Matcher
from pronk.engine.constraints.text import refusal

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from pronk.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 32
MAX_FORCED_BYTES = 50_000


class ConstraintCompiler:
    """Safe to share between threads. `vocab_size` is the model's, which may be padded past the tokenizer's."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int, end_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = sorted(token for token in end_ids if token < vocab_size)
        self._trie: LLTokenizer | None = None
        self._compiled: OrderedDict[tuple[str, ...], LLMatcher] = OrderedDict()
        self._lock = threading.Lock()

    def start(self, constraint: Constraint) -> Matcher:
        """A new matcher at the start of the output. Raises OptionError if the constraint cannot be enforced."""
        if not isinstance(constraint, Constraint):
            raise refusal(f"a constraint is a Regex, Choice, JsonSchema or Grammar, not {type(constraint).__name__}")
        if not self._end_ids:
            raise refusal("a constraint needs a model that has an end token")
        key = constraint.key
        with self._lock:
            if self._trie is None:
                self._trie = native.token_trie(self._tokenizer, self._vocab_size, self._end_ids)
            parser = self._compiled.get(key)
        parser = parser or _compile(self._trie, constraint)  # unlocked, so that a large grammar delays no other
        with self._lock:
            self._compiled[key] = parser
            self._compiled.move_to_end(key)
            if len(self._compiled) > CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
            return Matcher(parser.deep_copy(), 4 * -(-self._vocab_size // 32))


def _compile(trie: "LLTokenizer", constraint: Constraint) -> "LLMatcher":
    try:
        parser = native.compile_lark(trie, constraint.to_lark())
        if len(parser.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise GrammarError(f"it starts with more than {MAX_FORCED_BYTES:,} bytes of fixed text, or never ends")
        parser.compute_bitmask()  # finds a grammar that matches nothing
        return native.sound(parser)
    except GrammarError as error:
        has_lines = error.line and isinstance(constraint, Grammar) and constraint.syntax == "lark"
        place = f"line {error.line} of the grammar" if has_lines else f"the {constraint.key[0]} is refused"
        raise refusal(f"{place}: {error}") from None
