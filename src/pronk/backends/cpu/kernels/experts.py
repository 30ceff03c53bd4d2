"""Routing for mixtures of experts. Rows are sorted by expert, so each chosen expert is read once and no other is."""

from pronk.backends.cpu.kernels.matmul import GROUP_WORDS
from pronk.jit import Body, Ptr, Val, Var, const, exp, f32, fma, i32, i64, kernel, loop, scratch, select, spans, when


@kernel(f32.ptr, i64, i32.ptr, f32.ptr)
def choose(n_experts: int, top_k: int, renormalise: bool) -> Body:
    """An item is a row: its best experts, in order, and their weights."""

    def body(row: Val, scores: Ptr, stride: Val, chosen: Ptr, weights: Ptr) -> None:
        scores, chosen, weights = scores + row * stride, chosen + row * top_k, weights + row * top_k
        taken = scratch(i32, n_experts)
        with loop(0, n_experts) as expert:
            taken[expert] = 0
        with loop(0, top_k) as rank:
            best = Var(const(i64, -1))
            with loop(0, n_experts) as expert, when(taken[expert] == 0):
                first = select(best.v < 0, expert, best.v)  # even NaN scores choose distinct experts
                best.v = select(scores[expert] > scores[first], expert, first)
            taken[best.v], chosen[rank] = 1, best.v.to(i32)
        top, total = scores[chosen[0]], Var(const(f32, 0))
        with loop(0, n_experts) as expert:
            total.v += exp(scores[expert] - top) * (taken[expert].to(f32) if renormalise else 1.0)
        with loop(0, top_k) as rank:
            weights[rank] = exp(scores[chosen[rank]] - top) / total.v

    return body


@kernel(i32.ptr, i64, i64.ptr, i64.ptr, i64.ptr, i32.ptr, i32.ptr)
def sort_by_expert(n_experts: int, top_k: int) -> Body:
    """Lists the groups of a product, each dispatched row's source, and each choice's place among those rows."""

    def body(
        _: Val, chosen: Ptr, n_rows: Val, groups: Ptr, n_groups: Ptr, n_copies: Ptr, sources: Ptr, places: Ptr
    ) -> None:
        cursors = scratch(i64, n_experts)
        with loop(0, n_experts) as expert:
            cursors[expert] = 0
        with loop(0, n_rows * top_k) as choice:
            cursors[chosen[choice]] += 1
        n_groups[0] = n_copies[0] = 0
        with loop(0, n_experts) as expert, when(cursors[expert] > 0):
            words = expert, n_copies[0], cursors[expert]
            for n, word in enumerate(words):
                groups[n_groups[0] * GROUP_WORDS + n] = word
            cursors[expert], n_copies[0] = words[1], words[1] + words[2]
            n_groups[0] += 1
        with loop(0, n_rows * top_k) as choice:
            place = cursors[chosen[choice]]
            sources[place], places[choice] = (choice // top_k).to(i32), place.to(i32)
            cursors[chosen[choice]] = place + 1

    return body


@kernel(f32.ptr, i32.ptr, f32.ptr, f32.ptr, i64)
def combine(width: int, top_k: int) -> Body:
    """An item is a token's row."""

    def body(row: Val, x: Ptr, places: Ptr, weights: Ptr, out: Ptr, stride: Val) -> None:
        for at, n in spans(width, 32):
            total = Var(const(f32[n], 0))
            with loop(row * top_k, (row + 1) * top_k) as choice:
                total.v = fma(x.load(places[choice].to(i64) * stride + at, n), weights[choice], total.v)
            out[row * stride + at] = total.v

    return body
