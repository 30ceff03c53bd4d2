"""Run a model whose weights do not fit: keep what fits, and map the rest from disk a stretch at a time.

Every step reads every layer in the same order, so evicting the least recently used would evict just what is needed
next. Instead, a fixed set stays, spread evenly, and while one stretch computes the next one is read.
"""

import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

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
        resident = choose_resident(needs, room_bytes - least)
        self._file = TileFile(matrices, origin, team, progress)
        self._memory = [reserve((matrix.n_bytes,), np.uint8) for matrix in resident]
        for matrix, memory in zip(resident, self._memory, strict=True):
            self._file.read_into(matrix, memory.data)
            matrix.address.value = address_of(memory)
        self._streamed = [[matrix for matrix, _ in use if matrix not in resident] for use in uses]
        self.streamed_bytes = sum(matrix.n_bytes for need in needs for matrix in need if matrix not in resident)
        self._process = 0

    @contextmanager
    def holding(self, stretch: int) -> Iterator[None]:
        """Bind one stretch's weights while it runs."""
        if not self._streamed[stretch]:
            yield
            return
        if self._process != os.getpid():  # the first time, and after a fork
            self._process, self._reader = os.getpid(), ThreadPoolExecutor(1, "pronk-reader")
            self._ahead: dict[int, Future[Mapped]] = {}
        ahead, self._ahead = self._ahead.pop(stretch, None), {}
        mapped = ahead.result() if ahead else _map(self._file, self._streamed[stretch], self._wholly_read[stretch])
        del ahead
        later = [*range(stretch + 1, len(self._streamed)), *range(stretch + 1)]
        following = next(n for n in later if self._streamed[n])
        self._ahead[following] = self._reader.submit(
            _map, self._file, self._streamed[following], self._wholly_read[following]
        )
        for matrix, mapping in mapped.items():
            matrix.address.value = address_of(np.frombuffer(mapping, np.uint8))
        try:
            yield
        finally:
            for mapping in mapped.values():
                mapping.close()


def _map(file: TileFile, matrices: Sequence[Matrix], wholly_read: set[Matrix]) -> Mapped:
    return {matrix: file.map(matrix, matrix in wholly_read) for matrix in matrices}
