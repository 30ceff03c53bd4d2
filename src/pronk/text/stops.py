"""Stop strings in a stream of text."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pronk.errors import OptionError

MAX_STOP_CHARACTERS = 100_000  # of all stop strings together


class _Automaton(NamedTuple):
    """Aho-Corasick: a state is the longest end of the text that begins a stop string."""

    edges: list[dict[str, int]]
    fallback: list[int]
    depth: list[int]
    match: list[str | None]


@lru_cache(maxsize=16)
def _automaton(stops: tuple[str, ...]) -> _Automaton:
    edges, fallback, depth, match = automaton = _Automaton([{}], [0], [0], [None])
    for stop in stops:
        state = 0
        for character in stop:
            if character not in edges[state]:
                edges[state][character] = len(edges)
                edges.append({})
                fallback.append(0)
                depth.append(depth[state] + 1)
                match.append(None)
            state = edges[state][character]
        match[state] = stop
    queue = deque(edges[0].values())
    while queue:
        state = queue.popleft()
        for character, child in edges[state].items():
            shorter = fallback[state]
            while shorter and character not in edges[shorter]:
                shorter = fallback[shorter]
            fallback[child] = edges[shorter].get(character, 0)
            match[child] = match[child] or match[fallback[child]]
            queue.append(child)
    return automaton


class StopFilter:
    """Passes text on up to the first stop string to be completed, however the text is cut into pieces.

    After a match, `matched` is that stop string and `rest` is what followed it in the same piece.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        if sum(map(len, stops)) > MAX_STOP_CHARACTERS:
            raise OptionError(f"the stop strings have more than {MAX_STOP_CHARACTERS:,} characters in all", "stop")
        self.matched: str | None = None
        self.rest = ""
        self._automaton = _automaton(tuple(filter(None, stops)))
        self._state = 0
        self._held = ""

    def push(self, text: str) -> str:
        """The text that can no longer turn out to be part of a stop string."""
        if self.matched is not None:
            return ""
        edges, fallback, depth, match = self._automaton
        state = self._state
        if not state and edges[0].keys().isdisjoint(text):
            return text
        for count, character in enumerate(text, 1):
            while state and character not in edges[state]:
                state = fallback[state]
            state = edges[state].get(character, 0)
            if stop := match[state]:
                self.matched, self.rest = stop, text[count:]
                return (self.flush() + text[:count]).removesuffix(stop)
        text = self._held + text
        safe = len(text) - depth[state]
        self._state, self._held = state, text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, for when the text ends without a match."""
        held, self._held, self._state = self._held, "", 0
        return held
