# mypy: ignore-errors
"""Paged flash attention. Keys and values are each [pages, heads, positions, size]."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from pronk.backends.common.gpu import step as table
from pronk.backends.cuda.kernels.basics import (
    N_TOKENS,
    PAGE_SIZE,
    POSITION,
    as_float,
    dot,
    measure,
    narrow,
    normalised,
    page_table,
    record,
    store,
    tanh,
)
from pronk.backends.cuda.kernels.machine import await_inputs

_N_TASKS, _N_SPLITS, _MAX_SPLITS = map(tl.constexpr, (table.N_TASKS, table.N_SPLITS, table.MAX_SPLITS))
_TASK_ROW, _TASK_LENGTH, _ANGLES = map(tl.constexpr, (table.TASK_ROW, table.TASK_LENGTH, table.ANGLES))
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are powers of two, which a card raises in one instruction
_LOWEST = tl.constexpr(-1e30)  # finite, so that a query which sees no key in a block gets no NaN


@dataclass(frozen=True)
class Heads:
    n_heads: int
    n_kv_heads: int
    size: int
    cached_size: int
    block: int  # a power of two that holds the size
    q_stride: int
    kv_stride: int
    group: int  # of the cache


@triton.jit
def _homes(pages, positions, kv_head, H: tl.constexpr):
    """The numbers of these positions' entries in the cache."""
    positions = positions.to(tl.uint32)  # or dividing must mind the sign
    page = tl.load(pages + (positions // PAGE_SIZE).to(tl.int32))
    return (page * H.n_kv_heads + kv_head) * PAGE_SIZE + (positions % PAGE_SIZE).to(tl.int32)


@triton.jit
def _turned(head, gain, angles, H: tl.constexpr, NORM: tl.constexpr, N_PAIRS: tl.constexpr):
    own = tl.arange(0, H.block)
    mean, factor = measure(head, NORM)
    v = normalised(head, gain, own, own < H.size, mean, factor, NORM)
    if N_PAIRS != 0:
        turns, leads = own < 2 * N_PAIRS, own < N_PAIRS
        partner = normalised(head, gain, tl.where(leads, own + N_PAIRS, own - N_PAIRS), turns, mean, factor, NORM)
        cos, sin = as_float(tl.load(angles + own % N_PAIRS)), as_float(tl.load(angles + N_PAIRS + own % N_PAIRS))
        v = tl.where(turns, v * cos + tl.where(leads, -partner, partner) * sin, v)
    return v


@triton.jit
def _keep(v, cache, scales, home, SIDE: tl.constexpr, H: tl.constexpr):
    own = tl.arange(0, H.block)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(v)), 1e-30) / 127
        tl.store(scales + home * 2 + SIDE, scale)
        v = tl.floor(v / scale + 0.5)
    store(cache + home.to(tl.int64) * H.cached_size + own, v, own < H.cached_size)


# fmt: off
@triton.jit
def remember(
    step, q, k, v, q_gain, k_gain, out, keys, values, scales,
    H: tl.constexpr, Q_NORM: tl.constexpr, K_NORM: tl.constexpr, N_PAIRS: tl.constexpr, ANGLES_AT: tl.constexpr,
):
    # fmt: on
    """A program has one head of q, k or v."""
    row, head, own = tl.program_id(0), tl.program_id(1), tl.arange(0, H.block)
    if row < tl.load(step + N_TOKENS):
        angles, kv_head = step + record(step, row, _ANGLES) + ANGLES_AT, tl.maximum(head - H.n_heads, 0) % H.n_kv_heads
        home = _homes(page_table(step, row, H.group), record(step, row, POSITION), kv_head, H)
        await_inputs()
        if head < H.n_heads:
            at = row * H.q_stride + head * H.size
            tl.store(out + at + own, _turned(q + at, q_gain, angles, H, Q_NORM, N_PAIRS), own < H.size)
        else:
            at = row * H.kv_stride + kv_head * H.size
            if head < H.n_heads + H.n_kv_heads:
                _keep(_turned(k + at, k_gain, angles, H, K_NORM, N_PAIRS), keys, scales, home, 0, H)
            else:
                _keep(tl.load(v + at + own, own < H.size, 0.0), values, scales, home, 1, H)


@triton.jit
def _recall(cache, homes, H: tl.constexpr):
    """[keys, block], in a type that tensor cores take."""
    own = tl.arange(0, H.block)[None, :]
    v = tl.load(cache + homes[:, None].to(tl.int64) * H.cached_size + own, own < H.cached_size, 0)
    if v.dtype == tl.int8:
        v = v.to(tl.float16)
    return v


