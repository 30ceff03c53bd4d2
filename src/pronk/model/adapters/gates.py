"""Train AnyMoE's gates. A gate is linear in the mean of its inputs, so it needs just one mean for each prompt."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pronk.model.adapters.fit import Floats

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def train_gates(
    means: Floats,
    experts: NDArray[np.intp],
    n_experts: int,
    *,
    learning_rate: float,
    epochs: int,
    batch_size: int,
    after_epoch: Callable[[Floats], object],
) -> tuple[Floats, Floats]:
    """Softmax regression by Adam, for every layer at once. `means` is [layers, prompts, width].

    Gives weights [layers, experts, width] and biases [layers, experts]. `after_epoch` gets each layer's mean loss.
    """
    # A few of a model's features dwarf the rest. Training on standardised ones is far quicker, and is undone after.
    centre, spread = means.mean(1, keepdims=True), means.std(1, keepdims=True)
    spread += np.float32(1e-3) * spread.mean(-1, keepdims=True) + np.float32(_EPSILON)
    inputs = np.concatenate([(means - centre) / spread, np.ones_like(means[..., :1])], axis=-1)
    targets = np.eye(n_experts, dtype=np.float32)[experts]

    weights, momentum, variance = np.zeros((3, len(means), n_experts, inputs.shape[-1]), np.float32)
    rng, step = np.random.default_rng(0), 0
    for _ in range(epochs):
        order, losses = rng.permutation(len(experts)), np.zeros(len(means), np.float32)
        for start in range(0, len(order), batch_size):
            rows, step = order[start : start + batch_size], step + 1
            x = inputs[:, rows]
            logs = _log_softmax(x @ weights.swapaxes(1, 2))
            losses -= (logs * targets[rows]).sum((1, 2))
            errors = np.exp(np.maximum(logs, -20)) - targets[rows]  # anything smaller would square to slow denormals
            gradient = (errors / len(rows)).swapaxes(1, 2) @ x
            momentum += (1 - _BETAS[0]) * (gradient - momentum)
            variance += (1 - _BETAS[1]) * (gradient * gradient - variance)
            rate = learning_rate * (1 - _BETAS[1] ** step) ** 0.5 / (1 - _BETAS[0] ** step)
            weights -= rate * momentum / (np.sqrt(variance) + _EPSILON)
        after_epoch(losses / np.float32(len(experts)))
    raw = weights[..., :-1] / spread
    return raw, weights[..., -1] - (raw * centre).sum(-1)


def choose_experts(means: Floats, weights: Floats, biases: Floats) -> NDArray[np.intp]:
    """[layers, prompts]: where each gate sends each prompt's last token."""
    return np.asarray((means @ weights.swapaxes(1, 2) + biases[:, None]).argmax(-1))


def _log_softmax(x: Floats) -> Floats:
    shifted: Floats = x - x.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
