"""The one table of 32-bit words through which a batch reaches the kernels, and the shape that picks its program.

The table is a header, a record for each token, and then what the records point to.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.blends import adapted_roles
from pronk.backends.common.gpu.cache import PageMap
from pronk.backends.common.gpu.kernels import Turn, ceil_div, power_of_two
from pronk.backends.common.gpu.shortlist import output_cuts, sharpness
from pronk.errors import UnsupportedError
from pronk.model.adapters.lora import Adapter, Blend
from pronk.model.parts import Attention, Rope
from pronk.model.runner import PAGE_SIZE, Batch, Chunk, RunnerSpec

N_TOKENS, N_OUTPUTS, N_TASKS, N_SPLITS = range(4)
HEADER_WORDS = RECORD_WORDS = 16
(
    TOKEN,
    POSITION,
    OUTPUT,  # in record n: the row of the nth output
    TASK_ROW,  # in record n: the first row of attention's nth task, which stays within one chunk
    TASK_LENGTH,
    ANGLES,  # where the row's cosines and sines are
    N_ADAPTERS,
    ADAPTERS,  # where their numbers on the device are
    N_SLOTS,
    SCALINGS,  # where their weights are, [slots, adapters]
    SHARPNESS,  # in record n: one over the temperature of the nth output
    PAGES,  # and on, for each cache group: where the row's page table would start, had it no window
) = range(12)

MAX_SUMMARIES = 512  # rows times splits
_KEYS_PER_SPLIT = 128
MAX_SPLITS = 32
_BUSY_WORKGROUPS = 512  # enough to fill the largest cards


@dataclass(frozen=True)
class Shape:
    """All that a program depends on. Counts are rounded up to powers of two, so that few programs serve."""

    n_tokens: int
    n_outputs: int
    keeps_all: bool = False  # every token is an output
    task_rows: int = 1
    n_splits: int = 1
    want_hidden: bool = False
    shortlists: bool = False  # the logits
    roles: frozenset[str] = frozenset()  # that adapters change
    rank: int = 0


class StepTable:
    def __init__(self, spec: RunnerSpec, attentions: list[Attention], few_rows: int, queries_per_task: int) -> None:
        if len(spec.cache_groups) > RECORD_WORDS - PAGES:
            raise UnsupportedError(f"a GPU takes up to {RECORD_WORDS - PAGES} different attention windows in a model")
        self._spec, self._few_rows = spec, few_rows
        self._maps = [PageMap(group.n_pages) for group in spec.cache_groups]
        sharing = max((each.heads.n_heads // each.heads.n_kv_heads for each in attentions), default=1)
        self._task_rows = max(1, queries_per_task // sharing)
        self._n_kv_heads = min((each.heads.n_kv_heads for each in attentions), default=1)

        # Angles come from here, in float64: a GPU's sine is poor at large positions.
        self.turns: dict[Rope, Turn] = {}
        columns: list[tuple[float, float, float, float]] = []
        for rope in dict.fromkeys(each.rope for each in attentions if each.rope):
            self.turns[rope] = Turn(len(rope.frequencies), len(columns))
            pairs = list(zip(rope.frequencies, rope.long_frequencies or rope.frequencies, strict=True))
            columns += [(*pair, phase, rope.magnitude) for phase in (np.pi / 2, 0) for pair in pairs]
        table = np.array(columns).reshape(-1, 4).T.copy()
        self._frequencies, self._phases, self._magnitudes = table[:2], table[2], table[3]

    def shape(self, batch: Batch, n_tokens: int, n_outputs: int, shortlists: bool, rank: int) -> Shape:
        chunks, spec = batch.chunks, self._spec
        rows = min(power_of_two(n_tokens), spec.max_tokens)
        task_rows = 1 if rows <= self._few_rows or n_tokens == len(chunks) else self._task_rows
        longest = max(chunk.start + len(chunk.tokens) for chunk in chunks)
        n_splits = min(
            power_of_two(ceil_div(longest, _KEYS_PER_SPLIT)),
            MAX_SPLITS,
            MAX_SUMMARIES // rows,
            _BUSY_WORKGROUPS // (ceil_div(rows, task_rows) * self._n_kv_heads),
        )
        return Shape(
            rows,
            min(power_of_two(n_outputs), spec.max_outputs),
            n_outputs == n_tokens,
            task_rows,
            max(n_splits, 1),
            batch.want_hidden,
            shortlists,
            adapted_roles(batch),
            power_of_two(rank),
        )

    def fill(
        self, batch: Batch, n_tokens: int, shape: Shape, numbers: Mapping[Adapter, int]
    ) -> tuple[NDArray[Any], int]:
        """The table, and how many pages the cache must have for it."""
        words = np.zeros((1 + n_tokens, RECORD_WORDS), np.int32)
        header, records, tail = words[0], words[1:], _Tail(words.size)
        tokens: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        tasks: list[tuple[int, int]] = []
        long: list[bool] = []
        for chunk in batch.chunks:
            top, count = len(tokens), len(chunk.tokens)
            end = top + count
            tokens.extend(chunk.tokens)
            positions += range(chunk.start, chunk.start + count)
            outputs += range(end - chunk.n_outputs, end)
            tasks += [(row, min(shape.task_rows, end - row)) for row in range(top, end, shape.task_rows)]
            long += [chunk.long] * count
            for number, (group, pages) in enumerate(zip(self._spec.cache_groups, chunk.pages, strict=True)):
                # A running mean reads the position before the chunk, whatever the window.
                first = max(0, chunk.start + 1 - max(group.window or self._spec.context, 2)) // PAGE_SIZE
                seen = np.frombuffer(pages, np.int32)[first : ceil_div(chunk.start + count, PAGE_SIZE)]
                records[top:end, PAGES + number] = tail.add(self._maps[number].places(seen)) - first
        n_pages = int(np.concatenate(tail.parts).max()) + 1

        header[: N_SPLITS + 1] = n_tokens, len(outputs), len(tasks), shape.n_splits
        records[:, TOKEN], records[:, POSITION], records[: len(outputs), OUTPUT] = tokens, positions, outputs
        records[: len(tasks), TASK_ROW : TASK_LENGTH + 1] = tasks
        radians = records[:, POSITION, None] * self._frequencies[np.array(long, np.intp)] + self._phases
        records[:, ANGLES] = tail.add_rows((np.sin(radians) * self._magnitudes).astype(np.float32))
        if shape.shortlists:
            records.view(np.float32)[: len(outputs), SHARPNESS] = list(map(sharpness, output_cuts(batch)))
        if shape.roles:
            ends = np.cumsum([len(chunk.tokens) for chunk in batch.chunks])
            for chunk, own in zip(batch.chunks, np.split(records, ends[:-1]), strict=True):
                _list_adapters(chunk, own, tail, numbers)
        return np.concatenate([words.ravel(), *tail.parts]), n_pages


class _Tail:
    """The words that follow the records."""

    def __init__(self, start: int) -> None:
        self.parts: list[NDArray[np.int32]] = []
        self._end = start

    def add(self, values: NDArray[Any]) -> int:
        self.parts.append(values.ravel().view(np.int32))
        self._end += values.size
        return self._end - values.size

    def add_rows(self, rows: NDArray[np.float32]) -> NDArray[np.int64]:
        starts: NDArray[np.int64] = self.add(rows) + np.arange(len(rows), dtype=np.int64) * rows[0].size
        return starts


def _list_adapters(chunk: Chunk, records: NDArray[np.int32], tail: _Tail, numbers: Mapping[Adapter, int]) -> None:
    if not isinstance(blend := chunk.adapter, Blend):
        return
    scalings = np.asarray([[blend.weights]] if chunk.scalings is None else chunk.scalings, np.float32)
    if len(scalings) not in (1, len(records)) or not scalings.shape[1] or scalings.shape[2] != len(blend.adapters):
        raise ValueError(f"scalings of shape {scalings.shape} do not fit their chunk")
    records[:, N_ADAPTERS], records[:, N_SLOTS] = len(blend.adapters), scalings.shape[1]
    records[:, ADAPTERS] = tail.add(np.array([numbers[adapter] for adapter in blend.adapters], np.int32))
    records[:, SCALINGS] = tail.add_rows(scalings)
