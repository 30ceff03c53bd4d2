"""Attention of a few queries over one span of positions: scores, their weights, and the weighted values.

Where the cache holds pairs of integers, the queries and the weights become 16-bit integers too. Either way a
32-bit word of them meets a 32-bit lane of the cache, so one loop serves both.
"""

from collections.abc import Sequence
from math import gcd
from operator import add

from pronk.backends.common.tiles import LONGEST
from pronk.backends.cpu.kernels.fixed_point import TINY, inverse_root, write_fixed
from pronk.backends.cpu.kernels.outer_product import add_outer_product, sum_registers
from pronk.backends.cpu.kernels.pages import HeadPages
from pronk.backends.cpu.kernels.primitives import add_halves
from pronk.backends.cpu.kernels.schedule import SPAN
from pronk.jit import (
    Ptr,
    Val,
    Var,
    across,
    const,
    f32,
    fma,
    i16,
    i32,
    i64,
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
)
from pronk.jit.maths import LOG2_E, exp2, round_to_int
from pronk.model.parts import Heads
from pronk.model.runner import PAGE_SIZE

TILE_QUERIES = 6
UNSEEN = -1e30
_PAGES = SPAN // PAGE_SIZE
TOP, TOTAL, _FACTOR, MIXED = 0, 1, 2, 16  # where a summary keeps its parts


