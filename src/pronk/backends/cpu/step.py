"""The memory through which a batch reaches the kernels. Filling it is all the Python that a step runs."""

import struct
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.memory import reserve
from pronk.backends.cpu.kernels import rope as rope_kernels
from pronk.backends.cpu.kernels import schedule
from pronk.backends.cpu.kernels.matmul import GROUP_WORDS
from pronk.jit import Call, Slot
from pronk.model.parts import Rope
from pronk.model.runner import Batch, RunnerSpec

_TASKS_PER_THREAD = 4


@dataclass(frozen=True, eq=False)
class Rows:
    """A set of rows whose number is known only when a step runs, in the groups that a product takes."""

    capacity: int
    count: Slot
    groups: NDArray[np.int64]
    n_groups: Slot

    @staticmethod
    def plain(capacity: int) -> "Rows":
        """One group that holds every row."""
        groups = np.zeros(GROUP_WORDS, np.int64)
        return Rows(capacity, Slot.from_buffer(groups.data, groups.nbytes - 8), groups, Slot(1))


@dataclass(frozen=True)
class Tasks:
    """Attention's work in the layers of one cache group."""

    tasks: NDArray[np.int64]
    n_tasks: Slot
    merges: NDArray[np.int64]
    n_merges: Slot


class StepInputs:
    def __init__(self, spec: RunnerSpec, threads: int) -> None:
        self.token_rows, self.output_rows = Rows.plain(spec.max_tokens), Rows.plain(spec.max_outputs)
        self.tokens, self.outputs = np.zeros(spec.max_tokens, np.int32), np.zeros(spec.max_outputs, np.int32)
        self.rows = np.zeros((spec.max_tokens, schedule.ROW_WORDS), np.int32)
        chunk_words = schedule.TABLES + len(spec.cache_groups)
        self.chunks = np.zeros((spec.max_tokens, chunk_words), np.int64)
        self._n_chunks, self._chunk_format = Slot(), struct.Struct(f"{chunk_words}q")
        self._token_memory, self._chunk_memory = self.tokens.data, self.chunks.data
        self._angles: dict[Rope, NDArray[np.float32]] = {}

        batch: list[Any] = [self.chunks, self._n_chunks, chunk_words]
        self.calls = [Call(schedule.list_rows(), [*batch, self.rows, self.outputs])]  # before any layer's
        self.tasks = []
        plenty = _TASKS_PER_THREAD * threads if threads > 1 else 0
        for group in spec.cache_groups:
            tasks = reserve((spec.max_tokens + schedule.MAX_PARTIALS, schedule.TASK_WORDS), np.int64)
            work = Tasks(tasks, Slot(), np.zeros((spec.max_tokens, schedule.MERGE_WORDS), np.int64), Slot())
            lists: list[Any] = [work.tasks, work.n_tasks.pointer, work.merges, work.n_merges.pointer]
            window = group.window or spec.context
            self.calls.append(Call(schedule.list_tasks(), [*batch, window, plenty, *lists], overlaps=True))
            self.tasks.append(work)

    def angles(self, rope: Rope) -> NDArray[np.float32]:
        """Each row's cosines and sines, computed once a step for all the layers that share `rope`."""
        if rope not in self._angles:
            n_pairs = len(rope.frequencies)
            self._angles[rope] = table = np.zeros((self.token_rows.capacity, 2, n_pairs), np.float32)
            frequencies = np.array([rope.frequencies, rope.long_frequencies or rope.frequencies], np.float64)
            args: list[Any] = [self.rows, self.chunks, frequencies, rope.magnitude, table]
            self.calls.append(Call(rope_kernels.angles(n_pairs), args, self.token_rows.count))
        return self._angles[rope]

    def fill(self, batch: Batch, n_tokens: int, n_outputs: int) -> None:
        row = offset = 0
        chunk_format = self._chunk_format
        for chunk in batch.chunks:
            count = len(chunk.tokens)
            _token_format(count).pack_into(self._token_memory, 4 * row, *chunk.tokens)
            tables = [pages.buffer_info()[0] for pages in chunk.pages]
            chunk_format.pack_into(self._chunk_memory, offset, count, chunk.start, chunk.n_outputs, chunk.long, *tables)
            row += count
            offset += chunk_format.size
        self._n_chunks.value = len(batch.chunks)
        self.token_rows.count.value, self.output_rows.count.value = n_tokens, n_outputs


@cache
def _token_format(count: int) -> struct.Struct:
    return struct.Struct(f"{count}i")
