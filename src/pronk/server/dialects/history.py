"""Recent conversations, in memory only, for `previous_response_id`."""

import reprlib
import threading
from collections import OrderedDict

from pronk.server.catalog import NotFoundError
from pronk.server.dialects.blocks import Entry


class History:
    """The oldest are forgotten once all together are longer than `max_characters`."""

    def __init__(self, max_characters: int = 32_000_000) -> None:
        self._room = max_characters
        self._kept: OrderedDict[str, tuple[list[Entry], int]] = OrderedDict()
        self._lock = threading.Lock()

    def keep(self, response_id: str, entries: list[Entry]) -> None:
        size = len(repr(entries)) + 200 * len(entries)  # each costs memory even if it is empty
        with self._lock:
            self._kept[response_id] = entries, size
            self._room -= size
            while self._room < 0:
                self._room += self._kept.popitem(last=False)[1][1]

    def recall(self, response_id: str) -> list[Entry]:
        if (kept := self._kept.get(response_id)) is None:
            cause = f"no response {reprlib.repr(response_id)} is remembered; send the whole conversation as input"
            raise NotFoundError(cause, "previous_response_id")
        return kept[0].copy()