# fmt: off
@triton.jit
def attend(
    step, q, keys, values, scales, out,
    H: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, SUMMARY: tl.constexpr,
    PARTS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):
    # fmt: on
    """A program has `QUERIES` of a task's rows and heads, all of one key head, and one split of their keys."""
    SHARING: tl.constexpr = H.n_heads // H.n_kv_heads
    kv_head, split = tl.program_id(1), tl.program_id(2)
    n_tasks = tl.load(step + _N_TASKS)
    # What the compiler would hoist out of this loop takes registers that the inner one needs.
    for task in tl.range(tl.program_id(0) // PARTS, n_tasks, tl.num_programs(0) // PARTS, disable_licm=True):
        top, length = record(step, task, _TASK_ROW), record(step, task, _TASK_LENGTH)
        position, pages = record(step, top, POSITION), page_table(step, top, H.group)
        queries, own = tl.program_id(0) % PARTS * QUERIES + tl.arange(0, QUERIES), tl.arange(0, H.block)[None, :]
        offsets, heads = queries // SHARING, kv_head * SHARING + queries % SHARING
        at = ((top + offsets) * H.q_stride + heads * H.size)[:, None] + own
        inside = (offsets < length)[:, None] & (own < H.size)
        await_inputs()
        asked = tl.load(q + at, inside, 0.0)
        if keys.dtype.element_ty != tl.float32:
            asked = narrow(asked, tl.float16)

        oldest, end = tl.maximum(position + 1 - WINDOW, 0), position + length
        per_split = tl.cdiv(tl.cdiv(end - oldest, tl.num_programs(2)), KEYS) * KEYS
        start = oldest + split * per_split
        stop = tl.minimum(start + per_split, end)
        peak, total = tl.full([QUERIES], _LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
        mix = tl.full([QUERIES, H.block], 0, tl.float32)
        for first in range(start, stop, KEYS):
            positions = first + tl.arange(0, KEYS)
            homes = _homes(pages, tl.minimum(positions, stop - 1), kv_head, H)  # what lies past it may be NaN
            scores = dot(asked, tl.trans(_recall(keys, homes, H)), tl.zeros([QUERIES, KEYS], tl.float32))
            if scales is not None:
                scores *= tl.load(scales + homes * 2)[None, :]
            if SOFTCAP != 0:
                scores = tanh(scores * (SCALE / SOFTCAP)) * (SOFTCAP * _LOG2_E)
            else:
                scores *= SCALE * _LOG2_E
            distance = (position + offsets)[:, None] - positions[None, :]
            seen = distance.to(tl.uint32) < WINDOW  # a split ends inside a block only where the task ends
            scores = tl.where(seen, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * kept + tl.sum(weights, 1)
            if scales is not None:
                weights *= tl.load(scales + homes * 2 + 1)[None, :]
            mix = dot(weights, _recall(values, homes, H), mix * kept[:, None])

        if SUMMARY == 0:
            store(out + at, mix / total[:, None], inside)
        else:
            summaries = out + (((top + offsets) * H.n_heads + heads) * tl.num_programs(2) + split) * SUMMARY
            tl.store(summaries[:, None] + own, mix, inside)
            tl.store(summaries + H.cached_size, peak, offsets < length)
            tl.store(summaries + H.cached_size + 1, total, offsets < length)


@triton.jit
def merge(step, x, out, SIZE: tl.constexpr, STRIDE: tl.constexpr, SUMMARY: tl.constexpr, BLOCK: tl.constexpr):
    row, head, n_splits = tl.program_id(0), tl.program_id(1), tl.load(step + _N_SPLITS)
    if row < tl.load(step + N_TOKENS):
        await_inputs()
        splits, own = tl.arange(0, _MAX_SPLITS), tl.arange(0, BLOCK)
        summaries, used = x + ((row * tl.num_programs(1) + head) * n_splits + splits) * SUMMARY, splits < n_splits
        peaks = tl.load(summaries + SUMMARY - 4, used, _LOWEST)
        shares = tl.exp2(peaks - tl.max(peaks))
        total = tl.sum(shares * tl.load(summaries + SUMMARY - 3, used, 0.0))
        mixes = tl.load(summaries[:, None] + own[None, :], used[:, None] & (own < SIZE)[None, :], 0.0)
        store(out + row * STRIDE + head * SIZE + own, tl.sum(mixes * shares[:, None], 0) / total, own < SIZE)
