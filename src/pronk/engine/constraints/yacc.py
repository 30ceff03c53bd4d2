"""Reads AICI's dialect of yacc, and writes the same language in Lark.

That yacc has one lexer for the whole grammar, whereas llguidance's looks only for the terminals that may come next.
Two things make up the difference. A terminal loses the texts that a preferred one matches, so keywords are reserved.
And a literal may not touch a character that would carry the lexer on, so `let x` is never written `letx`.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from pronk.engine.constraints.lark import GrammarError
from pronk.engine.constraints.native import compile_lark
from pronk.engine.constraints.text import lark_regex, lark_string, refusal, refusal_at, words

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_SYMBOLS = 10_000
MAX_LITERALS = 1_000
MAX_REGEXES = 100
_MAX_STEPS = 500_000

_WORD = re.compile(
    r"""(?P<space>\s+|//.*|/\*(?s:.*?)\*/)
      | (?P<terminal>".+?"|'.+?')
      | (?P<directive>%%|%[\w-]+)
      | (?P<head>[A-Za-z_][\w.]*+)(?:\s++|//.*+|/\*(?>(?s:.*?)\*/))*+:
      | (?P<name>[A-Za-z_][\w.]*)
      | (?P<mark>[|;])""",
    re.VERBOSE,
)
_ASCII = (1 << 128) - 1
_FREE = 0  # as a set of banned characters: anything may come next


@dataclass(frozen=True)
class Terminal:
    text: str
    is_regex: bool
    position: int = field(compare=False)

    @cached_property
    def lark(self) -> str:
        return lark_regex(self.text) if self.is_regex else lark_string(self.text)


Symbol = str | Terminal
Rules = dict[str, list[list[Symbol]]]


def to_lark(text: str) -> str:
    start, rules = _parse(text)
    skips = [symbols[0] for symbols in rules.pop("SKIP", []) if isinstance(symbols[0], Terminal)]
    used = [symbol for choices in rules.values() for symbols in choices for symbol in symbols]
    lexer = _Lexer(text, [*dict.fromkeys(symbol for symbol in used + skips if isinstance(symbol, Terminal))])
    return _Writer(rules, lexer, skips).write(start)


def _parse(text: str) -> tuple[str, Rules]:
    rules: Rules = {}
    mentions: dict[str, int] = {}
    start = rule = previous = ""
    sections = 0
    for count, word in enumerate(words(_WORD, text)):
        if count > MAX_SYMBOLS:
            raise refusal(f"the grammar has more than {MAX_SYMBOLS:,} symbols")
        match word.lastgroup, word[0]:
            case "directive", "%%":
                if (sections := sections + 1) == 2:
                    break
            case "directive", "%start" | "%empty":
                pass
            case "directive", directive:
                raise refusal_at(text, word.start(), f"{directive} is not supported; %start and %empty are")
            case "name", name if previous == "%start":
                mentions[start := name] = word.start()
            case "head", _ if rule:
                raise refusal_at(text, word.start(), f"expected a semicolon after the rule {rule}")
            case "head", _:
                rules.setdefault(rule := word["head"], []).append([])
            case _ if not rule:
                raise refusal_at(text, word.start(), f"expected a rule's name and a colon, not {word[0]}")
            case "terminal", quoted:
                is_regex = len(quoted) > 4 and quoted[1] == quoted[-2] == "/"
                rules[rule][-1].append(Terminal(quoted[2:-2] if is_regex else quoted[1:-1], is_regex, word.start()))
            case "name", name:
                rules[rule][-1].append(name)
                mentions.setdefault(name, word.start())
            case "mark", "|":
                rules[rule].append([])
            case "mark", ";":
                if rule == "SKIP" and any([*map(type, symbols)] != [Terminal] for symbols in rules[rule]):
                    raise refusal_at(text, word.start(), "each alternative of SKIP must be one terminal")
                rule = ""
        previous = word[0]
    if rule:
        raise refusal_at(text, len(text.rstrip()), f"expected a semicolon after the rule {rule}")
    for name, position in mentions.items():
        if name not in rules or name == "SKIP":
            raise refusal_at(text, position, f"{name} is not a rule that can be used")
    if not (start := start or next((name for name in rules if name != "SKIP"), "")):
        raise refusal("the grammar has no rules")
    return start, rules


class _Lexer:
    """What the one lexer makes of the terminals. Sets of bytes are ints, with a bit for each."""

    def __init__(self, text: str, terminals: list[Terminal]) -> None:
        from llguidance import LLTokenizer

        literals = [terminal for terminal in terminals if not terminal.is_regex]
        regexes = sorted((terminal for terminal in terminals if terminal.is_regex), key=lambda regex: -len(regex.text))
        if len(literals) > MAX_LITERALS or len(regexes) > MAX_REGEXES:
            raise refusal(f"the grammar has more than {MAX_LITERALS:,} literals or {MAX_REGEXES} regexes")
        self.first = {literal: 1 << literal.text.encode()[0] for literal in literals}
        self.lark = {literal: literal.lark for literal in literals}
        self.banned_after = dict.fromkeys(terminals, _FREE)
        by_text = {literal.text: literal for literal in literals}
        for literal in literals:
            for length in range(1, min(len(literal.text), 100)):
                if shorter := by_text.get(literal.text[:length]):
                    self.banned_after[shorter] |= 1 << min(ord(literal.text[length]), 128) & _ASCII

        single_bytes = LLTokenizer("byte", slices=[])
        for index, regex in enumerate(regexes):
            try:
                parser = compile_lark(single_bytes, f"start: {regex.lark}")
            except (GrammarError, ValueError) as error:
                raise refusal_at(text, regex.position, str(error)) from None
            self.first[regex] = first = _next_bytes(parser)
            preferred = [longer for longer in regexes[:index] if self.first[longer] & first]
            for literal in literals:
                data = list(literal.text.encode())
                if self.first[literal] & first and (after := parser.deep_copy()).try_consume_tokens(data) == len(data):
                    preferred += [literal] * after.is_accepting()
                    self.banned_after[literal] |= _next_bytes(after) & _ASCII
            self.lark[regex] = regex.lark
            if preferred or parser.is_accepting():  # the lexer never yields an empty text
                self.lark[regex] += " & ~(" + " | ".join(['""', *(other.lark for other in preferred)]) + ")"

    def spell(self, terminal: Terminal, banned: int) -> str | None:
        """A Lark expression for the texts of `terminal` that start with no banned character, if there are any."""
        if not self.first[terminal] & ~banned:
            return None
        if not (clash := self.first[terminal] & banned):
            return self.lark[terminal]
        characters = "".join(f"\\x{byte:02x}" for byte in range(128) if clash >> byte & 1)
        return f"{self.lark[terminal]} & /[^{characters}](?s:.*)/"


def _next_bytes(parser: "LLMatcher") -> int:
    return int.from_bytes(parser.compute_bitmask()[:32], "little")


class _Writer:
    """Writes a copy of each rule for each pair of what is banned at its start and what it bans after its end."""

    def __init__(self, rules: Rules, lexer: _Lexer, skips: list[Terminal]) -> None:
        self._rules, self._lexer, self._skips = rules, lexer, skips
        self._steps = 0
        self._names: dict[object, int] = {}
        self._lines: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._ends: dict[tuple[Symbol, int], set[int]] = {}
        self._users: defaultdict[tuple[Symbol, int], dict[tuple[str, int], None]] = defaultdict(dict)
        self._pending: dict[tuple[str, int], None] = {}

    def write(self, start: str) -> str:
        ends = self._ends_of(start, _FREE)
        while self._pending:
            self._expand(*self._pending.popitem()[0])
        if not ends:
            raise refusal(f"no text can match the rule {start}")
        lead = f"{self._gap(_FREE)}? " if self._gap(_FREE) else ""
        self._lines["start"] = dict.fromkeys(lead + self._name(start, _FREE, end) for end in sorted(ends))
        return "\n".join(f"{name}: {' | '.join(choices)}" for name, choices in self._lines.items())

    def _name(self, *key: object) -> str:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise refusal("the grammar is too complex")
        return f"r{self._names.setdefault(key, len(self._names))}"

    def _lexeme(self, choices: list[Terminal], banned: int) -> str | None:
        if not (spelled := [*filter(None, (self._lexer.spell(terminal, banned) for terminal in choices))]):
            return None
        name = self._name(*spelled).upper()
        self._lines[name] = dict.fromkeys(spelled)
        return name

    def _gap(self, banned: int) -> str | None:
        """A rule for one or more skipped texts."""
        if not (first := self._lexeme(self._skips, banned)):
            return None
        name = self._name(None, first)
        self._lines[name] = {f"{first} {self._lexeme(self._skips, _FREE)}*": None}
        return name

    def _ends_of(self, symbol: Symbol, banned: int) -> set[int]:
        """What `symbol` may leave banned, as far as is known yet."""
        if (symbol, banned) in self._ends:
            return self._ends[symbol, banned]
        ends = self._ends[symbol, banned] = set()
        if isinstance(symbol, str):
            self._pending[symbol, banned] = None
        elif lexeme := self._lexeme([symbol], banned):
            after = self._lexer.banned_after[symbol]
            for end, body in [(after, lexeme), *([(_FREE, f"{lexeme} {gap}")] if (gap := self._gap(after)) else [])]:
                ends.add(end)
                self._lines[self._name(symbol, banned, end)][body] = None
        return ends

    def _expand(self, rule: str, banned: int) -> None:
        known = self._ends[rule, banned]
        for choice, symbols in enumerate(self._rules[rule]):
            so_far = {banned: '""'}  # the symbols up to here, by what they leave banned
            for index, symbol in enumerate(symbols):
                reached: dict[int, str] = {}
                for before, prefix in so_far.items():
                    self._users[symbol, before][rule, banned] = None
                    for end in sorted(self._ends_of(symbol, before)):
                        reached[end] = self._name(rule, banned, choice, index, end)
                        self._lines[reached[end]][f"{prefix if index else ''} {self._name(symbol, before, end)}"] = None
                so_far = reached
            for end, body in so_far.items():
                self._lines[self._name(rule, banned, end)][body] = None
                if end not in known:
                    known.add(end)
                    self._pending |= self._users[rule, banned]
