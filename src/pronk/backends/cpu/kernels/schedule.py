"""Turn a batch's chunks into what the other kernels index by: a record per row, and attention's tasks."""

from pronk.jit import Body, Ptr, Val, Var, const, i32, i64, kernel, loop, maximum, minimum, select, when

# A chunk's words; its page tables' addresses follow, one per cache group.
N_TOKENS, START, N_OUTPUTS, LONG, TABLES = range(5)

# A row's words.
POSITION, CHUNK = range(2)  # the second is the offset of its chunk's words
ROW_WORDS = 2

# An attention task's words: some consecutive rows of one chunk, over some spans of positions.
FIRST_ROW, N_ROWS, FIRST_SPAN, END_SPAN, PARTIAL = range(5)  # the last is -1 unless the rows' work is split
TASK_WORDS = 5

# A split row's words.
ROW, FIRST_PARTIAL, N_PARTIALS, PARTIAL_STEP = range(4)
MERGE_WORDS = 4

SPAN = 256  # positions; attention is cut at multiples of this, however it is shared out, so that its bits never vary
TASK_TOKENS = 24
MAX_PARTIALS = 2048


@kernel(i64.ptr, i64, i64, i32.ptr, i32.ptr)
def list_rows() -> Body:
    def body(_: Val, chunks: Ptr, n_chunks: Val, chunk_words: Val, rows: Ptr, outputs: Ptr) -> None:
        row, n_outputs = Var(const(i64, 0)), Var(const(i64, 0))
        with loop(0, n_chunks * chunk_words, chunk_words) as at, loop(0, chunks[at + N_TOKENS]) as token:
            rows[row.v * ROW_WORDS + POSITION] = (chunks[at + START] + token).to(i32)
            rows[row.v * ROW_WORDS + CHUNK] = at.to(i32)
            with when(token >= chunks[at + N_TOKENS] - chunks[at + N_OUTPUTS]):
                outputs[n_outputs.v] = row.v.to(i32)
                n_outputs.v += 1
            row.v += 1

    return body


@kernel(i64.ptr, i64, i64, i64, i64, i64.ptr, i64.ptr, i64.ptr, i64.ptr)
def list_tasks() -> Body:
    """A short chunk is split along its sequence if the batch has fewer chunks than `plenty`."""

    def body(
        _: Val, chunks: Ptr, n_chunks: Val, chunk_words: Val, window: Val, plenty: Val,
        tasks: Ptr, n_tasks: Ptr, merges: Ptr, n_merges: Ptr,
    ) -> None:  # fmt: skip
        def append(table: Ptr, count: Ptr, *words: Val | int) -> None:
            for n, word in enumerate(words):
                table[count[0] * len(words) + n] = word
            count[0] += 1

        n_tasks[0] = n_merges[0] = 0
        top, n_partials = Var(const(i64, 0)), Var(const(i64, 0))
        with loop(0, n_chunks * chunk_words, chunk_words) as at:
            n_tokens, start = chunks[at + N_TOKENS], chunks[at + START]
            with loop(0, n_tokens, TASK_TOKENS) as first:
                row, n_rows = top.v + first, minimum(n_tokens - first, TASK_TOKENS)
                low = maximum(start + first + 1 - window, 0) // SPAN
                high = (start + first + n_rows - 1) // SPAN + 1
                wanted = select(high - low > 1, (high - low) * n_rows, MAX_PARTIALS + 1)
                splits = (n_chunks < plenty) & (n_tokens <= TASK_TOKENS) & (n_partials.v + wanted <= MAX_PARTIALS)
                with when(~splits):
                    append(tasks, n_tasks, row, n_rows, low, high, -1)
                with when(splits):
                    with loop(low, high) as span:
                        append(tasks, n_tasks, row, n_rows, span, span + 1, n_partials.v + (span - low) * n_rows)
                    with loop(0, n_rows) as n:
                        append(merges, n_merges, row + n, n_partials.v + n, high - low, n_rows)
                    n_partials.v += wanted
            top.v += n_tokens

    return body
