"""Fold adapters into a model's weights, a few rows at a time and only as they are read."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pronk.model.adapters.fit import Updates, is_embedding, weight_change
from pronk.model.adapters.lora import LowRank
from pronk.model.parts import Decoder, Linear, rewrite
from pronk.model.quantize import place
from pronk.quant.decode import decode
from pronk.quant.encode import convert
from pronk.quant.formats import F32, Q8_0, FloatFormat, WeightFormat


def merge(decoder: Decoder, adapters: Sequence[tuple[Updates, float]], threads: int | None) -> Decoder:
    """The adapters apply in order, each at its weight, just as they would in a request."""
    changed = {(role, layer) for updates, _ in adapters for role, layer, _ in updates}

    def change(linear: Linear) -> Linear:
        if linear.site not in changed:  # by site, since a layer's experts must keep one format
            return linear
        own = [(updates[place(linear)], weight) for updates, weight in adapters if place(linear) in updates]
        return merge_linear(linear, own, decoder.embedding_scale, threads)

    return rewrite(decoder, Linear, change)


def merge_linear(
    linear: Linear, updates: Sequence[tuple[LowRank, float]], embedding_scale: float, threads: int | None
) -> Linear:
    base, embeds = linear.weight, is_embedding(linear)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        rows, values = slice(start, stop), decode(base.read(start, stop), base.format)
        for update, weight in updates:
            change = weight_change(linear, update.down, update.up, rows) / (embedding_scale if embeds else 1)
            if update.stretch is not None:
                change += values * (update.stretch if embeds else update.stretch[rows, None])
            values = values + weight * change
        return np.ascontiguousarray(values, np.float32).view(np.uint8)

    merged = replace(base, format=F32, read=read)
    return replace(linear, weight=convert(merged, _merged_format(base.format), threads=threads))


def _merged_format(form: WeightFormat) -> WeightFormat:
    # A coarse format would round most values straight back to what they were, and so lose the adapter.
    return form if isinstance(form, FloatFormat) else Q8_0
