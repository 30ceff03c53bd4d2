"""Which replica gets a request: the one that holds most of its prompt, unless it is overloaded."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Protocol, TypeVar

from pronk.model.runner import PAGE_SIZE

# A replica is overloaded once it has more sequences than this many times the idlest one's, plus this many.
_OVERLOAD_FACTOR, _OVERLOAD_MARGIN = 1.25, 2


def prefix_keys(tokens: Sequence[int], scope: Hashable) -> list[int]:
    """A name for each full page and all before it, within one scope. A collision costs only a cache miss."""
    keys = [hash(scope)]
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        keys.append(hash((keys[-1], *tokens[end - PAGE_SIZE : end])))
    return keys[1:]


class Prefixes:
    """The pages that a replica's prefix cache is likely to hold, judged by what it was sent."""

    def __init__(self, n_pages: int) -> None:
        self._n_pages, self._keys = n_pages, OrderedDict[int, None]()

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # as in the cache, a tail goes before its head
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._n_pages:
            self._keys.popitem(last=False)

    def n_held(self, keys: Sequence[int]) -> int:
        return next((count for count, key in enumerate(keys) if key not in self._keys), len(keys))

    def __len__(self) -> int:
        return len(self._keys)


class Candidate(Protocol):
    load: int  # sequences
    prefixes: Prefixes


C = TypeVar("C", bound=Candidate)


def choose(replicas: Sequence[C], keys: Sequence[int]) -> C:
    most = _OVERLOAD_FACTOR * min(replica.load for replica in replicas) + _OVERLOAD_MARGIN
    willing = (replica for replica in replicas if replica.load <= most)
    return min(willing, key=lambda replica: (-replica.prefixes.n_held(keys), replica.load, len(replica.prefixes)))
