"""Run a model whose weights do not fit: keep what fits, and map the rest from disk a stretch at a time.

Every step reads every layer in the same order, so evicting the least recently used would evict just what is needed
next. Instead, a fixed set stays, spread evenly, and while one stretch computes the next one is read.
"""

import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.memory import reserve, resident_memory
from pronk.backends.cpu.tile_file import TileFile
from pronk.backends.cpu.weights import Matrix, Progress
from pronk.errors import DeviceError
from pronk.jit import Call, Team, address_of

Mapped = dict[Matrix, mmap.mmap]

# For what is loaded on first use: the whole tokenizer, the sampler, more kernels, a grammar's trie.
_GROWTH_BYTES, _GROWTH_BYTES_PER_TOKEN = 40 << 20, 800
_SHORTFALL_MARGIN = 1.2  # the KV cache takes a share of whatever is added to the limit
_SPREAD = (5**0.5 - 1) / 2  # any first few multiples of this lie evenly between 0 and 1


def room_for_weights(limit: int, calls: Sequence[Call], cache_bytes: int, vocab_size: int) -> int:
    """What the limit leaves once the process, the activations and the KV cache are as large as they can get."""
    arrays = {id(arg): arg.nbytes for call in calls for arg in call.args if isinstance(arg, np.ndarray)}
    growth = _GROWTH_BYTES + _GROWTH_BYTES_PER_TOKEN * vocab_size
    return limit - resident_memory() - sum(arrays.values()) - cache_bytes - growth


def choose_resident(stretches: Sequence[Sequence[Matrix]], left: int) -> set[Matrix]:
    """The matrices to keep in `left` bytes, from stretches spread over the whole step."""
    resident = set()
    for index in sorted(range(len(stretches)), key=lambda n: n * _SPREAD % 1):
        for matrix in stretches[index]:
            if matrix not in resident and matrix.n_bytes <= left:
                resident.add(matrix)
                left -= matrix.n_bytes
    return resident


class Streamer:
    def __init__(
        self,
        matrices: Sequence[Matrix],
        stretches: Sequence[Sequence[Call]],
        room_bytes: int,
        origin: str | None,
        team: Team,
        progress: Progress | None,
    ) -> None:
        by_slot = {id(matrix.address): matrix for matrix in matrices}
        uses = [
            [(by_slot[id(a)], call) for call in calls for a in call.args if id(a) in by_slot] for calls in stretches
        ]
        # An embedding and a stack of experts are read only where the step's tokens lead.
        self._wholly_read = [
            {matrix for matrix, call in use if call.kernel.name != "embed" and len(matrix.tensors) == 1} for use in uses
        ]
        needs = [[matrix for matrix, call in use if call.kernel.name != "embed"] for use in uses]
        sizes = [(sum(matrix.n_bytes for matrix, _ in use), len(use) > 1) for use in uses]
        least = max(sizes)[0] + max(size for size, is_layer in sizes if is_layer)  # anything, and a layer beside it
        if least > room_bytes:
            to_add = int(_SHORTFALL_MARGIN * (least - room_bytes))
            raise DeviceError(
                f"streaming holds two layers at once, {least / 1e6:,.1f} MB, but the memory limit leaves "
                f"{max(room_bytes, 0) / 1e6:,.1f}: raise it by {to_add // 10**6 + 1:,} MB or more"
            )
        self._spare_bytes, self._turn = room_bytes - least, Lock()
        self._file = TileFile(matrices, origin, team, progress)
        self._uses, self._needs = [[matrix for matrix, _ in use] for use in uses], needs
        self._resident: dict[Matrix, NDArray[np.uint8]] = {}
        for matrix in choose_resident(needs, self._spare_bytes):
            self._resident[matrix] = memory = reserve((matrix.n_bytes,), np.uint8)
            self._file.read_into(matrix, memory.data)
            matrix.address.value = address_of(memory)
        self._process = 0
        self._ahead: dict[int, Future[Mapped]] = {}

    @property
    def streamed_bytes(self) -> int:
        """In each step."""
        return sum(matrix.n_bytes for need in self._needs for matrix in need if matrix not in self._resident)

    def make_room(self, n_bytes: int) -> int:
        """Stream more weights from now on, until that much is free or all are. Returns what is free."""
        with self._turn:
            while (free := self._spare_bytes - sum(each.n_bytes for each in self._resident)) < n_bytes:
                if not self._resident:
                    break
                self._resident.popitem()
                self._ahead = {}  # which lacks that matrix
        return free

    @contextmanager
    def holding(self, stretch: int) -> Iterator[None]:
        """Bind one stretch's weights while it runs."""
        with self._turn:
            mapped = self._take(stretch) if self._streamed(stretch) else {}
            for matrix, mapping in mapped.items():
                matrix.address.value = address_of(np.frombuffer(mapping, np.uint8))
            try:
                yield
            finally:
                for mapping in mapped.values():
                    mapping.close()

    def _streamed(self, stretch: int) -> list[Matrix]:
        return [matrix for matrix in self._uses[stretch] if matrix not in self._resident]

    def _take(self, stretch: int) -> Mapped:
        """Its mappings. The next stretch that has any starts to be read."""
        if self._process != os.getpid():  # the first time, and after a fork
            self._process, self._reader, self._ahead = os.getpid(), ThreadPoolExecutor(1, "pronk-reader"), {}
        ahead, self._ahead = self._ahead.get(stretch), {}
        mapped = ahead.result() if ahead else self._file.map(self._streamed(stretch), self._wholly_read[stretch])
        self._file.check_unchanged()
        later = [*range(stretch + 1, len(self._uses)), *range(stretch + 1)]
        following = next(filter(self._streamed, later))
        reading = self._reader.submit(self._file.map, self._streamed(following), self._wholly_read[following])
        self._ahead = {following: reading}
        return mapped
