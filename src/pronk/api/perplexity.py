"""Perplexity by llama.cpp's method, so that figures compare; and divergence from a base model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pronk.api.jobs import whole
from pronk.errors import ContextError, OptionError

if TYPE_CHECKING:
    from pronk.api.model import Model


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # one standard error

    @staticmethod
    def of(samples: list[float]) -> Estimate:
        return Estimate(float(np.mean(samples)), float(np.std(samples) / np.sqrt(max(1, len(samples) - 1))))

    def exp(self) -> Estimate:
        return Estimate(float(np.exp(self.mean)), float(np.exp(self.mean)) * self.error)


@dataclass(frozen=True)
class Quality:
    n_tokens: int  # that were scored
    perplexity: Estimate
    base_perplexity: Estimate | None = None
    divergence: Estimate | None = None  # KL of the model from the base, in nats per token
    agreement: Estimate | None = None  # how often both have the same likeliest token


def measure_quality(
    model: Model,
    text: str,
    *,
    base: Model | None = None,
    length: int = 512,
    chunks: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Quality:
    """The text is cut into chunks of `length` tokens. Each starts afresh, and only its second half is scored."""
    tokenizer, models = model.tokenizer, [model, *filter(None, [base])]
    tokens = tokenizer.encode(text, bos=tokenizer.adds_bos, special=False)
    if whole(length, "length", 4, inf) > (context := min(each.context for each in models)):
        raise ContextError(f"a chunk must have from 4 to {context:,} tokens, not {length:,}", "length")
    if len(tokens) < length:
        raise OptionError(f"the text has {len(tokens):,} tokens, but one chunk needs {length:,}")
    if base and base.tokenizer.encode(text, bos=tokenizer.adds_bos, special=False) != tokens:
        raise OptionError("the base model splits the text into other tokens, so the two cannot be compared", "base")
    if base and base.tokenizer.vocab_size != tokenizer.vocab_size:
        sizes = f"{base.tokenizer.vocab_size:,} tokens and the model {tokenizer.vocab_size:,}"
        raise OptionError(f"the base model has {sizes}, so the two cannot be compared", "base")

    n_chunks = min(whole(chunks or len(tokens), "chunks", 1, inf), len(tokens) // length)
    losses: list[list[float]] = [[] for _ in models]
    divergences, agreements = [], []
    for number in range(n_chunks):
        chunk = tokens[number * length : (number + 1) * length]
        if tokenizer.adds_bos:
            chunk[0] = tokens[0]
        targets = chunk[length // 2 + 1 :]
        predictions = [each.logits(chunk[:-1], last=len(targets))[:, : tokenizer.vocab_size] for each in models]
        for target, *rows in zip(targets, *predictions, strict=True):
            own, *others = logprobs = list(map(_log_softmax, rows))
            for of_model, row in zip(losses, logprobs, strict=True):
                of_model.append(-float(row[target]))
            for other in others:
                divergences.append(float(np.exp(other) @ (other - own)))
                agreements.append(float(own.argmax() == other.argmax()))
        if progress:
            progress(number + 1, n_chunks)
    perplexities = [Estimate.of(of_model).exp() for of_model in losses]
    return Quality(len(losses[0]), *perplexities, *map(Estimate.of, filter(None, (divergences, agreements))))


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = (logits - logits.max()).astype(np.float64)
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
