"""Attention over the paged cache, for prompts and single tokens alike.

Each span of positions gives each query a summary: its largest score, the sum of its weights, and its weighted
values. Summaries are folded together in order, by one task or, if the work was split, by `merge`: the same bits.
The queries of a task (its tokens, times the heads that share a KV head) are taken in tiles that share each read.
Scores are kept in units that make a weight a power of two.
"""

from math import gcd

from pronk.backends.cpu.kernels import schedule
from pronk.backends.cpu.kernels.attention_span import MIXED, TILE_QUERIES, TOP, TOTAL, UNSEEN, SpanWork, summary_floats
from pronk.backends.cpu.kernels.pages import HeadPages, PageFormat
from pronk.backends.cpu.kernels.schedule import SPAN
from pronk.jit import (
    Body,
    Ptr,
    Val,
    const,
    f32,
    fma,
    i32,
    i64,
    kernel,
    loop,
    maximum,
    minimum,
    scratch,
    spans,
    target,
    when,
)
from pronk.jit.maths import exp2
from pronk.model.parts import Heads

_BLOCK_QUERIES = 96  # whose summaries are kept at once


@kernel(f32.ptr, f32.ptr, i64, i64.ptr, i64, i32.ptr, i64.ptr, i64.ptr, f32.ptr)
def attend(heads: Heads, form: PageFormat) -> Body:
    """An item is one task of one KV head. Successive items read the same pages, or the ones that follow."""
    sharing, floats = heads.n_heads // heads.n_kv_heads, summary_floats(heads.size)

    def body(
        item: Val, q: Ptr, out: Ptr, stride: Val, tasks: Ptr, n_tasks: Val,
        rows: Ptr, chunks: Ptr, cache: Ptr, partials: Ptr,
    ) -> None:  # fmt: skip
        task, kv_head = tasks + item % n_tasks * schedule.TASK_WORDS, item // n_tasks
        first_row, partial = task[schedule.FIRST_ROW], task[schedule.PARTIAL]
        row = rows + first_row * schedule.ROW_WORDS
        pages = HeadPages.of(form, cache, chunks + row[schedule.CHUNK], kv_head)
        queries, summaries = scratch(f32, _BLOCK_QUERIES * heads.size), scratch(f32, _BLOCK_QUERIES * floats)
        work = SpanWork(heads, pages)

        def head_of(query: Val) -> Val:
            return kv_head * sharing + query % sharing

        def position_of(query: Val) -> Val:
            return row[schedule.POSITION].to(i64) + query // sharing

        def offset_of(query: Val) -> Val:
            return (first_row + query // sharing) * stride + head_of(query) * heads.size

        n_queries = task[schedule.N_ROWS] * sharing
        with loop(0, n_queries, _BLOCK_QUERIES) as block:
            count = minimum(n_queries - block, _BLOCK_QUERIES)
            with loop(0, count) as n:
                _clear(summaries + n * floats, heads.size)
                work.prepare(queries + n * heads.size, q + offset_of(block + n))
            with loop(task[schedule.FIRST_SPAN], task[schedule.END_SPAN]) as span:
                work.begin(span * SPAN, position_of(n_queries - 1))
                with loop(0, count, TILE_QUERIES) as n:
                    in_tile, step = minimum(count - n, TILE_QUERIES), gcd(sharing, TILE_QUERIES)
                    for size in range(step, TILE_QUERIES + 1, step):
                        with when(in_tile == size):
                            positions = [position_of(block + n + i) for i in range(size)]
                            work.summarise(queries + n * heads.size, positions, span * SPAN, n == 0)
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
    summary[TOP], summary[TOTAL] = UNSEEN, 0.0
    for at, n in spans(size, target().lanes):
        summary[MIXED + at] = const(f32[n], 0)


def _fold(summary: Ptr, later: Ptr, size: int) -> None:
    tops = summary.load(TOP, 1).pick([0, 1], later.load(TOP, 1))
    top = maximum(tops[0], tops[1])
    shares = exp2(tops - top)
    summary[TOP], summary[TOTAL] = top, fma(later[TOTAL], shares[1], summary[TOTAL] * shares[0])
    for at, n in spans(size, target().lanes):
        summary[MIXED + at] = fma(later.load(MIXED + at, n), shares[1], summary.load(MIXED + at, n) * shares[0])


def _conclude(summary: Ptr, out: Ptr, size: int) -> None:
    inverse = 1.0 / summary[TOTAL]
    for at, n in spans(size, target().lanes):
        out[at] = summary.load(MIXED + at, n) * inverse
