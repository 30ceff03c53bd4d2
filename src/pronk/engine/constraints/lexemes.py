"""Chooses the lexemes of a grammar that is written over characters, as GBNF is.

llguidance is fast within a lexeme and slow between two, so lexemes should be long. But its lexer is greedy and never
backs up: with the lexemes `[0-9]+ [ \\n]*` and `"\\n"` in a row, the first takes every newline and the second never
comes. So we start from the longest parts that hold no recursion, and split each that could run past the end of a
lexeme until none can. A single character never does. Every estimate here errs towards splitting.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import groupby
from operator import or_
from typing import NamedTuple

# Sets of characters are ints: a bit for each of ASCII, one for all the rest, and one for where there is no character.
_NON_ASCII = 1 << 128
_EDGE = 1 << 129
_MAX_DEPTH = 100
_MAX_REPEATS = 1_000
_MAX_STEPS = 500_000


class Facts(NamedTuple):
    nullable: bool = False
    first: int = 0
    last: int = 0
    depth: int = _MAX_DEPTH  # stays so if the node cannot be a lexeme
    repeats: int = 0  # and empty rows, with all rules written out


@dataclass(eq=False)
class Node:
    items: list["Node"]
    facts: Facts = field(default=Facts(), init=False)

    @property
    def is_regular(self) -> bool:
        return self.facts.depth < _MAX_DEPTH


class Row(Node):
    """Its items, one after another."""


class Either(Node):
    """Any one of its items."""


@dataclass(eq=False)
class Repeat(Node):
    """Its one item, several times."""

    least: int
    most: int | None


class Special(Node):
    """A special token."""

    def __init__(self, spelling: str) -> None:
        self.items, self.spelling, self.facts = [], spelling, Facts(False, _EDGE, _EDGE)


class Chars(Node):
    """One character, within or outside some ranges of code points."""

    def __init__(self, ranges: list[tuple[int, int]], negated: bool = False) -> None:
        self._ranges, self._negated = ranges, negated
        inside = reduce(or_, ((2 << min(high, 128)) - (1 << min(low, 128)) for low, high in ranges), 0)
        members = (_NON_ASCII - 1) & ~inside | _NON_ASCII if negated else inside
        self.items, self.facts = [], Facts(False, members, members, depth=0)

    @cached_property
    def regex(self) -> str:
        spelled = "".join(_spell(low) + (f"-{_spell(high)}" if high > low else "") for low, high in self._ranges)
        if self._negated:
            return f"[^{spelled}]" if spelled else "(?s:.)"
        return spelled if len(self._ranges) == 1 and "-" not in spelled else f"[{spelled}]"


def _spell(code: int) -> str:
    return chr(code) if chr(code).isalnum() else f"\\x{code:02x}" if code < 128 else f"\\U{code:08x}"


class _TooSlowError(Exception):
    pass


class _Budget:
    def __init__(self) -> None:
        self._left = _MAX_STEPS

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise _TooSlowError


def choose_lexemes(root: Node) -> set[Node]:
    """Nodes that can be lexemes, as characters can, with no change to the language. May regroup the items of rows."""
    budget = _Budget()
    split: set[Node] = set()
    try:
        _learn_facts(root, budget)
        if root.is_regular:
            return {root}
        while overrunning := _overrunning(lexemes := _neighbours(root, split, budget), budget):
            for node in overrunning:
                if isinstance(node, Row) and len(node.items) > 2:  # it is mostly the end that runs on
                    node.items = [_row(node.items[:-1]), node.items[-1]]
            split |= overrunning
    except _TooSlowError:
        return set()
    return set(lexemes)


def _row(items: list[Node]) -> Node:
    if len(items) == 1:
        return items[0]
    row = Row(items)
    row.facts = _facts(row)
    return row


def _facts(node: Node) -> Facts:
    parts = [item.facts for item in node.items]
    if isinstance(node, Row):
        nullable = all(part.nullable for part in parts)
        first = reduce(lambda after, part: part.first | after * part.nullable, reversed(parts), 0)
        last = reduce(lambda before, part: part.last | before * part.nullable, parts, 0)
    else:
        nullable = any(part.nullable for part in parts) or (isinstance(node, Repeat) and node.least == 0)
        first, last = reduce(or_, (part.first for part in parts)), reduce(or_, (part.last for part in parts))
    repeats = sum(part.repeats for part in parts) + (isinstance(node, Repeat) or not parts)
    depth = 1 + max((part.depth for part in parts), default=0)
    if depth >= _MAX_DEPTH or repeats > _MAX_REPEATS:
        return Facts(nullable, first, last, repeats=_MAX_REPEATS + 1)
    return Facts(nullable, first, last, depth, repeats)


def _learn_facts(root: Node, budget: _Budget) -> None:
    """Settle the facts of every node, and gather the neighbours in each row that can be a lexeme together."""
    parents: dict[Node, dict[Node, None]] = {root: {}}
    nodes = [root]
    for node in nodes:
        for item in node.items:
            if item not in parents:
                nodes.append(item)
            parents.setdefault(item, {})[node] = None
    pending = dict.fromkeys(node for node in reversed(nodes) if not isinstance(node, Chars | Special))
    while pending:
        current, pending = pending, {}
        for node in current:
            budget.spend(1 + len(node.items) // 8)
            if (facts := _facts(node)) != node.facts:
                node.facts = facts
                pending |= parents[node]
    for node in nodes:
        if isinstance(node, Row) and not node.is_regular:
            runs = [(regular, list(run)) for regular, run in groupby(node.items, lambda item: item.is_regular)]
            if len(runs) > 1:
                node.items = [item for regular, run in runs for item in ([_row(run)] if regular else run)]


def _neighbours(root: Node, split: set[Node], budget: _Budget) -> dict[Node, tuple[int, int]]:
    """The lexemes, each with the characters that may stand just before it and just after it."""
    around: dict[Node, tuple[int, int]] = {}
    pending = [(root, _EDGE, _EDGE)]
    while pending:
        budget.spend(1)
        node, before, after = pending.pop()
        known = around.get(node, (0, 0))
        before, after = around[node] = before | known[0], after | known[1]
        if known == (before, after) or (node.is_regular and node not in split):
            continue
        if isinstance(node, Row):
            afters = [after]
            for item in reversed(node.items):
                afters.append(item.facts.first | afters[-1] * item.facts.nullable)
            for item, following in zip(node.items, afters[-2::-1], strict=True):
                pending.append((item, before, following))
                before = item.facts.last | before * item.facts.nullable
        elif isinstance(node, Repeat) and node.most != 1:
            pending.append((node.items[0], before | node.facts.last, after | node.facts.first))
        else:
            pending += [(item, before, after) for item in node.items]
    return {node: sides for node, sides in around.items() if node.is_regular and node not in split}


@dataclass(eq=False)
class _State:
    """Part of a lexeme's automaton. It takes one of `characters`, or if there are none goes straight on."""

    lexeme: Node
    characters: int
    targets: list["_State"]


