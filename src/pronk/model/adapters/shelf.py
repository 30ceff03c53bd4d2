"""Holds any number of adapters in bounded memory, by moving those that have been idle longest to disk."""

import itertools
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from contextlib import suppress

from pronk.errors import DeviceError
from pronk.jit.cache import cache_directory
from pronk.model.adapters.lora import Adapter

_FILE_BYTES = 1 << 30  # a file's space returns once all its adapters are unloaded; one each would take many descriptors


class _File:
    """It has no name, so nothing can change it, and it goes with the process."""

    def __init__(self) -> None:
        (folder := cache_directory()).mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file, self._process = tempfile.TemporaryFile(dir=folder), os.getpid()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def has_room(self) -> bool:
        return self._process == os.getpid() and self._file.tell() < _FILE_BYTES  # a fork only reads its parent's

    def write(self, adapter: Adapter) -> slice:
        start = self._file.tell()
        pickle.dump(adapter, self._file)
        self._file.flush()
        return slice(start, self._file.tell())

    def read(self, part: slice) -> Adapter:
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            adapter: Adapter = pickle.loads(mapping[part])
        return adapter


class Stored:
    """One adapter, until this is dropped. Its source is never read again, since that may have changed."""

    def __init__(self, adapter: Adapter) -> None:
        self.n_bytes, self.last_use = adapter.n_bytes, 0
        self.held: Adapter | None = adapter
        self.in_use = weakref.ref(adapter)  # a request keeps it in memory after it is evicted
        self.on_disk: tuple[_File, slice] | None = None


class Shelf:
    """Any thread may call it. Only those that must read or write wait for each other."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes, self._clock, self._lock = budget_bytes, itertools.count(1), threading.Lock()
        self._held: weakref.WeakSet[Stored] = weakref.WeakSet()
        self._file: _File | None = None

    def add(self, adapter: Adapter) -> Stored:
        with self._lock:
            self._hold(stored := Stored(adapter), adapter)
        return stored

    def get(self, stored: Stored) -> Adapter:
        if (adapter := stored.held) is None:
            with self._lock:
                assert stored.on_disk
                adapter = stored.in_use() or stored.on_disk[0].read(stored.on_disk[1])
                with suppress(DeviceError):  # a full disk is no reason to refuse a request
                    self._hold(stored, adapter)
        stored.last_use = next(self._clock)
        return adapter

    def _hold(self, stored: Stored, adapter: Adapter) -> None:
        excess = stored.n_bytes + sum(each.n_bytes for each in self._held) - self._budget_bytes
        for idle in sorted(self._held, key=lambda each: each.last_use) if excess > 0 else ():
            self._evict(idle)
            if (excess := excess - idle.n_bytes) <= 0:
                break
        stored.held, stored.in_use, stored.last_use = adapter, weakref.ref(adapter), next(self._clock)
        self._held.add(stored)

    def _evict(self, stored: Stored) -> None:
        if stored.held and not stored.on_disk:
            try:
                file = self._file if self._file and self._file.has_room else _File()
                self._file = None  # unless the write succeeds
                stored.on_disk, self._file = (file, file.write(stored.held)), file
            except OSError as error:
                raise DeviceError(f"cannot move an idle adapter to {cache_directory()}: {error.strerror}") from None
        stored.held = None
        self._held.discard(stored)