def summary_floats(head_size: int) -> int:
    return MIXED + -(-head_size // 16) * 16


class SpanWork:
    """After `summarise`, `summaries` has one for each query."""

    def __init__(self, heads: Heads, pages: HeadPages) -> None:
        self._heads, self._pages, self._per_word = heads, pages, pages.form.interleaved
        self._word = f32 if self._per_word == 1 else i32
        self._scores = scratch(f32, TILE_QUERIES * SPAN)
        self._weights = self._scores if self._per_word == 1 else scratch(i32, TILE_QUERIES * SPAN)
        self._later_keys, self._later_values = scratch(i64, _PAGES), scratch(i64, _PAGES)
        self.summaries = scratch(f32, TILE_QUERIES * summary_floats(heads.size))

    def prepare(self, query: Ptr, q: Ptr) -> None:
        """Write `q` as `summarise` reads it, in as many floats: integers are followed by their unit."""
        size, scale = self._heads.size, self._heads.scale * LOG2_E
        if self._per_word == 1:
            for at, n in spans(size, target().lanes):
                query[at] = q.load(at, n) * scale
        else:
            query[size // 2] = write_fixed(query.view(i16), q, size) * scale

    def begin(self, span_start: Val, last: Val) -> None:
        """Note where this span's values and the next one's keys lie, up to position `last`."""
        with loop(0, _PAGES) as n:
            position = span_start + n * PAGE_SIZE
            self._later_values[n] = self._pages.values(self._pages.keys(minimum(position, last))).address
            self._later_keys[n] = self._pages.keys(minimum(position + SPAN, last)).address

    def _fetch(self, later: Ptr, turn: Val, count: int) -> None:
        """Ask for `count` elements of what is read next, as often as that many are read now.

        Its pages take turns, because they are short, and memory delivers eight streams far faster than one.
        """
        element = self._pages.form.element
        with when(self._is_first):
            piece = later.pointer(turn % _PAGES, element) + turn // _PAGES * count
            for line in range(0, count, 512 // element.bits):
                piece.prefetch(line, level=2)

    def summarise(self, queries: Ptr, positions: Sequence[Val], span_start: Val, is_first: Val) -> None:
        """Only pages that some query of the tile sees are read, so freed and unwritten ones never matter.

        The first tile of a span reads it from memory, and the others from the processor's cache.
        """
        window, self._is_first = self._heads.window, is_first
        low = maximum(positions[0] + (1 - window), span_start) if window else span_start
        high = minimum(positions[-1] + 1, span_start + SPAN)
        high = select(high > low, high, span_start)
        first_page = select(high > low, low & -PAGE_SIZE, span_start)
        scores, weights = self._scores + (0 - span_start), self._weights + (0 - span_start // self._per_word)
        with loop(first_page, high, PAGE_SIZE) as page:
            self._score_page(queries, len(positions), page, scores + page)
        position_of = scratch(i64, len(positions))
        for n, position in enumerate(positions):
            position_of[n] = position
        # A loop for each stage, so that one query's last steps overlap the next one's first.
        floats = summary_floats(self._heads.size)
        with loop(0, len(positions)) as i:
            self.summaries[i * floats + TOP] = self._mask(scores + i * SPAN, position_of[i], first_page, high)
        with loop(0, len(positions)) as i:
            self._weigh(scores + i * SPAN, first_page, high, self.summaries + i * floats)
        if self._per_word > 1:
            with loop(0, len(positions)) as i, loop(first_page, high, PAGE_SIZE) as at:
                weight = scores.load(i * SPAN + at, PAGE_SIZE) * self.summaries[i * floats + _FACTOR]
                (weights + i * SPAN).view(i16)[at] = round_to_int(weight).to(i16)
        self._mix(len(positions), weights, first_page, low, high)

    def _add_products(self, sums: list[list[Var]], words: Ptr, step: int, row: Ptr) -> None:
        """sums[i][j] += words[i * step] * the row's vector j."""
        count = sums[0][0].v.lanes * self._per_word

        def vector(j: int) -> Val:
            return row.load(j * count, count).to(f32 if self._per_word == 1 else i16)

        add_outer_product(
            sums, lambda i: words.view(self._word)[i * step], vector, fma if self._per_word == 1 else add_halves
        )

    def _score_page(self, queries: Ptr, n_queries: int, page: Val, scores: Ptr) -> None:
        lanes, size, keys, per_word = target().lanes, self._heads.size, self._pages.keys(page), self._per_word
        at_once = min(PAGE_SIZE, lanes << (sum_registers() // n_queries).bit_length() - 1)
        with loop(0, PAGE_SIZE, at_once) as left:
            sums = [[Var(const(self._word[lanes], 0)) for _ in range(at_once // lanes)] for _ in range(n_queries)]
            unroll = gcd(size // per_word, 2)
            n_turns = size // per_word // unroll
            turns_before = (page % SPAN + left) // at_once * n_turns
            with loop(0, n_turns) as turn:
                self._fetch(self._later_values, turns_before + turn, unroll * at_once * per_word)
                for d in (turn * unroll + n for n in range(unroll)):
                    self._add_products(sums, queries + d, size, keys + (d * PAGE_SIZE + left) * per_word)
            for i, of_query in enumerate(sums):
                unit = queries[i * size + size // 2] if per_word > 1 else 1.0
                for j, total in enumerate(of_query):
                    score = total.v.to(f32)
                    if self._pages.form.is_scaled:
                        score *= self._pages.scales(keys).load(left + j * lanes, lanes)
                    scores[i * SPAN + j * lanes + left] = score * unit

    def _mask(self, scores: Ptr, position: Val, start: Val, stop: Val) -> Val:
        """Cap the scores, which are indexed by position, hide those out of sight, and give the largest."""
        window, cap = self._heads.window, (self._heads.softcap or 0) * LOG2_E
        top = Var(const(f32[target().lanes], UNSEEN))
        with loop(start, stop, PAGE_SIZE) as page:
            if cap:
                scores[page] = tanh(scores.load(page, PAGE_SIZE) * (1 / cap)) * cap
            farthest = position - page
            with when((farthest < PAGE_SIZE - 1) | (farthest >= window) if window else farthest < PAGE_SIZE - 1):
                distance = farthest.to(i32) - lane_numbers(PAGE_SIZE)
                seen = (distance >= 0) & (distance < window) if window else distance >= 0
                scores[page] = select(seen, scores.load(page, PAGE_SIZE), -3e38)  # weighs nothing even beside UNSEEN
            top.v = maximum(across(maximum, scores.load(page, PAGE_SIZE), down_to=top.v.lanes), top.v)
        return across(maximum, top.v)

    def _weigh(self, scores: Ptr, start: Val, stop: Val, summary: Ptr) -> None:
        lanes, top = target().lanes, summary[TOP]
        total, squares = Var(const(f32[lanes], 0)), Var(const(f32[lanes], TINY))
        with loop(start, stop, PAGE_SIZE) as page:
            weight = exp2(scores.load(page, PAGE_SIZE) - top)
            total.v += across(add, weight, down_to=lanes)
            if self._pages.form.is_scaled:
                scaled = weight * self._pages.scales(self._pages.keys(page)).load(PAGE_SIZE, PAGE_SIZE)
                weight = select(weight == 0.0, 0.0, scaled)  # a position out of sight may hold NaN
                for part in (weight.pick(range(n, n + lanes)) for n in range(0, PAGE_SIZE, lanes)):
                    squares.v = fma(part, part, squares.v)
            scores[page] = weight
        summary[TOTAL] = across(add, total.v)
        if self._per_word > 1:
            summary[_FACTOR] = LONGEST * inverse_root(squares.v)

    def _mix(self, n_queries: int, weights: Ptr, first_page: Val, low: Val, high: Val) -> None:
        size, per_word = self._heads.size, self._per_word
        lanes = gcd(size, target().lanes)
        n_vectors = max(n for n in range(1, sum_registers() // n_queries + 1) if size // lanes % n == 0)
        with loop(0, size, n_vectors * lanes) as left:
            sums = [[Var(const(self._word[lanes], 0)) for _ in range(n_vectors)] for _ in range(n_queries)]
            turns_before = (left // (n_vectors * lanes) - first_page // SPAN) * (SPAN // per_word)
            with loop(first_page, high, PAGE_SIZE) as page:
                values = self._pages.values(self._pages.keys(page)) + left * per_word
                with loop(maximum(page, low & -per_word), minimum(page + PAGE_SIZE, high), per_word) as at:
                    self._fetch(self._later_keys, turns_before + at // per_word, n_vectors * lanes * per_word)
                    self._add_products(sums, weights + at // per_word, SPAN, values + (at - page) * size)
            for i, of_query in enumerate(sums):
                summary = self.summaries + i * summary_floats(size)
                unit = 1.0 / summary[_FACTOR] if per_word > 1 else 1.0
                for j, total in enumerate(of_query):
                    summary[MIXED + j * lanes + left] = total.v.to(f32) * unit
