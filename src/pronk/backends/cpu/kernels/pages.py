"""The KV cache's layout, and the kernel that writes it.

One head's part of a page holds keys as [size, positions], so that scores come out a vector of positions at a time;
then values as [positions, size]; then, if they are bytes, a float32 scale for each key and one for each value.
"""

from dataclasses import dataclass

from pronk.backends.common.settings import KvType
from pronk.backends.cpu.kernels.schedule import CHUNK, N_TOKENS, POSITION, ROW_WORDS, START
from pronk.jit import (
    Body,
    Ptr,
    Type,
    Val,
    Var,
    across,
    const,
    f16,
    f32,
    i8,
    i32,
    i64,
    kernel,
    loop,
    maximum,
    minimum,
    spans,
    when,
)
from pronk.jit.maths import round_to_int
from pronk.model.runner import PAGE_SIZE

# The words that describe one layer's cache. TABLE is where a chunk's words have the address of its page table.
BASE, PAGE_STRIDE, N_PAGES, TABLE = range(4)

_LANES = 8


@dataclass(frozen=True)
class HeadPages:
    """The pages of one KV head of one sequence."""

    kv_type: KvType
    size: int
    cache: Ptr
    table: Ptr
    first: Ptr  # this head's part of page 0

    @staticmethod
    def of(kv_type: KvType, size: int, cache: Ptr, chunk: Ptr, head: Val) -> "HeadPages":
        first = cache.pointer(BASE, i8) + head * (PAGE_SIZE * kv_type.head_bytes(size))
        return HeadPages(kv_type, size, cache, chunk.pointer(cache[TABLE], i32), first)

    @property
    def element(self) -> Type:
        return {KvType.F32: f32, KvType.F16: f16, KvType.Q8: i8}[self.kv_type]

    def keys(self, position: Val) -> Ptr:
        """Of the page that holds `position`. Whatever the table says, the page lies within the cache."""
        page = minimum(self.table[position // PAGE_SIZE].to(i64, signed=False), self.cache[N_PAGES] - 1)
        return (self.first + page * self.cache[PAGE_STRIDE]).view(self.element)

    def values(self, keys: Ptr) -> Ptr:
        return keys + PAGE_SIZE * self.size

    def scales(self, keys: Ptr) -> Ptr:
        return (keys + 2 * PAGE_SIZE * self.size).view(f32)


@kernel(f32.ptr, f32.ptr, i64, i32.ptr, i64.ptr, i64.ptr)
def remember(n_kv_heads: int, size: int, kv_type: KvType) -> Body:
    """An item is one KV head of one row, but a page's first row does all its rows: threads must not share its lines."""

    def body(item: Val, k: Ptr, v: Ptr, stride: Val, rows: Ptr, chunks: Ptr, cache: Ptr) -> None:
        row, head = item // n_kv_heads, item % n_kv_heads
        chunk, position = chunks + rows[row * ROW_WORDS + CHUNK], rows[row * ROW_WORDS + POSITION].to(i64)
        first = position % PAGE_SIZE
        with when((first == 0) | (position == chunk[START])):
            pages = HeadPages.of(kv_type, size, cache, chunk, head)
            keys = pages.keys(position)
            with loop(0, PAGE_SIZE * size * kv_type.value_bytes, 64) as line:  # stores would miss one at a time
                keys.view(i8).prefetch(line, to_write=True)
            with loop(first, minimum(first + chunk[START] + chunk[N_TOKENS] - position, PAGE_SIZE)) as within:
                at = (row + within - first) * stride + head * size
                _write(pages, keys, within, k + at, is_value=False)
                _write(pages, keys, within, v + at, is_value=True)

    return body


def _write(pages: HeadPages, keys: Ptr, within: Val, x: Ptr, is_value: bool) -> None:
    in_bytes = pages.kv_type is KvType.Q8
    if in_bytes:
        peak = _largest_magnitude(x, pages.size)
        pages.scales(keys)[is_value * PAGE_SIZE + within] = peak * (1 / 127)
    for at, n in spans(pages.size, _LANES):
        stored = (round_to_int(x.load(at, n) * (127.0 / peak)) if in_bytes else x.load(at, n)).to(pages.element)
        if is_value:
            pages.values(keys)[within * pages.size + at] = stored
        else:
            for lane in range(n):
                keys[(at + lane) * PAGE_SIZE + within] = stored[lane]


def _largest_magnitude(x: Ptr, size: int) -> Val:
    bits = Var(const(f32[_LANES], 1e-30).view(i32))  # as integers, so that NaN wins
    for at, n in spans(size, _LANES):
        bits.v = maximum(abs(x.load(at, n)).padded(_LANES).view(i32), bits.v)
    return across(maximum, bits.v).view(f32)
