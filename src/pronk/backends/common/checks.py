"""The last line of defence before kernels, which trust their indices."""

from collections.abc import Sequence

from pronk.errors import OptionError, UnsupportedError
from pronk.model.runner import PAGE_SIZE, Batch, RunnerSpec

CANNOT_ADAPT = "this device cannot choose adapters for each request; merge one at load instead"


def check_tokens(tokens: Sequence[int], vocab_size: int) -> None:
    if not len(tokens):
        raise OptionError("there are no tokens to run")
    if min(tokens) < 0 or max(tokens) >= vocab_size:
        wrong = next(token for token in tokens if not 0 <= token < vocab_size)
        raise OptionError(f"token id {wrong} is outside the vocabulary of {vocab_size}")


def check_batch(batch: Batch, spec: RunnerSpec) -> tuple[int, int]:
    """The batch's numbers of tokens and of outputs, if it is within the runner's limits."""
    n_tokens = n_outputs = 0
    for chunk in batch.chunks:
        check_tokens(chunk.tokens, spec.vocab_size)
        end = chunk.start + len(chunk.tokens)
        if chunk.start < 0 or end > spec.context or not 0 <= chunk.n_outputs <= len(chunk.tokens):
            raise ValueError(f"positions {chunk.start} to {end} with {chunk.n_outputs} outputs do not fit the runner")
        if chunk.adapter is not None and not spec.adapts:
            raise UnsupportedError(CANNOT_ADAPT)
        for pages in chunk.pages:
            if len(pages) * PAGE_SIZE < end:
                raise ValueError(f"{len(pages)} pages do not reach position {end}")
        n_tokens += len(chunk.tokens)
        n_outputs += chunk.n_outputs
    if not 0 < n_tokens <= spec.max_tokens or n_outputs > spec.max_outputs:
        raise ValueError(f"{n_tokens} tokens with {n_outputs} outputs do not fit one step")
    return n_tokens, n_outputs
