"""Prompt lookup: when the last few tokens have occurred before, guess that what followed them will follow again.

A model that quotes or rewrites seldom copies exactly. So a copy is followed through its edits: past one changed token,
which is then expected to change the same way again, and back to where it broke off after anything longer.
"""

from __future__ import annotations

from collections.abc import Iterator

_SHORTEST_MATCH = 2
_LONGEST_SOUGHT = 16
_COPY = 5  # tokens; a match this long is taken for a copy, which a wrong guess does not end
_LONGEST_SKIP = 32  # tokens that a copy may leave out
_NEARNESS = 2  # a match near the place where a copy broke off counts as this much longer
# The chance that a match goes on for one more token, until a sequence shows otherwise: after an edit, then by length.
_FIRST_CHANCES = (0.4, 0.0, 0.2, 0.35, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.9)
_LEARNING_RATE = 0.15
_CODE_POINTS = 0x110000


class PromptLookup:
    """Follows a growing list of tokens. It learns from every guess that it could have made, so misses cost nothing."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = "".join([chr(token % _CODE_POINTS) for token in tokens])  # for the speed of `str.rfind`
        self._source = 0  # where the next token is expected to be copied from
        self._matched = 0  # tokens before there that equal the last ones
        self._copied_to = 0  # how far the last copy got in its source
        self._edits: dict[int, int] = {}  # what copies have put in place of each token
        self._last_edit: dict[int, int] = {}  # it counts only if the copy goes on after it
        self._chances = list(_FIRST_CHANCES)

    def follow(self) -> bool:
        """Take in the new tokens, and say whether there is a match."""
        for token in self._tokens[len(self._text) :]:
            self._text += chr(token % _CODE_POINTS)
            if self._matched:
                self._advance(token)
        if self._last_edit or not self._matched:
            self._search()
        return self._matched > 0

    def guesses(self, most: int) -> Iterator[tuple[int, float]]:
        """Each next token, with the chance that it and all before it are right."""
        period, chance = len(self._tokens) - self._source, 1.0
        for n in range(most):
            chance *= self._chances[self._state(n)]
            token = self._tokens[self._source + n % period]
            yield self._edits.get(token, token), chance

    def _state(self, ahead: int) -> int:
        return 0 if self._last_edit and not ahead else min(self._matched + ahead, len(self._chances) - 1)

    def _advance(self, token: int) -> None:
        original, state = self._tokens[self._source], self._state(0)
        hit = token == self._edits.get(original, original)
        self._chances[state] += _LEARNING_RATE * (hit - self._chances[state])
        self._source += 1
        edit, self._last_edit = self._last_edit, {}
        if hit or token == original:
            self._matched += 1
            self._edits |= edit | {original: token}
            if self._matched >= _COPY:
                self._copied_to = self._source
        elif self._matched >= _COPY and not edit:
            self._last_edit = {original: token}
        else:
            self._matched = 0

    def _search(self) -> None:
        text, length, end = self._text, _SHORTEST_MATCH, -1
        while length <= _LONGEST_SOUGHT and (found := text.rfind(text[-length:], 0, end)) >= 0:
            end = self._source = found + length
            self._matched, self._last_edit = length, {}
            length += 1
        if self._copied_to and not self._last_edit:
            length, end = max(self._matched, 1), min(self._copied_to + _LONGEST_SKIP, len(text) - 1)
            if (found := text.find(text[-length:], self._copied_to - 1, end)) >= 0:
                self._source, self._matched = found + length, length + _NEARNESS
