"""The way into llguidance: its view of a tokenizer, its limits, and its errors as one line."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from pronk.engine.constraints.lark import STACK_BYTES, GrammarError, prepare
from pronk.text.vocabulary import Prefix, piece_bytes

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from pronk.text.tokenizer import Tokenizer

_stack_lock = threading.Lock()
# Sets of tokens that a mask can take whole within a JSON string. Each costs a third of a trie to build, so these are
# just two of llguidance's four.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]+']
_PLAINER = {
    r"^failed to compile JSON schema: ": "",
    r"Unimplemented keys: \[(.*?)\]": r"these keywords cannot be enforced: \1",
    r"oneOf constraints are not supported.*": "oneOf is enforced only if its branches exclude each other; use anyOf",
    r"patternProperty regexes": "the patternProperties",
    r"Resource ('.*?') is not present.*": r"the $ref \1 is outside the schema, and nothing is fetched",
    r"; following special tokens.*": "",
    r"\(in regex\): regex parse error:.* error: ": "- ",
    r"^panic: ": "llguidance failed on it: ",
    r"^lexer error$": "unexpected character",
    r"^NoExtensionBias": "no text can match",
    r"^(fuel exhausted|initial lexer configuration|lexer error: too many|Too many items).*": r"too complex (\g<0>)",
    r" ?<non-verbose/>": "",
}


class _Vocabulary:
    """What llguidance's TokenizerWrapper asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int, end_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        known = min(vocab_size, tokenizer.vocab_size)
        self.tokens = [
            *map(partial(piece_bytes, tokenizer.vocabulary), range(known)),
            *[b""] * (vocab_size - known),
        ]  # b"" is never allowed
        self.special_token_ids = sorted({*tokenizer.special_ids, *end_ids})
        self.eos_token_id = end_ids[0]
        self._special = frozenset(self.special_token_ids)
        self._ordinary: dict[bytes, int] = {}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly `data`, in the middle of a text: so with no dummy space in front."""
        ids = self._tokenizer.encode_parts(self._tokenizer.split(data.decode(), special=False), Prefix.NEVER)
        usable = self._special.isdisjoint(ids) and max(ids, default=0) < len(self.tokens)
        return ids if usable and b"".join(self.tokens[token] for token in ids) == data else self._spell(data)

    def _spell(self, data: bytes) -> list[int]:
        """Longest pieces first, for text that the tokenizer would normalize. Stops at a byte that it lacks."""
        if not self._ordinary:
            self._ordinary = {piece: token for token, piece in enumerate(self.tokens) if token not in self._special}
        ids, start = [], 0
        while start < len(data):
            pieces = (data[start : start + length] for length in range(16, 0, -1))
            if not (piece := next(filter(self._ordinary.__contains__, pieces), None)):
                break
            ids.append(self._ordinary[piece])
            start += len(piece)
        return ids


def token_trie(tokenizer: "Tokenizer", vocab_size: int, end_ids: list[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    vocabulary = TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, end_ids))
    return LLTokenizer(vocabulary, eos_token=end_ids, slices=_SLICES)


def compile_lark(trie: "LLTokenizer", text: str) -> "LLMatcher":
    """A parser at the start of a grammar. Raises GrammarError."""
    from llguidance import LLMatcher, LLParserLimits

    # Bare text that starts with a brace would be read as llguidance's own format, which `prepare` cannot vouch for.
    grammar = json.dumps({"grammars": [{"lark_grammar": prepare(text)}]})
    # The default number of items is too few for a mask over a large vocabulary where a grammar goes letter by letter.
    limits = LLParserLimits(verbose_errors=False, step_max_items=500_000, max_items_in_row=10_000)
    with ThreadPoolExecutor(1) as pool:
        with _stack_lock:
            usual = threading.stack_size(STACK_BYTES)
            try:
                compiled = pool.submit(LLMatcher, trie, grammar, log_level=0, limits=limits)
            finally:
                threading.stack_size(usual)
        return sound(compiled.result())


def sound(parser: "LLMatcher") -> "LLMatcher":
    """`parser`, unless it has failed. Raises GrammarError."""
    if not parser.is_error():
        return parser
    message = re.split(r"\n *\d+ \| |\n *while processing|\n<backtrace>", parser.get_error(), maxsplit=1)[0]
    place = re.match(r"(?:at )?(\d+)\(\d+\): ", message)
    cause = " ".join(message[place.end() if place else 0 :].split())
    if len(cause) > 400:
        cause = f"{cause[:150]}...{cause[-150:]}"
    for pattern, plainer in _PLAINER.items():
        cause = re.sub(pattern, plainer, cause)
    raise GrammarError(cause, int(place[1]) if place else None)
