"""Prompt lookup: when the last few tokens have occurred before, guess that what followed them will follow again."""

from __future__ import annotations

from collections.abc import Iterator

_SHORTEST_MATCH = 2
_LONGEST_SOUGHT = 16
# The chance that a match goes on for one more token, by its length, until a sequence shows otherwise.
_FIRST_CHANCES = (0.0, 0.0, 0.2, 0.35, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.9)
_LEARNING_RATE = 0.1
_CODE_POINTS = 0x110000


class PromptLookup:
    """Follows a growing list of tokens. It learns from every guess that it could have made, so misses cost nothing."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = "".join([chr(token % _CODE_POINTS) for token in tokens])  # for the speed of `str.rfind`
        self._source = 0  # where the next token is expected to be copied from
        self._matched = 0  # tokens before there that equal the last ones
        self._chances = list(_FIRST_CHANCES)

    def follow(self) -> bool:
        """Take in the new tokens, and say whether there is a match."""
        for token in self._tokens[len(self._text) :]:
            self._text += chr(token % _CODE_POINTS)
            if self._matched:
                hit, n = self._tokens[self._source] == token, min(self._matched, len(self._chances) - 1)
                self._chances[n] += _LEARNING_RATE * (hit - self._chances[n])
                self._source, self._matched = self._source + 1, self._matched + 1 if hit else 0
        if not self._matched:
            text, length, end = self._text, _SHORTEST_MATCH, -1
            while length <= _LONGEST_SOUGHT and (found := text.rfind(text[-length:], 0, end)) >= 0:
                end = self._source = found + length
                self._matched = length
                length += 1
        return self._matched > 0

    def guesses(self, most: int) -> Iterator[tuple[int, float]]:
        """Each next token, with the chance that it and all before it are right."""
        period, chance = len(self._tokens) - self._source, 1.0
        for n in range(most):
            chance *= self._chances[min(self._matched + n, len(self._chances) - 1)]
            yield self._tokens[self._source + n % period], chance
