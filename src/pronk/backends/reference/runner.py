"""The NumPy operations behind the Runner seam, with a paged cache."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from pronk.backends.common.blends import adapted_roles, group_rows
from pronk.backends.common.checks import check_batch
from pronk.backends.common.settings import KvType, Settings
from pronk.backends.reference.ops import Floats, History, NumpyOps
from pronk.model import decoder as steps
from pronk.model.adapters.lora import adaptable
from pronk.model.parts import Decoder
from pronk.model.runner import PAGE_SIZE, Batch, Finished
from pronk.quant.tensor import Tensor


class ReferenceRunner:
    def __init__(self, decoder: Decoder, settings: Settings) -> None:
        self.spec = settings.spec_of(decoder, adapts=True)
        self._decoder, self._layers = decoder, settings.layers_of(decoder)
        self._kv_type = settings.kv_type or KvType.F32
        self._floats = cache(Tensor.to_floats)
        self._group_of = {layer: n for n, group in enumerate(self.spec.cache_groups) for layer in group.layers}
        self._pages: dict[tuple[int, int], Floats] = {}  # by layer and page: [PAGE_SIZE, key and value, width]
        self._sums: dict[tuple[int, int, int], Floats] = {}  # by layer, page and place in the page

    def submit(self, batch: Batch) -> Finished:
        check_batch(batch, self.spec)
        chunks, decoder = batch.chunks, self._decoder
        if roles := adapted_roles(batch):
            decoder = adaptable(decoder, roles)
        lengths = [len(chunk.tokens) for chunk in chunks]
        ops = NumpyOps(
            tokens=np.array([token for chunk in chunks for token in chunk.tokens]),
            positions=np.concatenate([chunk.start + np.arange(len(chunk.tokens)) for chunk in chunks]),
            long=np.repeat([chunk.long for chunk in chunks], lengths),
            outputs=np.concatenate(
                [np.arange(end - chunk.n_outputs, end) for chunk, end in zip(chunks, np.cumsum(lengths), strict=True)]
            ),
            remember=partial(self._remember, batch),
            accumulate=partial(self._accumulate, batch),
            floats=self._floats,
            groups=group_rows(batch, kept=False),
            kept_groups=group_rows(batch, kept=True),
        )
        with np.errstate(all="ignore"):  # the sampler reports NaN, for the one request that has it
            x = steps.embed(ops, decoder) if batch.hidden is None else batch.hidden
            for index in self._layers:
                x = steps.run_layer(ops, decoder, index, x)
            if self._layers.stop < len(decoder.layers):
                return Finished(x)
            x = steps.final_hidden(ops, decoder, x)
            return Finished(x if batch.want_hidden else steps.logits(ops, decoder, x))

    def release(self, sequence: int) -> None:
        """Pages are the engine's to reuse."""

    def _remember(self, batch: Batch, layer: int, keys: Floats, values: Floats) -> list[History]:
        heads, group = self._decoder.layers[layer].attention.heads, self._group_of[layer]
        entries = iter(self._round(np.stack([keys, values], axis=1), heads.size))
        for chunk in batch.chunks:
            for position in range(chunk.start, chunk.start + len(chunk.tokens)):
                key = layer, chunk.pages[group][position // PAGE_SIZE]
                if key not in self._pages:
                    self._pages[key] = np.zeros((PAGE_SIZE, 2, keys.shape[1]), np.float32)
                self._pages[key][position % PAGE_SIZE] = next(entries)

        histories, row = [], 0
        for chunk in batch.chunks:
            first, end = max(0, chunk.start + 1 - (heads.window or self.spec.context)), chunk.start + len(chunk.tokens)
            pages = chunk.pages[group][first // PAGE_SIZE : -(-end // PAGE_SIZE)]
            seen = np.concatenate([self._pages[layer, page] for page in pages])[first % PAGE_SIZE :][: end - first]
            histories.append(
                History(slice(row, row + len(chunk.tokens)), np.arange(first, end), seen[:, 0], seen[:, 1])
            )
            row += len(chunk.tokens)
        return histories

    def _accumulate(self, batch: Batch, layer: int, x: Floats) -> Floats:
        def place(pages: Sequence[int], position: int) -> tuple[int, int, int]:
            return layer, pages[position // PAGE_SIZE], position % PAGE_SIZE

        sums: list[Floats] = []
        for chunk in batch.chunks:
            pages = chunk.pages[self._group_of[layer]]
            for position in range(chunk.start, chunk.start + len(chunk.tokens)):
                sums.append(x[len(sums)] + (self._sums[place(pages, position - 1)] if position else 0))
                self._sums[place(pages, position)] = sums[-1]
        return np.array(sums)

    def _round(self, entries: Floats, head_size: int) -> Floats:
        """Lose what a cache of this type loses."""
        if self._kv_type is KvType.Q8:
            by_head = entries.reshape(-1, head_size)
            scale = np.maximum(np.abs(by_head).max(-1, keepdims=True), np.float32(1e-30)) / np.float32(127)
            return np.asarray(np.rint(by_head / scale) * scale).reshape(entries.shape)
        return entries.astype(np.float16).astype(np.float32) if self._kv_type is KvType.F16 else entries
