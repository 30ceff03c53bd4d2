"""The kernels that draw a token from a row of logits, and that score one. Neither changes the row.

A work item is a thread's private buffer; it claims rows from a table until none is left.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from pronk.engine.sampling.ranking import BLOCK, LANES, Ranking, Weights, each_set
from pronk.jit import (
    Body,
    Ptr,
    Val,
    Var,
    across,
    const,
    f32,
    f64,
    i32,
    i64,
    kernel,
    loop,
    maximum,
    minimum,
    select,
    spans,
    when,
    while_,
)  # fmt: skip
from pronk.jit.maths import LOG2_E, exp2

# The 64-bit words of one sequence's rules: floats, then integers and addresses.
INVERSE_TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY = range(6)
TOP_K, N_SEEN, SEEN, N_BIASED, BIASED, BIASES, MASK, RULE_WORDS = range(6, 14)
UNKNOWN_MASK = -1  # as `MASK`: give the best token if any mask that allows it would draw it, and else `NEEDS_MASK`

# A table has a header, then an entry for each row. To draw, `DETAIL` is the address of the rules and `VALUE` a 24-bit
# coin, which the token replaces. To score, `DETAIL` is the address of the result and `VALUE` the token.
N_ROWS, N_CLAIMED, HEADER_WORDS = range(3)
ROW, DETAIL, VALUE, ENTRY_WORDS = range(4)
NOT_FINITE, NOTHING_ALLOWED, NEEDS_MASK = -1, -2, -3  # in place of a token

# The 32-bit words of a score. Logits are given less the largest; (id, logit) pairs of the best tokens follow.
N_BEST, WEIGHT_SUM, TOKEN_LOGIT, BEST = range(4)

_SMALLEST = 2.0**-126


def padded(vocab: int) -> int:
    return -(-vocab // BLOCK) * BLOCK


def buffer_words(vocab: int) -> int:
    """64-bit words for one thread."""
    size = padded(vocab)
    return size // 2 + size + padded(size // BLOCK) * 3 // 2


class _Buffer:
    """A row's logits, which then become its weights: probabilities scaled so that the largest is 1."""

    def __init__(self, memory: Ptr, vocab: int) -> None:
        self.vocab, self.size = vocab, padded(vocab)
        self.values = memory.view(f32)
        self.members = memory + self.size // 2
        self.block_sums = (self.members + self.size).view(f64)  # float32 within a block, and float64 across them
        n_blocks = padded(self.size // BLOCK)
        self.peaks = Weights((self.block_sums + n_blocks).view(f32), n_blocks)
        self.weights = Weights(self.values, self.size, self.peaks.values)

    def load(self, row: Ptr) -> Val:
        """Returns what `largest` would."""
        best = Var(const(f32[LANES], -inf))
        with loop(self.size - BLOCK, self.size, LANES) as at:
            self.values[at] = best.v
        for at, n in spans(self.vocab, LANES):
            self.values[at] = logits = row.load(at, n)
            best.v = maximum(best.v, minimum(logits.padded(LANES, -inf), inf))
        return across(maximum, best.v)

    def largest(self) -> Val:
        """Infinity if any value is NaN."""
        best = Var(const(f32[LANES], -inf))
        with loop(0, self.size, LANES) as at:
            best.v = maximum(best.v, minimum(self.values.load(at, LANES), inf))
        return across(maximum, best.v)

    def first_equal(self, value: Val) -> Val:
        at, first = Var(const(i64, 0)), Var(const(i64, self.size))
        with while_(lambda: at.v < first.v):
            with each_set(self.values.load(at.v, LANES) == value) as lane:
                first.v = minimum(first.v, at.v + lane)
            at.v += LANES
        return first.v

    def weigh(self, largest: Val, scale: Val | float) -> Val:
        """Turn logits into weights, and return their sum."""
        lanes = LANES // 2  # leaves registers for the constants of `exp2`
        total, scale = Var(const(f64, 0)), scale * LOG2_E
        with loop(0, self.size // BLOCK) as block:
            sums, peaks = Var(const(f32[lanes], 0)), Var(const(f32[lanes], 0))
            with loop(block * BLOCK, block * BLOCK + BLOCK, lanes) as at:
                self.values[at] = weights = exp2((self.values.load(at, lanes) - largest) * scale)
                sums.v += weights
                peaks.v = maximum(peaks.v, weights)
            self.peaks.values[block] = across(maximum, peaks.v)
            self.block_sums[block] = block_sum = across(Val.__add__, sums.v).to(f64)
            total.v += block_sum
        return total.v


@contextmanager
def _claim_rows(table: Ptr) -> Iterator[Ptr]:
    n = Var((table + N_CLAIMED).atomic("add", 1))
    with while_(lambda: n.v < table[N_ROWS]):
        yield table + HEADER_WORDS + n.v * ENTRY_WORDS
        n.v = (table + N_CLAIMED).atomic("add", 1)


@kernel(i64.ptr, i64.ptr)
def draw(vocab: int) -> Body:
    def body(thread: Val, table: Ptr, memory: Ptr) -> None:
        buffer = _Buffer(memory + thread * buffer_words(vocab), vocab)
        with _claim_rows(table) as entry:
            rules, coin = entry.pointer(DETAIL, i64), entry[VALUE].to(f64) * 2.0**-24
            largest = Var(buffer.load(entry.pointer(ROW, f32)))
            with when((rules[N_SEEN] > 0) | (rules[N_BIASED] > 0) | (rules[MASK] > 0)):
                _adjust(buffer, rules)
                largest.v = buffer.largest()
            scale = rules.view(f64)[INVERSE_TEMPERATURE].to(f32)
            entry[VALUE] = select(largest.v > 0, const(i64, NOT_FINITE), NOTHING_ALLOWED)
            with when(abs(largest.v) < inf):
                with when(scale == 0):
                    entry[VALUE] = buffer.first_equal(largest.v)
                with when(scale != 0):
                    entry[VALUE] = _draw_by_weight(buffer, rules, buffer.weigh(largest.v, scale), coin)

    return body


def _adjust(buffer: _Buffer, rules: Ptr) -> None:
    """Apply penalties, biases and the mask. A NaN survives them all."""
    logits, seen = buffer.values, rules.pointer(SEEN, i32)
    repetition, presence, frequency = (rules.view(f64)[n].to(f32) for n in (REPETITION, PRESENCE, FREQUENCY))
    with loop(0, rules[N_SEEN]) as n:
        token, count = seen[2 * n], seen[2 * n + 1].to(f32)
        logit = select(logits[token] > 0, logits[token] / repetition, logits[token] * repetition)
        logits[token] = logit - select(count > 0, presence + frequency * count, 0.0)
    with loop(0, rules[N_BIASED]) as n:
        logits[rules.pointer(BIASED, i32)[n]] += rules.pointer(BIASES, f32)[n]
    with when(rules[MASK] > 0), loop(0, -(-buffer.vocab // LANES)) as word:
        allowed = const(i32, [1 << lane for lane in range(LANES)]) & rules.pointer(MASK, i32)[word] != 0
        logits[word * LANES] = logits.load(word * LANES, LANES) + select(allowed, const(f32, 0), -inf)


def _draw_by_weight(buffer: _Buffer, rules: Ptr, total: Val, coin: Val) -> Val:
    top_p, token = rules.view(f64)[TOP_P], Var(const(i64, NEEDS_MASK))
    cuts = (rules[TOP_K] > 0) | (top_p < 1) | (rules.view(f64)[MIN_P] > 0)
    # The best weighs 1 and comes first. A mask that allows it can only lower the total, which leaves it chosen.
    is_best = cuts & (minimum(coin, top_p) * total < 0.9999)
    with when(is_best):
        token.v = buffer.first_equal(const(f32, 1))
    with when(~is_best & (rules[MASK] != UNKNOWN_MASK)):
        with when(cuts):
            token.v = _draw_heaviest_first(buffer, rules, total, coin)
        with when(~cuts):
            token.v = _draw_in_id_order(buffer, coin * total)
    return token.v


def _draw_in_id_order(buffer: _Buffer, target: Val) -> Val:
    left = Var(target)

    def crossing(amounts: Ptr, start: Val, count: int) -> Val:
        """Rounding may leave a little of `left` at the end, so the answer is the last that has any weight."""
        n, found, left_before = Var(start), Var(start), Var(left.v)
        with while_(lambda: (n.v < start + count) & (left.v >= 0)):
            with when(amounts[n.v] > 0):
                found.v, left_before.v = n.v, left.v
            left.v -= amounts[n.v].to(f64)
            n.v += 1
        left.v = left_before.v
        return found.v

    return crossing(buffer.values, crossing(buffer.block_sums, const(i64, 0), buffer.size // BLOCK) * BLOCK, BLOCK)


def _draw_heaviest_first(buffer: _Buffer, rules: Ptr, total: Val, coin: Val) -> Val:
    """Top-k, then top-p of what is left, then min-p: each keeps a shorter head of the same order."""
    weights, size = buffer.weights, buffer.size
    top_p, min_p = rules.view(f64)[TOP_P], rules.view(f64)[MIN_P].to(f32)
    floor, kept, k = Var(const(f32, _SMALLEST)), Var(total), rules[TOP_K].to(f64)
    with when(k > 0):
        block, count = Ranking(buffer.peaks, floor.v, buffer.members, counting=True).crossing(k - 0.5)
        floor.v = select(count == k, buffer.peaks.values[block], floor.v)  # k blocks each hold a token that heavy
        last, count = Ranking(weights, floor.v, buffer.members, counting=True).crossing(k - 0.5)
        floor.v = weights.values[last]
        mass, n_tokens = _sum_from(buffer, floor.v)
        kept.v = mass - (n_tokens - count) * floor.v.to(f64)  # less the ties past the k-th
    # All the tokens below this weight together make less than 1 - p, so top-p cannot reach them.
    floor.v = minimum(maximum(maximum(floor.v, min_p), ((1 - top_p) * kept.v / size).to(f32)), 1.0)
    ranking = Ranking(weights, floor.v, buffer.members)
    with when(top_p < 1):
        kept.v = minimum(ranking.crossing(top_p * kept.v)[1], kept.v)
    with when(min_p > 0):
        kept.v = minimum(_sum_from(buffer, floor.v)[0], kept.v)
    return ranking.crossing(coin * kept.v)[0]


def _sum_from(buffer: _Buffer, floor: Val) -> tuple[Val, Val]:
    """The sum and the number of the weights that reach `floor`."""
    mass, count = Var(const(f64, 0)), Var(const(f64, 0))
    with buffer.weights.each_between(floor) as token:
        mass.v += buffer.values[token].to(f64)
        count.v += 1
    return mass.v, count.v


@kernel(i64.ptr, i64.ptr)
def score(vocab: int) -> Body:
    def body(thread: Val, table: Ptr, memory: Ptr) -> None:
        buffer = _Buffer(memory + thread * buffer_words(vocab), vocab)
        with _claim_rows(table) as entry:
            result = entry.pointer(DETAIL, f32)
            largest, n_best = buffer.load(entry.pointer(ROW, f32)), result.view(i32)[N_BEST].to(i64)
            result[TOKEN_LOGIT] = buffer.values[entry[VALUE]] - largest
            with when(n_best > 0):
                _list_best(buffer, result + BEST, n_best, largest)
            result[WEIGHT_SUM] = buffer.weigh(largest, 1.0).to(f32)  # NaN unless `largest` is finite

    return body


def _list_best(buffer: _Buffer, pairs: Ptr, count: Val, largest: Val) -> None:
    """An insertion sort, which few tokens enter. Places that stay empty keep a logit of minus infinity."""
    with loop(0, count) as n:
        pairs[2 * n + 1] = -inf
    with loop(0, buffer.size, LANES) as at, each_set(buffer.values.load(at, LANES) > pairs[2 * count - 1]) as lane:
        logit, place = buffer.values[at + lane], Var(count - 1)
        with when(logit > pairs[2 * count - 1]):
            with while_(lambda: (place.v > 0) & (logit > pairs[2 * place.v - 1])):
                pairs.view(i64)[place.v] = pairs.view(i64)[place.v - 1]
                place.v -= 1
            pairs.view(i32)[2 * place.v] = (at + lane).to(i32)
            pairs[2 * place.v + 1] = logit
    with loop(0, count) as n:
        pairs[2 * n + 1] -= largest
