"""Reads llama.cpp's GBNF, and writes the same language in Lark."""

import re

from pronk.engine.constraints.lexemes import Chars, Either, Node, Repeat, Row, Special, choose_lexemes
from pronk.engine.constraints.text import refusal, refusal_at, words

MAX_CHARACTERS = 200_000
MAX_COUNT = 1_000_000

_WORD = re.compile(
    r"""(?P<space>\s+|\#.*)
      | (?P<head>[\w-]++)\s*+::=
      | (?P<name>[\w-]+)
      | "(?P<string>(?:\\.|[^"\\\n])*+)"
      | \[(?P<set>(?:\\.|[^\]\\\n])*+)\]
      | (?P<special><[^<>\s]+>)
      | (?P<count>[*+?]|\{\s*+(?P<least>[0-9]{1,20})\s*+(?P<comma>,\s*+(?P<most>[0-9]{1,20})?\s*+)?\})
      | (?P<mark>[()|.])""",
    re.VERBOSE,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {mark: mark for mark in '\\"[]-'}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def to_lark(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise refusal(f"the grammar has {len(text):,} characters; the limit for GBNF is {MAX_CHARACTERS:,}")
    root = _parse(text)
    lexemes = choose_lexemes(root)
    names: dict[tuple[Node, bool], str] = {}
    pending: list[tuple[Node, bool]] = []

    def mention(node: Node, in_lexeme: bool) -> str:
        in_lexeme |= node in lexemes
        while in_lexeme and isinstance(node, Row | Either) and len(node.items) == 1:
            node = node.items[0]
        if isinstance(node, Special):
            return node.spelling
        if isinstance(node, Chars):
            return f"/{node.regex}/"
        if in_lexeme and isinstance(node, Row) and all(isinstance(item, Chars) for item in node.items):
            return "/" + "".join(i.regex for i in node.items if isinstance(i, Chars)) + "/" if node.items else '""'
        if (node, in_lexeme) not in names:
            names[node, in_lexeme] = f"{'T' if in_lexeme else 'r'}{len(names)}"
            pending.append((node, in_lexeme))
        return names[node, in_lexeme]

    lines = [f"start: {mention(root, False)}"]
    for node, in_lexeme in pending:
        items = _alternatives(node) if in_lexeme and isinstance(node, Either) else node.items
        body = (" | " if isinstance(node, Either) else " ").join(mention(item, in_lexeme) for item in items)
        if isinstance(node, Repeat):
            body = '""' if node.most == 0 else f"{body}{{{node.least},{node.most or ''}}}"
        lines.append(f"{names[node, in_lexeme]}: " + (body or '""'))
    return "\n".join(lines)


def _alternatives(either: Either) -> list[Node]:
    """All in one list: llguidance fails on alternatives within alternatives whose non-ASCII characters overlap."""
    found: dict[Node, bool] = {}
    pending: list[Node] = [either]
    for node in pending:
        if node not in found:
            found[node] = opens = isinstance(node, Either) or (isinstance(node, Row) and len(node.items) == 1)
            pending += node.items if opens else ()
    return [node for node, opened in found.items() if not opened]


def _parse(text: str) -> Node:
    rules: dict[str, Either] = {}
    mentions: dict[str, int] = {}
    groups: list[tuple[Either, int]] = []  # the rule being read and its open brackets, each with its position
    for word in words(_WORD, text):
        if word.lastgroup == "head":
            _check_closed(text, groups)
            groups = [(rules.setdefault(word["head"], Either([])), word.start())]
            groups[0][0].items = [Row([])]  # as in llama.cpp, the last definition counts
        elif not groups:
            raise refusal_at(text, word.start(), "expected a rule's name and ::=")
        elif word.lastgroup == "name":
            mentions.setdefault(word[0], word.start())
            groups[-1][0].items[-1].items.append(rules.setdefault(word[0], Either([])))
        else:
            try:
                _extend(groups, word)
            except ValueError as error:
                raise refusal_at(text, word.start(), str(error)) from None
    _check_closed(text, groups)
    for name, position in mentions.items():
        if not rules[name].items:
            raise refusal_at(text, position, f"the rule {name} is not defined")
    if "root" not in rules:
        raise refusal("the grammar has no rule called root")
    return rules["root"]


def _extend(groups: list[tuple[Either, int]], word: re.Match[str]) -> None:
    row = groups[-1][0].items[-1].items
    match word.lastgroup, word[0]:
        case "string", _:
            codes = map(_code_point, re.findall(_CHARACTER, word["string"]))
            row.append(Row([Chars([(code, code)]) for code in codes]))
        case "set", _:
            pairs = _RANGE.findall(word["set"].removeprefix("^"))
            ranges = [(_code_point(low), _code_point(high or low)) for low, high in pairs]
            negated = word["set"].startswith("^")
            if any(low > high for low, high in ranges) or not (ranges or negated):
                raise ValueError(f"{word[0]} is empty or has a range that runs backwards")
            row.append(Chars(ranges, negated))
        case "special", spelling:
            row.append(Special(spelling))
        case "count", mark:
            if not row:
                raise ValueError(f"there is nothing before {mark} to repeat")
            row[-1] = Repeat([row[-1]], *(_COUNTS.get(mark) or _counts(word)))
        case "mark", ".":
            row.append(Chars([], negated=True))
        case "mark", "|":
            groups[-1][0].items.append(Row([]))
        case "mark", "(":
            row.append(group := Either([Row([])]))
            groups.append((group, word.start()))
        case "mark", ")":
            if len(groups) == 1:
                raise ValueError("this ) closes nothing")
            groups.pop()


def _counts(word: re.Match[str]) -> tuple[int, int | None]:
    least = int(word["least"])
    most = (int(word["most"]) if word["most"] else None) if word["comma"] else least
    if not least <= (MAX_COUNT if most is None else most) <= MAX_COUNT:
        raise ValueError(f"the counts of {word[0]} must be in order and at most {MAX_COUNT:,}")
    return least, most


def _code_point(character: str) -> int:
    if len(character) == 1:
        return ord(character)
    if character[1:] in _ESCAPES:
        return ord(_ESCAPES[character[1:]])
    if len(character) == 2 or (code := int(character[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise ValueError(f"{character} is not a valid escape")
    return code


def _check_closed(text: str, groups: list[tuple[Either, int]]) -> None:
    if len(groups) > 1:
        raise refusal_at(text, groups[-1][1], "this ( is never closed")
