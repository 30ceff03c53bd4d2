"""Attention over the paged cache, for prompts and single tokens alike.

Each span of positions gives each query a summary: its largest score, the sum of its weights, and its weighted
values. Summaries are folded together in order, by one task or, if the work was split, by `merge`: the same bits.
The queries of a task (its tokens, times the heads that share a KV head) are taken in tiles that share each read.
Scores are kept in units that make a weight a power of two.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from operator import add

from pronk.backends.common.settings import KvType
from pronk.backends.cpu.kernels import schedule
from pronk.backends.cpu.kernels.float_product import add_outer_product, sum_registers
from pronk.backends.cpu.kernels.pages import HeadPages
from pronk.backends.cpu.kernels.schedule import SPAN
from pronk.jit import (
    Body,
    Ptr,
    Val,
    Var,
    across,
    const,
    f32,
    fma,
    i32,
    i64,
    kernel,
    lane_numbers,
    loop,
    maximum,
    minimum,
    scratch,
    select,
    spans,
    tanh,
    target,
    when,
)  # fmt: skip
from pronk.jit.maths import LOG2_E, exp2
from pronk.model.parts import Heads
from pronk.model.runner import PAGE_SIZE

_UNSEEN = -1e30
_TILE_QUERIES = 6
_BLOCK_QUERIES = 96  # whose summaries are kept at once
_TOP, _TOTAL, _MIXED = 0, 1, 16  # where a summary keeps its parts


def summary_floats(head_size: int) -> int:
    return _MIXED + -(-head_size // 16) * 16


@kernel(f32.ptr, f32.ptr, i64, i64.ptr, i32.ptr, i64.ptr, i64.ptr, f32.ptr)
def attend(heads: Heads, kv_type: KvType) -> Body:
    """An item is one KV head of one task."""
    sharing, floats = heads.n_heads // heads.n_kv_heads, summary_floats(heads.size)

    def body(
        item: Val, q: Ptr, out: Ptr, stride: Val, tasks: Ptr, rows: Ptr, chunks: Ptr, cache: Ptr, partials: Ptr
    ) -> None:
        task, kv_head = tasks + item // heads.n_kv_heads * schedule.TASK_WORDS, item % heads.n_kv_heads
        first_row, partial = task[schedule.FIRST_ROW], task[schedule.PARTIAL]
        row = rows + first_row * schedule.ROW_WORDS
        pages = HeadPages.of(kv_type, heads.size, cache, chunks + row[schedule.CHUNK], kv_head)
        queries, summaries = scratch(f32, _BLOCK_QUERIES * heads.size), scratch(f32, _BLOCK_QUERIES * floats)
        work = _Work(heads, pages, scratch(f32, _TILE_QUERIES * SPAN), scratch(f32, _TILE_QUERIES * floats))

        def head_of(query: Val) -> Val:
            return kv_head * sharing + query % sharing

        def offset_of(query: Val) -> Val:
            return (first_row + query // sharing) * stride + head_of(query) * heads.size

        n_queries = task[schedule.N_ROWS] * sharing
        with loop(0, n_queries, _BLOCK_QUERIES) as block:
            count = minimum(n_queries - block, _BLOCK_QUERIES)
            with loop(0, count) as n:
                _clear(summaries + n * floats, heads.size)
                for at, lanes in spans(heads.size, target().lanes):
                    queries[n * heads.size + at] = q.load(offset_of(block + n) + at, lanes) * (heads.scale * LOG2_E)
            with loop(task[schedule.FIRST_SPAN], task[schedule.END_SPAN]) as span, loop(0, count, _TILE_QUERIES) as n:
                in_tile, step = minimum(count - n, _TILE_QUERIES), gcd(sharing, _TILE_QUERIES)
                for size in range(step, _TILE_QUERIES + 1, step):
                    with when(in_tile == size):
                        positions = [row[schedule.POSITION].to(i64) + (block + n + i) // sharing for i in range(size)]
                        work.summarise(queries + n * heads.size, positions, span * SPAN)
                with loop(0, in_tile) as i:
                    _fold(summaries + (n + i) * floats, work.summaries + i * floats, heads.size)
            with loop(0, count) as n:
                with when(partial < 0):
                    _conclude(summaries + n * floats, out + offset_of(block + n), heads.size)
                with when(partial >= 0), loop(0, floats, 16) as at:
                    slot = (partial + (block + n) // sharing) * heads.n_heads + head_of(block + n)
                    partials[slot * floats + at] = summaries.load(n * floats + at, 16)

    return body


@kernel(i64.ptr, f32.ptr, f32.ptr, i64)
def merge(n_heads: int, head_size: int) -> Body:
    """An item is one head of one row whose work was split."""
    floats = summary_floats(head_size)

    def body(item: Val, merges: Ptr, partials: Ptr, out: Ptr, stride: Val) -> None:
        words, head, summary = merges + item // n_heads * schedule.MERGE_WORDS, item % n_heads, scratch(f32, floats)
        _clear(summary, head_size)
        with loop(0, words[schedule.N_PARTIALS]) as n:
            slot = words[schedule.FIRST_PARTIAL] + n * words[schedule.PARTIAL_STEP]
            _fold(summary, partials + (slot * n_heads + head) * floats, head_size)
        _conclude(summary, out + (words[schedule.ROW] * stride + head * head_size), head_size)

    return body


def _clear(summary: Ptr, size: int) -> None:
    summary[_TOP], summary[_TOTAL] = _UNSEEN, 0.0
    for at, n in spans(size, target().lanes):
        summary[_MIXED + at] = const(f32[n], 0)


def _fold(summary: Ptr, later: Ptr, size: int) -> None:
    tops = summary.load(_TOP, 1).pick([0, 1], later.load(_TOP, 1))
    top = maximum(tops[0], tops[1])
    shares = exp2(tops - top)
    summary[_TOP], summary[_TOTAL] = top, fma(later[_TOTAL], shares[1], summary[_TOTAL] * shares[0])
    for at, n in spans(size, target().lanes):
        summary[_MIXED + at] = fma(later.load(_MIXED + at, n), shares[1], summary.load(_MIXED + at, n) * shares[0])


def _conclude(summary: Ptr, out: Ptr, size: int) -> None:
    inverse = 1.0 / summary[_TOTAL]
    for at, n in spans(size, target().lanes):
        out[at] = summary.load(_MIXED + at, n) * inverse


@dataclass(frozen=True)
class _Work:
    """Summarises one span for one tile of queries."""

    heads: Heads
    pages: HeadPages
    scores: Ptr  # [tile, SPAN]; they become the weights
    summaries: Ptr

    def summarise(self, queries: Ptr, positions: Sequence[Val], span_start: Val) -> None:
        """Only positions that some query of the tile sees are read, so freed and unwritten ones never matter."""
        window = self.heads.window
        low = maximum(positions[0] + (1 - window), span_start) if window else span_start
        high = minimum(positions[-1] + 1, span_start + SPAN)
        high = select(high > low, high, span_start)
        first_page = select(high > low, low & -PAGE_SIZE, span_start)
        with loop(first_page, high, PAGE_SIZE) as page:
            self._score_page(
                queries, len(positions), page, minimum(page + PAGE_SIZE, high - 1), self.scores + (page - span_start)
            )
        position_of = scratch(i64, len(positions))
        for n, position in enumerate(positions):
            position_of[n] = position
        with loop(0, len(positions)) as i:
            summary = self.summaries + i * summary_floats(self.heads.size)
            self._weigh(self.scores + (i * SPAN - span_start), position_of[i], first_page, high, summary)
        self._mix(len(positions), self.scores + (0 - span_start), first_page, low, high)

    def _score_page(self, queries: Ptr, n_queries: int, page: Val, following: Val, scores: Ptr) -> None:
        lanes, size, keys = target().lanes, self.heads.size, self.pages.keys(page)
        next_keys = self.pages.keys(following)
        at_once = min(PAGE_SIZE, lanes << (sum_registers() // n_queries).bit_length() - 1)
        with loop(0, PAGE_SIZE, at_once) as left:
            sums = [[Var(const(f32[lanes], 0)) for _ in range(at_once // lanes)] for _ in range(n_queries)]
            unroll = gcd(size, 2)
            with loop(0, size, unroll) as first:
                for d in range(unroll):
                    next_keys.prefetch((first + d) * PAGE_SIZE + left)  # pages are too short for the processor to guess
                    self.pages.values(keys).prefetch((first + d) * PAGE_SIZE + left, level=2)
                    factors, row = queries + (first + d), keys + ((first + d) * PAGE_SIZE + left)
                    add_outer_product(sums, lambda i: factors[i * size], lambda j: row.load(j * lanes, lanes).to(f32))  # noqa: B023
            for i, of_query in enumerate(sums):
                for j, total in enumerate(of_query):
                    score = total.v
                    if self.pages.kv_type is KvType.Q8:
                        score *= self.pages.scales(keys).load(left + j * lanes, lanes)
                    scores[i * SPAN + j * lanes + left] = score

    def _weigh(self, scores: Ptr, position: Val, start: Val, stop: Val, summary: Ptr) -> None:
        """`scores` is indexed by position."""
        lanes, window, cap = 2 * target().lanes, self.heads.window, (self.heads.softcap or 0) * LOG2_E
        top, total = Var(const(f32[lanes], _UNSEEN)), Var(const(f32[lanes], 0))
        with loop(start, stop, lanes) as at:
            if cap:
                scores[at] = tanh(scores.load(at, lanes) * (1 / cap)) * cap
            farthest = position - at
            with when((farthest < lanes - 1) | (farthest >= window) if window else farthest < lanes - 1):
                distance = farthest.to(i32) - lane_numbers(lanes)
                seen = (distance >= 0) & (distance < window) if window else distance >= 0
                scores[at] = select(seen, scores.load(at, lanes), -3e38)  # weighs nothing even beside _UNSEEN
            top.v = maximum(scores.load(at, lanes), top.v)
        peak = across(maximum, top.v)
        with loop(start, stop, lanes) as at:
            weight = exp2(scores.load(at, lanes) - peak)
            total.v += weight
            if self.pages.kv_type is KvType.Q8:
                weight *= self.pages.scales(self.pages.keys(at)).load(PAGE_SIZE + at % PAGE_SIZE, lanes)
            scores[at] = weight
        summary[_TOP], summary[_TOTAL] = peak, across(add, total.v)

    def _mix(self, n_queries: int, weights: Ptr, first_page: Val, low: Val, high: Val) -> None:
        size = self.heads.size
        lanes = gcd(size, target().lanes)
        n_vectors = max(n for n in range(1, sum_registers() // n_queries + 1) if size // lanes % n == 0)
        with loop(0, size, n_vectors * lanes) as left:
            sums = [[Var(const(f32[lanes], 0)) for _ in range(n_vectors)] for _ in range(n_queries)]
            with loop(first_page, high, PAGE_SIZE) as page:
                values = self.pages.values(self.pages.keys(page)) + left
                with loop(maximum(page, low), minimum(page + PAGE_SIZE, high)) as at:
                    factors, row = weights + at, values + (at - page) * size
                    add_outer_product(sums, lambda i: factors[i * SPAN], lambda j: row.load(j * lanes, lanes).to(f32))
            for i, of_query in enumerate(sums):
                for j, total in enumerate(of_query):
                    self.summaries[i * summary_floats(size) + _MIXED + j * lanes + left] = total.v
