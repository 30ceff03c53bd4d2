"""Measure how much each column of each matrix matters, by running calibration text."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from pronk.backends.reference.forward import uncached_ops
from pronk.backends.reference.ops import Floats, NumpyOps
from pronk.model import decoder as steps
from pronk.model.parts import Decoder, Linear
from pronk.model.quantize import Importance, Place, place
from pronk.quant.tensor import Tensor

TEXTS_AT_ONCE = 8  # which pass a layer before the next, so that only one layer is ever decoded


def measure_importance(decoder: Decoder, texts: Sequence[Sequence[int]], progress: Callable[[], object]) -> Importance:
    """The sum of squares of each input column."""
    sums: dict[Place, Floats] = defaultdict(lambda: np.zeros(1, np.float32))

    def note(x: Floats, linear: Linear) -> None:
        sums[place(linear)] = sums[place(linear)] + (x * x).sum(0)

    class Watching(NumpyOps):
        def linear(self, x: Floats, linear: Linear) -> Floats:
            note(x, linear)
            return super().linear(x, linear)

    floats = cache(Tensor.to_floats)

    for first in range(0, len(texts), TEXTS_AT_ONCE):
        some = texts[first : first + TEXTS_AT_ONCE]
        passes = [Watching(**vars(replace(uncached_ops(decoder, tokens), floats=floats))) for tokens in some]
        states = [steps.embed(ops, decoder) for ops in passes]
        for index in range(len(decoder.layers)):
            for n, ops in enumerate(passes):
                states[n] = steps.run_layer(ops, decoder, index, states[n])
                progress()
            floats.cache_clear()
        for ops, state in zip(passes, states, strict=True):
            note(steps.final_hidden(ops, decoder, state), decoder.head)
    return dict(sums)
