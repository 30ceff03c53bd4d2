"""The innermost step of every product: a few scalars times a few vectors, added to sums that stay in registers."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product

from pronk.jit import Val, Var, const, fma, target


def add_outer_product(
    sums: Sequence[Sequence[Var]],
    scalar: Callable[[int], Val],
    vector: Callable[[int], Val],
    multiply_add: Callable[[Val, Val, Val], Val] = fma,
) -> None:
    """sums[i][j] += scalar(i) * vector(j), holding the shorter side in registers and streaming the other."""
    spread = sums[0][0].v.type
    scalars, vectors = cache(lambda i: const(spread, scalar(i))), cache(vector)
    for i, j in register_order(len(sums), len(sums[0])):
        sums[i][j].v = multiply_add(scalars(i), vectors(j), sums[i][j].v)


def register_order(n_scalars: int, n_vectors: int) -> list[tuple[int, int]]:
    """Every pair, ordered so that only the shorter side's values must stay in registers."""
    pairs = list(product(range(n_scalars), range(n_vectors)))
    return sorted(pairs, key=lambda pair: pair[1]) if n_scalars < n_vectors else pairs


def sum_registers() -> int:
    """How many running sums a loop may keep, leaving registers for its operands."""
    return target().registers * 3 // 4
