"""Choose experts, list each one's rows, and sum their results."""

from pronk.backends.common.gpu.kernels import Combine, Enlist, Route, RunningMean, ceil_div, stride
from pronk.backends.common.gpu.step import N_TOKENS, POSITION
from pronk.backends.webgpu.shaders.shader import LOWEST, THREADS, Shader, Target, build, count, quads, when
from pronk.model.runner import PAGE_SIZE

ROUTED = {"chosen": "i32", "shares": "f32"}


def running_mean(kernel: RunningMean, target: Target) -> Shader:
    """A thread walks down one column, as a chunk may carry on from one before it in the same batch."""
    return build(
        target,
        (ceil_div(kernel.width, THREADS), 1, 1),
        reads={"x": "f32"},
        writes={"out": "f32", "sums": "f32"},
        helpers=f"""fn place(row: i32, position: i32) -> i32 {{
            return (page_of(row, {kernel.group}, position) * {PAGE_SIZE} + position % {PAGE_SIZE}) * {kernel.width};
        }}""",
        body=f"""
            let n = group.x * {THREADS} + t;
            if (n >= {kernel.width}) {{ return; }}
            for (var row = 0; row < step_table[{N_TOKENS}]; row++) {{
                let position = record(row, {POSITION});
                var sum = x[row * {stride(kernel.width)} + n];
                if (position > 0) {{ sum += sums[place(row, position - 1) + n]; }}
                sums[place(row, position) + n] = sum;
                out[row * {stride(kernel.width)} + n] = sum / f32(position + 1);
            }}""",
    )


def routing(kernel: Route, scores: str) -> str:
    """`route(row)` does the kernel's work, and `ranked(row, n)` gives the nth expert. All threads must call either."""
    own_experts = f"for (var e = t; e < {kernel.n_experts}; e += {THREADS})"
    n_counted = kernel.top_k if kernel.renormalise else kernel.n_experts
    return f"""
        var<workgroup> winner: i32;
        fn score_bits(row: i32, e: i32) -> i32 {{ return {scores}[row * {quads(kernel.n_experts)} + e / 4][e % 4]; }}
        fn score(row: i32, e: i32) -> f32 {{ return bitcast<f32>(score_bits(row, e)); }}
        // Scores compare as integers, so that even NaN gets a rank of its own.
        fn ordered(bits: vec4i) -> vec4i {{ return select(bits, -(bits & vec4i(0x7fffffff)), bits < vec4i()); }}
        fn rank_of(row: i32, e: i32) -> i32 {{
            let own = ordered(vec4i(score_bits(row, e)));
            var ahead = vec4i();
            for (var quad = 0; quad < {ceil_div(kernel.n_experts, 4)}; quad++) {{
                let theirs = ordered({scores}[row * {quads(kernel.n_experts)} + quad]);
                let beats = select(theirs > own, four(quad * 4) < vec4i(e), theirs == own);
                ahead += select(vec4i(), vec4i(beats), four(quad * 4) < vec4i({kernel.n_experts}));
            }}
            return ahead.x + ahead.y + ahead.z + ahead.w;
        }}
        fn ranked(row: i32, n: i32) -> i32 {{
            {own_experts} {{ if (rank_of(row, e) == n) {{ winner = e; }} }}
            workgroupBarrier();
            return winner;
        }}
        fn route(row: i32) {{
            var peak = {LOWEST};
            {own_experts} {{ peak = max(peak, score(row, e)); }}
            peak = max_across(vec4f(peak), 1).x;
            var total = 0.0;
            {own_experts} {{ if (rank_of(row, e) < {n_counted}) {{ total += exp(score(row, e) - peak); }} }}
            total = sum_across(vec4f(total), 1).x;
            {own_experts} {{
                let rank = rank_of(row, e);
                if (rank < {kernel.top_k}) {{
                    chosen[row * {kernel.top_k} + rank] = e;
                    shares[row * {kernel.top_k} + rank] = exp(score(row, e) - peak) / total;
                }}
            }}
        }}"""


def route(kernel: Route, target: Target) -> Shader:
    return build(
        target,
        (target.n_rows, 1, 1),
        reads={"x": "vec4i"},
        writes=ROUTED,
        helpers=routing(kernel, "x"),
        body=f"if (group.x < {count(kernel.rows)}) {{ route(group.x); }}",
    )


def enlist(kernel: Enlist, target: Target) -> Shader:
    """The order within a list varies, and changes no result."""
    return build(
        target,
        (kernel.n_experts, 1, 1),
        reads={"chosen": "i32"},
        writes={"members": "i32"},
        helpers="var<workgroup> found: atomic<i32>;",
        body=f"""
            let list = group.x * {kernel.list_words};
            if (t == 0) {{ atomicStore(&found, 0); }}
            workgroupBarrier();
            for (var n = t; n < {count(kernel.rows)}; n += {THREADS}) {{
                if (chosen[n] == group.x) {{ members[list + 1 + atomicAdd(&found, 1)] = n; }}
            }}
            workgroupBarrier();
            if (t == 0) {{ members[list] = atomicLoad(&found); }}""",
    )


def combine(kernel: Combine, target: Target) -> Shader:
    n_quads = quads(kernel.width)
    return build(
        target,
        (target.n_rows, ceil_div(n_quads, THREADS), 1),
        reads={"x": "vec4f", "shares": "f32", "residual": when(kernel.adds, "vec4f")},
        writes={"out": "vec4f"},
        body=f"""
            let quad = group.y * {THREADS} + t;
            if (group.x >= {count(kernel.rows)} || quad >= {n_quads}) {{ return; }}
            var v = {f"residual[group.x * {n_quads} + quad]" if kernel.adds else "vec4f()"};
            for (var copy = group.x * {kernel.top_k}; copy < (group.x + 1) * {kernel.top_k}; copy++) {{
                v += shares[copy] * x[copy * {n_quads} + quad];
            }}
            out[group.x * {n_quads} + quad] = within(v, quad * 4, {kernel.width});""",
    )
