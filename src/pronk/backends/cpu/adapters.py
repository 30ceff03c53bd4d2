"""The tables through which a batch's adapters reach the kernels. Adapters are read in place, never copied."""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.blends import RowGroup, group_rows
from pronk.backends.common.memory import reserve
from pronk.backends.cpu.kernels.low_rank import TERM_WORDS, UPDATE_WORDS
from pronk.backends.cpu.step import Rows, StepInputs
from pronk.jit import Slot, address_of
from pronk.model.adapters.lora import MAX_BLEND_ADAPTERS, Adapter
from pronk.model.parts import Decoder, Linear, find
from pronk.model.runner import Batch

_TERM_ROWS = 24  # a prompt's rows are cut into terms of this many, so that threads can share them


class Terms:
    """The adapters' work on one set of rows, laid out as `kernels.low_rank` describes."""

    def __init__(self, capacity: int) -> None:
        self.words, self.count = reserve((capacity * MAX_BLEND_ADAPTERS, TERM_WORDS), np.int64), Slot()
        self.bounds, self.n_groups = np.zeros(capacity + 1, np.int64), Slot()
        self._rows = np.zeros(capacity, np.int64)
        self._rows_address = address_of(self._rows)

    def fill(self, groups: list[RowGroup], tables: WeakKeyDictionary[Adapter, NDArray[np.int64]]) -> None:
        self._weights = [np.array(group.weights, np.float32) for group in groups]  # the words point into these
        words: list[tuple[int, ...]] = []
        bounds, top, inner = [0], 0, 0
        for group, weights in zip(groups, self._weights, strict=True):
            self._rows[top : top + len(group.rows)] = group.rows
            n_rows, n_slots, n_adapters = weights.shape
            row_step, slot_step = n_slots * n_adapters, n_adapters * (n_slots > 1)
            for first in range(0, n_rows, _TERM_ROWS):
                rows, height = self._rows_address + 8 * (top + first), min(_TERM_ROWS, n_rows - first)
                address = address_of(weights) + 4 * first * row_step
                for n, adapter in enumerate(group.adapters):
                    words.append(
                        (address_of(tables[adapter]), rows, height, address + 4 * n, row_step, slot_step, inner)
                    )
                    inner += height * adapter.rank
                bounds.append(len(words))
            top += n_rows
        if words:
            self.words[: len(words)], self.bounds[: len(bounds)] = words, bounds
        self.count.value, self.n_groups.value = len(words), len(bounds) - 1


class AdapterInputs:
    def __init__(self, decoder: Decoder, step: StepInputs) -> None:
        sites = dict.fromkeys(linear.site for linear in find(decoder, Linear))
        self.sites = {site: number for number, site in enumerate(sites)}
        self._step = step
        self.terms: dict[Rows, Terms] = {rows: Terms(rows.capacity) for rows in (step.token_rows, step.output_rows)}
        self._tables: WeakKeyDictionary[Adapter, NDArray[np.int64]] = WeakKeyDictionary()

    def fill(self, batch: Batch) -> None:
        for rows, terms in self.terms.items():
            groups = group_rows(batch, kept=rows is self._step.output_rows)
            for group in groups:
                for adapter in group.adapters:
                    if adapter not in self._tables:
                        self._tables[adapter] = self._describe(adapter)
            terms.fill(groups, self._tables)

    def _describe(self, adapter: Adapter) -> NDArray[np.int64]:
        table = np.zeros((len(self.sites), UPDATE_WORDS), np.int64)
        for site, update in adapter.updates.items():
            stretch = 0 if update.stretch is None else address_of(update.stretch)
            words = address_of(update.down), address_of(update.up), stretch, len(update.down), update.slot
            table[self.sites[site]] = words
        return table
