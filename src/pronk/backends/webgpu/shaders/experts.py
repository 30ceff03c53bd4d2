"""Choose experts, list each one's rows, and sum their results."""

from pronk.backends.common.gpu.kernels import Combine, Enlist, Route, RunningMean, ceil_div, stride
from pronk.backends.common.gpu.step import N_TOKENS, POSITION
from pronk.backends.webgpu.shaders.shader import LOWEST, THREADS, Shader, Target, build, count, quads, when
from pronk.model.runner import PAGE_SIZE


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


def route(kernel: Route, target: Target) -> Shader:
    """Each expert counts those that beat it. Scores compare as integers, so even NaN gets a rank of its own."""
    own_experts = f"for (var e = t; e < {kernel.n_experts}; e += {THREADS})"
    return build(
        target,
        (target.n_rows, 1, 1),
        reads={"x": "i32"},
        writes={"chosen": "i32", "shares": "f32"},
        helpers=f"""
            var<workgroup> ranks: array<i32, {kernel.n_experts}>;
            fn ordered(bits: i32) -> i32 {{ return select(bits, -(bits & 0x7fffffff), bits < 0); }}""",
        body=f"""
            if (group.x >= {count(kernel.rows)}) {{ return; }}
            let at = group.x * {stride(kernel.n_experts)};
            var peak = {LOWEST};
            {own_experts} {{
                let own = ordered(x[at + e]);
                var rank = 0;
                for (var other = 0; other < {kernel.n_experts}; other++) {{
                    let theirs = ordered(x[at + other]);
                    rank += i32(theirs > own || (theirs == own && other < e));
                }}
                ranks[e] = rank;
                peak = max(peak, bitcast<f32>(x[at + e]));
            }}
            peak = max_across(vec4f(peak), 1).x;
            var total = 0.0;
            {own_experts} {{
                if (ranks[e] < {kernel.top_k if kernel.renormalise else kernel.n_experts}) {{
                    total += exp(bitcast<f32>(x[at + e]) - peak);
                }}
            }}
            total = sum_across(vec4f(total), 1).x;
            {own_experts} {{
                if (ranks[e] < {kernel.top_k}) {{
                    chosen[group.x * {kernel.top_k} + ranks[e]] = e;
                    shares[group.x * {kernel.top_k} + ranks[e]] = exp(bitcast<f32>(x[at + e]) - peak) / total;
                }}
            }}""",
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
