"""The mean of a few values over each sequence so far. Each position's sums lie in its page, after the last head."""

from pronk.backends.cpu.kernels.pages import HeadPages, PageFormat
from pronk.backends.cpu.kernels.schedule import CHUNK, POSITION, ROW_WORDS
from pronk.jit import Body, Ptr, Val, Var, const, f32, i32, i64, kernel, loop, when
from pronk.model.runner import PAGE_SIZE


@kernel(f32.ptr, f32.ptr, i64, i64, i32.ptr, i64.ptr, i64.ptr)
def running_mean(width: int, n_kv_heads: int, form: PageFormat) -> Body:
    """One item does every row, as each needs the one before."""

    def body(_: Val, x: Ptr, out: Ptr, stride: Val, n_rows: Val, rows: Ptr, chunks: Ptr, cache: Ptr) -> None:
        with loop(0, n_rows) as row:
            chunk, position = chunks + rows[row * ROW_WORDS + CHUNK], rows[row * ROW_WORDS + POSITION].to(i64)
            pages = HeadPages.of(form, cache, chunk, const(i64, n_kv_heads))

            def sums(at: Val) -> Ptr:
                return pages.keys(at).view(f32) + at % PAGE_SIZE * width

            total = Var(x.load(row * stride, width))
            with when(position > 0):
                total.v += sums(position - 1).load(0, width)
            sums(position)[0] = total.v
            out[row * stride] = total.v / (position + 1).to(f32)

    return body
