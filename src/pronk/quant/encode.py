"""Change a tensor's format, a few rows at a time and only as they are read."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pronk.errors import ModelFileError, OptionError, UnsupportedError
from pronk.jit import Call, Slot, Team, current_isa, shared_team
from pronk.quant.decode import decode
from pronk.quant.formats import F32, BlockFormat, FloatFormat, WeightFormat
from pronk.quant.quantizer import blocks_per_item, encode_blocks, encode_floats
from pronk.quant.tensor import Tensor

# How many grids the search tries for each group, without importance and with it. Time grows in proportion,
# and three times as fast with a table. The simple types are the ones that people choose for a quick start.
_TRIALS = {
    "Q4_0": (1, 24),
    "Q4_1": (1, 24),
    "Q5_0": (2, 24),
    "Q5_1": (1, 24),
    "Q8_0": (4, 4),
    "Q3_K": (12, 32),
    "IQ4_NL": (12, 14),
    "IQ4_XS": (12, 12),
    "MXFP4": (0, 0),
    "TQ2_0": (0, 0),
}
_USUAL_TRIALS = (16, 24)
_IMPORTANCE_RANGE = (1e-3, 1e5)  # of the median: no column is ignored, and none drowns the rest in float32 sums


def convert(
    tensor: Tensor, format: WeightFormat, *, importance: NDArray[Any] | None = None, threads: int | None = None
) -> Tensor:
    """`tensor` in `format`. Nothing is encoded until it is read, and the bytes depend on no thread or row count.

    `importance` is proportional to the mean square of the input that meets each column.
    """
    if format is tensor.format:
        return tensor
    if not isinstance(format, BlockFormat | FloatFormat):
        raise UnsupportedError(f"{format} can be read, but not written")
    if tensor.n_columns % format.block:
        raise OptionError(f"rows of {tensor.n_columns} in tensor {tensor.name!r} are not whole {format} blocks")
    column_weights = None if importance is None else _normalise(importance, tensor)
    team = shared_team(threads)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        out = np.empty((stop - start, format.row_bytes(tensor.n_columns)), np.uint8)
        for first, rows in tensor.slice_rows(start, stop - start).pieces():
            _encode(tensor, rows, format, out[first : first + len(rows)], column_weights, team)
        return out

    return replace(tensor, format=format, read=read)


def _normalise(importance: NDArray[Any], tensor: Tensor) -> NDArray[np.float32] | None:
    values = np.asarray(importance, np.float64)
    if values.shape != (tensor.n_columns,):
        cause = f"has {values.size} columns for tensor {tensor.name!r}, which has {tensor.n_columns}"
        raise OptionError(f"the importance matrix is for another model: it {cause}")
    if not np.isfinite(values).all() or (values < 0).any():
        raise OptionError(f"the importance of tensor {tensor.name!r} is negative, NaN or infinite")
    if not values.any():  # an expert that the calibration text never reached
        return None
    return np.clip(values / np.median(values[values > 0]), *_IMPORTANCE_RANGE).astype(np.float32)


def _encode(
    tensor: Tensor,
    rows: NDArray[np.uint8],
    form: WeightFormat,
    out: NDArray[np.uint8],
    importance: NDArray[np.float32] | None,
    team: Team,
) -> None:
    source, failed = tensor.format, Slot()
    if not isinstance(source, FloatFormat):
        with np.errstate(invalid="ignore", over="ignore"):  # reported below
            source, rows = F32, decode(rows, source).view(np.uint8)
    buffers: list[NDArray[Any]] = [np.ascontiguousarray(rows), out, failed.pointer]
    if isinstance(form, BlockFormat):
        has_importance, per_row = importance is not None, tensor.n_columns // form.block
        encoder = encode_blocks(source, form, has_importance, _TRIALS.get(form.name, _USUAL_TRIALS)[has_importance])
        n_blocks = len(rows) * per_row
        n_items = -(-n_blocks // blocks_per_item(current_isa().lanes))
        team.call(Call(encoder, [*buffers, n_blocks, importance, per_row], n_items))
    else:
        team.call(Call(encode_floats(source, form, tensor.n_columns), buffers, len(rows)))
    if failed.value:
        largest = np.abs(decode(rows, source)).max()
        cause = (
            f"a weight of {largest:.3g}, too large for {form}" if np.isfinite(largest) else "NaN or infinite weights"
        )
        raise ModelFileError(f"tensor {tensor.name!r} has {cause}")
