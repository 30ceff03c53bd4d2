"""One uncached pass over one sequence, keeping what happened inside."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pronk.backends.common.checks import check_tokens
from pronk.backends.reference.ops import Floats, History, NumpyOps
from pronk.model import decoder as steps
from pronk.model.parts import Decoder
from pronk.quant.tensor import Tensor


@dataclass(frozen=True)
class Trace:
    logits: Floats  # [tokens, vocab]
    hidden_states: list[Floats]  # [tokens, width] after the embedding, then after each layer
    attention_weights: list[Floats]  # [heads, tokens, tokens] for each layer


def uncached_ops(decoder: Decoder, tokens: Sequence[int]) -> NumpyOps:
    check_tokens(tokens, decoder.vocab_size)
    positions = np.arange(len(tokens))
    return NumpyOps(
        tokens=np.array(tokens, np.int64),
        positions=positions,
        long=np.full(len(tokens), len(tokens) > (decoder.short_context or np.inf)),
        outputs=positions,
        remember=lambda layer, keys, values: [History(slice(None), positions, keys, values)],
        accumulate=lambda layer, x: x.cumsum(0),
        floats=Tensor.to_floats,
    )


def forward(decoder: Decoder, tokens: Sequence[int]) -> Trace:
    attention_weights: list[Floats] = []
    ops = replace(uncached_ops(decoder, tokens), attention_weights=attention_weights)
    states = [steps.embed(ops, decoder)]
    for index in range(len(decoder.layers)):
        states.append(steps.run_layer(ops, decoder, index, states[-1]))
    return Trace(steps.logits(ops, decoder, steps.final_hidden(ops, decoder, states[-1])), states, attention_weights)
