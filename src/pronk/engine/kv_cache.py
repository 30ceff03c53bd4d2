"""Sequences' page tables across a runner's cache groups, and the prefix cache that lets them share pages."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Callable, Hashable

from pronk.engine.pages import PagePool
from pronk.engine.sequence import TokenSequence
from pronk.model.runner import PAGE_SIZE, Keyed, RunnerSpec


def _pages_for(n_positions: int) -> int:
    return -(-n_positions // PAGE_SIZE)


def _first_read(position: int, window: int | None) -> int:
    """The first page that the token at `position` attends to."""
    return 0 if window is None else max(0, position - window + 1) // PAGE_SIZE


def _most_held(n_positions: int, window: int | None) -> int:
    """The pages that a sequence of this length needs at once, if it goes a token at a time."""
    return _pages_for(n_positions if window is None else min(n_positions, window - 1 + PAGE_SIZE))


def longest_sequence(spec: RunnerSpec) -> int:
    """The most positions that one sequence can have, with the whole cache to itself."""
    short = [group for group in spec.cache_groups if group.n_pages < _most_held(spec.context, group.window)]
    return min([spec.context, *(group.n_pages * PAGE_SIZE for group in short)])


class KVCache:
    """With no cache groups there are no pages and no sharing; `drop` then frees the runner's cache of a sequence."""

    def __init__(self, spec: RunnerSpec, drop: Callable[[int], None]) -> None:
        self.pools = [PagePool(group.n_pages) for group in spec.cache_groups]
        self._groups = [(pool, group.window) for pool, group in zip(self.pools, spec.cache_groups, strict=True)]
        self._drop, self._has_windows = drop, any(group.window for group in spec.cache_groups)
        self._attached: set[int] = set()

    def key(self, sequence: TokenSequence, page: int) -> Hashable:
        """Names all that decides the values in a full page: the adapter, the RoPE regime and every token so far."""
        keys = sequence.keys
        while len(keys) <= page:
            start = len(keys) * PAGE_SIZE
            tokens = array("i", sequence.tokens[start : start + PAGE_SIZE]).tobytes()
            digest = hashlib.blake2b((keys[-1][0] if keys else sequence.salt) + tokens, digest_size=16).digest()
            adapter = sequence.adapter
            if adapter is not None and isinstance(adapter, Keyed):
                adapter = adapter.prefix_key(start + PAGE_SIZE)
            keys.append((digest, adapter, sequence.long))
        return keys[page]

    def cached_pages(self, sequence: TokenSequence, known: int = 0) -> int:
        """How many pages it can skip: the most at which every group still has all that the next token reads.

        The first `known` are taken on trust.
        """
        best = known
        last_missing = [-1] * len(self._groups)
        for page in range(known, sequence.first_output // PAGE_SIZE if self._groups else 0):
            key, usable = self.key(sequence, page), True
            for n, (pool, window) in enumerate(self._groups):
                if key not in pool.cached:
                    if window is None:
                        return best
                    last_missing[n] = page
                usable &= last_missing[n] < _first_read((page + 1) * PAGE_SIZE, window)
            if usable:
                best = page + 1
        return best

    def has_room(self, sequence: TokenSequence, n_cached: int, spare: int) -> bool:
        """Whether all its tokens fit, with `spare` pages left in each group."""
        for pool, window in self._groups:
            shared = sequence.keys[_first_read(n_cached * PAGE_SIZE, window) : n_cached]
            if _most_held(len(sequence.tokens), window) - sum(map(pool.is_held, shared)) + spare > pool.n_free:
                return False
        return True

    def attach(self, sequence: TokenSequence, n_cached: int) -> None:
        """Start it after its first `n_cached` pages."""
        self._attached.add(sequence.id)
        sequence.n_computed = sequence.room = n_cached * PAGE_SIZE
        sequence.n_published = n_cached
        sequence.first_held = [_first_read(sequence.n_computed, window) for _, window in self._groups]
        sequence.pages = [
            array("i", [0] * first + [pool.share(key) for key in sequence.keys[first:n_cached]])
            for pool, first in zip(self.pools, sequence.first_held, strict=True)
        ]

    def reserve(self, sequence: TokenSequence, end: int) -> int:
        """Extend its tables towards position `end`, and return how far towards it they reach."""
        while sequence.room < end and all(pool.n_free for pool in self.pools):
            for pool, table in zip(self.pools, sequence.pages, strict=True):
                table.append(pool.allocate())
            sequence.room += PAGE_SIZE
        return min(end, sequence.room)

    def settle(self, sequence: TokenSequence) -> None:
        """After `n_computed` has grown: publish the pages that are now full, and free those that left a window."""
        n_full = sequence.n_computed // PAGE_SIZE
        if n_full == sequence.n_published and not self._has_windows:
            return
        for n, (pool, window) in enumerate(self._groups):
            table = sequence.pages[n]
            for page in range(sequence.n_published, n_full):
                pool.publish(self.key(sequence, page), table[page])
            if window is not None:
                for page in range(sequence.first_held[n], _first_read(sequence.n_computed, window)):
                    pool.release(table[page])
                    sequence.first_held[n] = page + 1
        sequence.n_published = n_full

    def detach(self, sequence: TokenSequence) -> None:
        """Free its pages. The full ones stay cached, and the tail will be evicted before the head."""
        self.settle(sequence)
        for pool, table, first in zip(self.pools, sequence.pages, sequence.first_held, strict=True):
            for page in reversed(table[first:]):
                pool.release(page)
        if not self.pools:
            self._drop(sequence.id)
        self._attached.remove(sequence.id)
        sequence.n_computed = sequence.room = 0

    def withdraw(self, sequence: TokenSequence) -> None:
        """Let nobody reuse any of its prefixes."""
        for pool in self.pools:
            for key in sequence.keys:
                pool.withdraw(key)

    def detach_all(self) -> None:
        """Forget every sequence but keep the cached prefixes. It is sound wherever other calls were interrupted."""
        for pool in self.pools:
            pool.release_all()
        while self._attached:
            sequence_id = self._attached.pop()
            if not self.pools:
                self._drop(sequence_id)
