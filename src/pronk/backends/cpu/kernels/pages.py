"""The KV cache's layout, and the kernel that writes it.

One head's part of a page holds keys as [size, positions], so that scores come out a vector of positions at a time;
then values as [positions, size]; then, if they are integers, a float32 scale for each key and one for each value.
Where integers are multiplied in pairs, each two rows of both matrices are interleaved.
"""

from dataclasses import dataclass

from pronk.backends.common.settings import KvType
from pronk.backends.common.tiles import LONGEST
from pronk.backends.cpu.kernels.fixed_point import inverse_length, inverse_peak
from pronk.backends.cpu.kernels.schedule import CHUNK, N_TOKENS, POSITION, ROW_WORDS, SPAN, START
from pronk.jit import (
    Body,
    Ptr,
    Type,
    Val,
    const,
    current_isa,
    f16,
    f32,
    i8,
    i16,
    i32,
    i64,
    kernel,
    loop,
    minimum,
    select,
    spans,
    when,
)
from pronk.jit.maths import round_to_int
from pronk.model.runner import PAGE_SIZE

# The words that describe one layer's cache. TABLE is where a chunk's words have the address of its page table.
BASE, PAGE_STRIDE, N_PAGES, TABLE = range(4)

_LANES = 16
_LARGEST_VALUE = int(2**31 / SPAN**0.5) >> 15  # so that a span's weighted sum fits 32 bits


@dataclass(frozen=True)
class PageFormat:
    element: Type
    size: int  # of a head
    interleaved: int  # rows: 2 if they are multiplied as pairs of 16-bit integers, or 1 if as floats

    @staticmethod
    def choose(kv_type: KvType, size: int, may_substitute: bool) -> "PageFormat":
        """Scaled 16-bit integers are about as fine as float16, cannot overflow, and on x86 multiply faster."""
        element = {KvType.F32: f32, KvType.F16: f16, KvType.Q8: i8}[kv_type]
        in_pairs = current_isa().multiplies_halves and size % 2 == 0
        if in_pairs and may_substitute and element == f16:
            element = i16
        return PageFormat(element, size, 2 if in_pairs and not element.is_float else 1)

    @property
    def is_scaled(self) -> bool:
        return not self.element.is_float

    @property
    def head_bytes(self) -> int:
        return 2 * PAGE_SIZE * (self.size * self.element.bits // 8 + 4 * self.is_scaled)


@dataclass(frozen=True)
class HeadPages:
    """The pages of one KV head of one sequence."""

    form: PageFormat
    cache: Ptr
    table: Ptr
    first: Ptr  # this head's part of page 0

    @staticmethod
    def of(form: PageFormat, cache: Ptr, chunk: Ptr, head: Val) -> "HeadPages":
        return HeadPages(
            form, cache, chunk.pointer(cache[TABLE], i32), cache.pointer(BASE, i8) + head * form.head_bytes
        )

    def keys(self, position: Val) -> Ptr:
        """Of the page that holds `position`. Whatever the table says, the page lies within the cache."""
        page = minimum(self.table[position // PAGE_SIZE].to(i64, signed=False), self.cache[N_PAGES] - 1)
        return (self.first + page * self.cache[PAGE_STRIDE]).view(self.form.element)

    def values(self, keys: Ptr) -> Ptr:
        return keys + PAGE_SIZE * self.form.size

    def scales(self, keys: Ptr) -> Ptr:
        return (keys + 2 * PAGE_SIZE * self.form.size).view(f32)


@kernel(f32.ptr, f32.ptr, i64, i32.ptr, i64.ptr, i64.ptr)
def remember(n_kv_heads: int, form: PageFormat) -> Body:
    """An item is one KV head of one row, but a page's first row does all its rows: threads must not share its lines."""

    def body(item: Val, k: Ptr, v: Ptr, stride: Val, rows: Ptr, chunks: Ptr, cache: Ptr) -> None:
        row, head = item // n_kv_heads, item % n_kv_heads
        chunk, position = chunks + rows[row * ROW_WORDS + CHUNK], rows[row * ROW_WORDS + POSITION].to(i64)
        first = position % PAGE_SIZE
        with when((first == 0) | (position == chunk[START])):
            pages = HeadPages.of(form, cache, chunk, head)
            keys = pages.keys(position)
            with loop(0, form.head_bytes // 2, 64) as line:  # stores would miss one at a time
                keys.view(i8).prefetch(line, to_write=True)
            with loop(first, minimum(first + chunk[START] + chunk[N_TOKENS] - position, PAGE_SIZE)) as within:
                at = (row + within - first) * stride + head * form.size
                _write(pages, keys, within, k + at, is_value=False)
                _write(pages, keys, within, v + at, is_value=True)

    return body


def _write(pages: HeadPages, keys: Ptr, within: Val, x: Ptr, is_value: bool) -> None:
    form = pages.form
    if form.is_scaled:
        if form.element == i8:
            factor = 127 * inverse_peak(x, form.size)
        else:
            factor = _LARGEST_VALUE * inverse_peak(x, form.size) if is_value else LONGEST * inverse_length(x, form.size)
        pages.scales(keys)[is_value * PAGE_SIZE + within] = 1.0 / factor
    for at, n in spans(form.size, _LANES):
        stored = (round_to_int(x.load(at, n) * factor) if form.is_scaled else x.load(at, n)).to(form.element)
        (_store_value if is_value else _store_key)(pages, keys, within, at, stored)


def _store_key(pages: HeadPages, keys: Ptr, within: Val, at: Val, part: Val) -> None:
    n = pages.form.interleaved
    for lane in range(0, part.lanes, n):
        keys[(at + lane) * PAGE_SIZE + within * n] = part.pick(range(lane, lane + n))


def _store_value(pages: HeadPages, keys: Ptr, within: Val, at: Val, part: Val) -> None:
    n = pages.form.interleaved
    place, lanes = pages.values(keys) + ((within & -n) * pages.form.size + at * n), range(part.lanes * n)
    is_own = const(i32, [lane % n for lane in lanes]) == (within % n).to(i32)
    place[0] = select(is_own, part.pick(lane // n for lane in lanes), place.load(0, len(lanes)))
