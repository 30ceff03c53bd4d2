"""Fit an adapter's stored factors to a base's linear maps, checking every shape so that kernels can trust them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pronk.errors import ModelFileError
from pronk.jit import aligned_zeros
from pronk.model.adapters.lora import LowRank
from pronk.model.parts import Decoder, Linear, find
from pronk.model.quantize import Place, place
from pronk.quant.decode import decode
from pronk.quant.tensor import Tensor

Floats = NDArray[np.float32]
Updates = dict[Place, LowRank]


@dataclass(frozen=True)
class Factors:
    """One module's change, `scale * b @ a`, as a file holds it."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    magnitude: Tensor | None = None  # DoRA: [out], the length of each output's weights afterwards


def linears_by(decoder: Decoder, name: Callable[[Linear], str]) -> dict[str, list[Linear]]:
    """The parts of a fused module share a name, and come in the order of their rows."""
    named = defaultdict(list)
    for linear in find(decoder, Linear):
        named[name(linear)].append(linear)
    return dict(named)


def is_embedding(linear: Linear) -> bool:
    return linear.role == "token_embd"


def fit(factors: Factors, linears: Sequence[Linear], decoder: Decoder, where: str) -> Updates:
    """Values are copied, so the file may be overwritten afterwards, as training does."""
    sizes = [linear.weight.shape[::-1] if is_embedding(linear) else linear.weight.shape for linear in linears]
    rank, n_in, n_out = factors.a.shape[0], sizes[0][1], sum(size[0] for size in sizes)
    down, up = (
        checked_values(factors.a, (rank, n_in), where),
        checked_values(factors.b, (n_out, rank), where).T * factors.scale,
    )
    magnitude = checked_values(factors.magnitude, (n_out,), where) if factors.magnitude else None

    updates, top, down = {}, 0, _owned(down)
    for linear, (height, _) in zip(linears, sizes, strict=True):
        part, stretch = up[:, top : top + height], None
        if magnitude is not None:
            lengths = _lengths(linear, down, part)
            gain = magnitude[top : top + height] / np.where(lengths > 0, lengths, 1)
            part, stretch = part * gain, _owned(gain - 1)
        scale = decoder.embedding_scale if is_embedding(linear) else 1.0
        updates[place(linear)] = LowRank(down, _owned(part * scale), stretch)
        top += height
    return updates


def float_pieces(tensor: Tensor) -> Iterator[tuple[slice, Floats]]:
    for start, rows in tensor.pieces():
        yield slice(start, start + len(rows)), decode(rows, tensor.format)


def weight_change(linear: Linear, down: Floats, up: Floats, rows: slice) -> Floats:
    """These rows of the factors' product, laid out like the weight."""
    return down[:, rows].T @ up if is_embedding(linear) else up[:, rows].T @ down


def check_shape(tensor: Tensor, shape: tuple[int, ...], where: str) -> None:
    if tensor.shape != shape:
        sizes = f"tensor {tensor.name!r} is {list(tensor.shape)}, but this model needs {list(shape)}"
        raise ModelFileError(f"{where}: made for another base: {sizes}")


def checked_values(tensor: Tensor, shape: tuple[int, ...], where: str) -> Floats:
    check_shape(tensor, shape, where)
    if not np.isfinite(values := tensor.to_floats()).all():
        raise ModelFileError(f"{where}: tensor {tensor.name!r} holds NaN or infinity")
    return values


def _owned(values: NDArray[np.floating]) -> Floats:
    copy: Floats = aligned_zeros(values.shape, np.float32)
    copy[...] = values
    return copy


def _lengths(linear: Linear, down: Floats, up: Floats) -> Floats:
    """The length of each output's weights, once the factors' product is added."""
    squares = np.zeros(up.shape[1], np.float32)
    for rows, weights in float_pieces(linear.weight):
        squared = np.square(weights + weight_change(linear, down, up, rows))
        if is_embedding(linear):
            squares += squared.sum(0)
        else:
            squares[rows] = squared.sum(1)
    return np.sqrt(squares)
