"""Decode any weight format in NumPy, straight from its description."""

import numpy as np
from numpy.typing import NDArray

from pronk.quant.formats import BF16, F16, BlockFormat, Field, FloatFormat, WeightFormat, field_bits


def decode(rows: NDArray[np.uint8], weight_format: WeightFormat) -> NDArray[np.float32]:
    """[n, row bytes] as stored -> [n, columns] in float32."""
    rows = np.ascontiguousarray(rows)
    if weight_format is BF16:
        return np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if isinstance(weight_format, FloatFormat):
        return rows.view(np.float16 if weight_format is F16 else np.float32).astype(np.float32)
    if isinstance(weight_format, BlockFormat):
        return _decode_blocks(rows.reshape(-1, weight_format.block_bytes), weight_format).reshape(len(rows), -1)
    import gguf  # slow to import, and needed only for its codebooks

    return gguf.dequantize(rows, gguf.GGMLQuantizationType(weight_format.gguf_id)).astype(np.float32, copy=False)


def _decode_blocks(blocks: NDArray[np.uint8], form: BlockFormat) -> NDArray[np.float32]:
    n_groups = form.block // form.group
    codes = _read_field(blocks, form.codes, form.block, form.signed_codes)
    values = np.array(form.levels, np.float32)[codes].reshape(len(blocks), n_groups, form.group)
    if form.d_is_exponent:
        scale = np.ldexp(np.float32(1), blocks[:, form.d_at, None].astype(np.int32) - 128)
    else:
        scale = _read_half(blocks, form.d_at)
    if form.scales:
        steps = _read_field(blocks, form.scales, n_groups, form.signed_scales)
        scale = scale * (steps.astype(np.float32) - form.scale_zero)
    values *= scale[..., None]
    if form.dmin_at is not None:
        minimum = _read_half(blocks, form.dmin_at) * (-1 if form.adds_minimum else 1)
        if form.minimums:
            minimum = minimum * _read_field(blocks, form.minimums, n_groups, signed=False)
        values -= minimum[..., None]
    return values


def _read_half(blocks: NDArray[np.uint8], at: int) -> NDArray[np.float32]:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _read_field(blocks: NDArray[np.uint8], field: Field, count: int, signed: bool) -> NDArray[np.uint8]:
    items, low = np.zeros((len(blocks), count), np.uint8), 0
    for run in field:
        byte, shift = np.array([run.place(i) for i in range(count)]).T
        items |= (blocks[:, byte] >> shift.astype(np.uint8) & (1 << run.width) - 1) << low
        low += run.width
    return items ^ np.uint8(1 << field_bits(field) - 1) if signed else items
