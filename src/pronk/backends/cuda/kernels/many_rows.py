# mypy: ignore-errors
"""A block of input rows times a block of weights, on tensor cores.

A small block has too few outputs to share among warps. So if `P.shares` is more than 1, each warp takes its own
share of the columns, along a first axis, and their sums are added at the end.
"""

import triton
import triton.language as tl

from pronk.backends.cuda.kernels.basics import dot, narrow
from pronk.backends.cuda.kernels.unpack import STRIP, TILE, decode, find_strips, within


@triton.jit
def many_rows(rows, tile, up_tile, rows_left, P: tl.constexpr, W: tl.constexpr, UP: tl.constexpr):
    """[tokens, rows] for the weights from `tile` on, and for any second matrix."""
    own = tl.arange(0, P.block_columns // P.shares)
    if P.shares == 1:
        across, down, rows = own[None, :], own[:, None], rows[:, None]
        total = tl.full([P.block_tokens, P.block_rows], 0, tl.float32)
    else:
        own = tl.arange(0, P.shares)[:, None] * own.shape[0] + own[None, :]
        across, down, rows = own[:, None, :], own[:, :, None], rows[None, :, None]
        total = tl.full([P.shares, P.block_tokens, P.block_rows], 0, tl.float32)
    up = total
    for start in range(0, W.n_columns, P.block_columns):
        if W.n_columns % P.block_columns == 0:
            v = tl.load(rows + start + across)
        else:
            v = tl.load(rows + start + across, start + across < P.x_stride, 0.0)
        total = dot(v, _operand(tile, start, down, rows_left, P, W), total)
        if UP is not None:
            up = dot(v, _operand(up_tile, start, down, rows_left, P, UP), up)
    if P.shares != 1:
        total, up = tl.sum(total, 0), tl.sum(up, 0)
    return total, up


@triton.jit
def _tile_offsets(rows, rows_left, W: tl.constexpr):
    """Past the end the last tile is repeated, so no load needs a mask."""
    return tl.minimum(rows // TILE, (rows_left - 1) // TILE) * W.tile_size


@triton.jit
def _operand(tile, start, down, rows_left, P: tl.constexpr, W: tl.constexpr):
    if W.bits == 0:
        rows, columns = tl.arange(0, P.block_rows), within(start + down, P.block_columns, W.stored_columns)
        w = tl.load(tile + columns * TILE + (_tile_offsets(rows, rows_left, W) + rows % TILE))
    else:
        # Neighbouring threads take neighbouring strips, or Triton would store them to shared memory value by value.
        OWN: tl.constexpr = P.block_columns // P.shares // STRIP
        each = tl.arange(0, P.shares * P.block_rows * OWN)
        rows, strips = each // OWN % P.block_rows, start // STRIP + each // (OWN * P.block_rows) * OWN + each % OWN
        strips = within(strips, P.shares * OWN, W.n_columns // STRIP)
        found = find_strips(tile + _tile_offsets(rows, rows_left, W), strips, rows % TILE, W)
        w = narrow(decode(found, W), tl.bfloat16)
        if P.shares == 1:
            w = tl.trans(tl.reshape(w, [P.block_rows, OWN * STRIP]))
        else:
            w = tl.permute(tl.reshape(w, [P.shares, P.block_rows, OWN * STRIP]), 0, 2, 1)
    return w
