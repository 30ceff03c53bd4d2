"""The pages of one cache group: who holds them, and which prefix each free one still stores."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Hashable


class PagePool:
    def __init__(self, n_pages: int) -> None:
        self.n_pages = n_pages
        # A key enters once its page is computed and leaves before the page is reused, so it is true at every moment.
        self.cached: dict[Hashable, int] = {}
        self._n_touched = 0  # memory is committed on first use, so later pages cost nothing yet
        self.release_all()

    def release_all(self) -> None:
        """Rebuild the books from `cached` alone, with no page held."""
        self._holders: dict[int, int] = {}
        self._keys = {page: key for key, page in self.cached.items()}
        self._idle = OrderedDict.fromkeys(reversed(self._keys))  # cached and not held; least recently used first
        self._blank = [page for page in range(self._n_touched) if page not in self._keys]  # a heap

    @property
    def n_held(self) -> int:
        return len(self._holders)

    @property
    def n_free(self) -> int:
        return self.n_pages - len(self._holders)

    @property
    def n_idle(self) -> int:
        return len(self._idle)

    def allocate(self) -> int:
        """The lowest blank page, or else an untouched one, or else the cached one that was used longest ago."""
        if self._blank:
            page = heapq.heappop(self._blank)
        elif self._n_touched < self.n_pages:
            page = self._n_touched
            self._n_touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self.cached[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def is_held(self, key: Hashable) -> bool:
        return self.cached[key] in self._holders

    def share(self, key: Hashable) -> int:
        page = self.cached[key]
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def publish(self, key: Hashable, page: int) -> None:
        """Offer a full page to later requests, unless another already stores the same prefix."""
        if self.cached.setdefault(key, page) == page:
            self._keys[page] = key

    def withdraw(self, key: Hashable) -> None:
        """Stop offering a prefix, if it is on offer."""
        if (page := self.cached.pop(key, None)) is not None:
            del self._keys[page]
            if page in self._idle:
                del self._idle[page]
                heapq.heappush(self._blank, page)

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                heapq.heappush(self._blank, page)
