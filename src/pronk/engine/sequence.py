"""A run of tokens, as the scheduler and the KV cache see it."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Hashable

_ids = itertools.count()

HIDDEN_LANE = "hidden"


class TokenSequence:
    """There is no prompt phase or decoding phase: only tokens that are not yet computed, and rows that are wanted."""

    def __init__(self, tokens: list[int], adapter: Hashable = None, salt: bytes = b"") -> None:
        self.id = next(_ids)
        self.tokens = tokens
        self.adapter = adapter
        self.salt = salt  # only sequences with the same one share pages
        self.first_output = len(tokens) - 1  # rows are wanted from this position on
        self.lane: Hashable = None  # only sequences of one lane share a batch
        self.generating = False  # someone is watching its tokens arrive
        self.in_flight = False
        self.long = False
        self.n_computed = 0
        self.n_cached = 0  # pages that the prefix cache had for it, when the scheduler last looked

        # Kept by KVCache.
        self.pages: list[array[int]] = []  # a table for each cache group
        self.first_held: list[int] = []  # in each table; earlier pages have left the window
        self.room = 0  # positions that all its tables reach
        self.keys: list[tuple[bytes, Hashable, bool]] = []  # each names a full page of tokens and all that came before
        self.n_published = 0  # pages offered to the prefix cache

    @property
    def n_left(self) -> int:
        """Tokens that are not yet computed."""
        return len(self.tokens) - self.n_computed
