"""Loops and branches that become machine code. Python's own `for` and `if` unroll and fold while tracing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pronk.jit.memory import Var
from pronk.jit.trace import emit, tracing
from pronk.jit.values import Val, as_index


@contextmanager
def while_(condition: Callable[[], Val]) -> Iterator[None]:
    head, body, after = (tracing.get().new_name() for _ in range(3))
    emit(f"br label %{head}\n{head}:")
    emit(f"br {condition()}, label %{body}, label %{after}\n{body}:")
    yield
    emit(f"br label %{head}\n{after}:")


@contextmanager
def loop(start: Val | int, stop: Val | int, step: Val | int = 1) -> Iterator[Val]:
    """Like `range` with a positive step; the index is 64 bits wide."""
    index, end = Var(as_index(start)), as_index(stop)
    with while_(lambda: index.v < end):
        yield index.v
        index.v += as_index(step)


@contextmanager
def when(condition: Val) -> Iterator[None]:
    body, after = (tracing.get().new_name() for _ in range(2))
    emit(f"br {condition}, label %{body}, label %{after}\n{body}:")
    yield
    emit(f"br label %{after}\n{after}:")


def spans(count: int, lanes: int) -> Iterator[tuple[Val, int]]:
    """Cover `count` elements with (offset, length): a machine loop over whole vectors, then the short rest."""
    whole = count // lanes * lanes
    if whole:
        with loop(0, whole, lanes) as offset:
            yield offset, lanes
    if count > whole:
        yield as_index(whole), count - whole