def _automaton(lexeme: Node, node: Node, then: _State, budget: _Budget) -> _State:
    budget.spend(1)
    if isinstance(node, Chars):
        return _State(lexeme, node.facts.first, [then])
    if isinstance(node, Row):
        for item in reversed(node.items):
            then = _automaton(lexeme, item, then, budget)
        return then
    if isinstance(node, Repeat):
        again = _State(lexeme, 0, [then])
        body = _automaton(lexeme, node.items[0], again, budget)
        again.targets += [body] * (node.most != 1)
        return _State(lexeme, 0, [body] if node.least else [body, then])
    return _State(lexeme, 0, [_automaton(lexeme, item, then, budget) for item in node.items])


def _overrunning(lexemes: dict[Node, tuple[int, int]], budget: _Budget) -> set[Node]:
    """The lexemes that can go on where one that started with them has ended, with a character that may follow it."""
    entries = {lexeme: _automaton(lexeme, lexeme, _State(lexeme, 0, []), budget) for lexeme in lexemes}
    befores = _classes({before for before, _ in lexemes.values()})
    budget.spend(len(befores) * len(lexemes) // 8)
    rivals = {frozenset(entries[node] for node, (before, _) in lexemes.items() if before & some) for some in befores}
    pending = [_closure(states, budget) for states in rivals]
    seen: set[frozenset[_State]] = set()
    found: set[Node] = set()
    while pending:
        by_characters: defaultdict[int, list[_State]] = defaultdict(list)
        for state in pending.pop():
            by_characters[state.characters] += state.targets
        for some in _classes(set(by_characters)):
            targets = frozenset(
                state for characters in by_characters if characters & some for state in by_characters[characters]
            )
            if targets not in seen:
                seen.add(targets)
                pending.append(states := _closure(targets, budget))
                following = reduce(or_, (lexemes[state.lexeme][1] for state in states if not state.targets), 0)
                found |= {state.lexeme for state in states if state.characters & following}
    return found


def _closure(states: frozenset[_State], budget: _Budget) -> set[_State]:
    reached, pending = set(states), list(states)
    for state in pending:
        if not state.characters:
            pending += (new := set(state.targets) - reached)
            reached |= new
    budget.spend(len(reached))
    return reached


def _classes(sets: set[int]) -> list[int]:
    """The largest sets of characters that none of `sets` tells apart."""
    classes = [reduce(or_, sets, 0)]
    for members in sets:
        classes = [part for whole in classes for part in (whole & members, whole & ~members) if part]
    return classes
