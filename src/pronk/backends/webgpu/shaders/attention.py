"""Paged attention with a running softmax.

A head's keys in a page are [quads, positions] and its values [positions, quads], since a thread scores one position
and mixes one quad: adjacent threads then read adjacent memory in both.
"""

from collections.abc import Callable

from pronk.backends.common.gpu.kernels import (
    Attend,
    Merge,
    Normalise,
    Remember,
    cached_size,
    ceil_div,
    power_of_two,
    stride,
    summary_floats,
)
from pronk.backends.common.gpu.step import ANGLES, N_SPLITS, N_TASKS, N_TOKENS, POSITION, TASK_LENGTH, TASK_ROW
from pronk.backends.common.settings import KvType
from pronk.backends.webgpu.shaders.shader import LOWEST, THREADS, Shader, Target, build, each, when
from pronk.errors import UnsupportedError
from pronk.model.runner import PAGE_SIZE

MAX_QUERIES = 16  # that a workgroup takes: each costs a thread six registers

# The type of a cached quad, how `v` becomes one, and how one is read.
_CACHED = {
    KvType.F32: ("vec4f", "v", "v"),
    KvType.F16: (
        "vec2u",
        "vec2u(pack2x16float(v.xy), pack2x16float(v.zw))",
        "vec4f(unpack2x16float(v.x), unpack2x16float(v.y))",
    ),
    KvType.Q8: ("u32", "pack4x8snorm(v / peak)", "unpack4x8snorm(v)"),
}


def _n_quads(head_size: int) -> int:
    if head_size > 4 * THREADS:
        raise UnsupportedError(f"WebGPU takes heads of up to {4 * THREADS} values, not {head_size}")
    return cached_size(head_size) // 4


def remember(kernel: Remember, target: Target) -> Shader:
    """A workgroup has one head of q, k or v, and a thread one quad of it."""
    heads, turn, is_q8 = kernel.heads, kernel.turn, kernel.kv_type is KvType.Q8
    size, n_quads, (cached, narrow, _) = heads.size, _n_quads(heads.size), _CACHED[kernel.kv_type]
    q_stride, kv_stride = stride(heads.n_heads * size), stride(heads.n_kv_heads * size)

    def normalise(name: str, norm: Normalise | None, condition: str) -> str:
        """Every workgroup takes the sums, so that no barrier is under a condition."""
        if not norm:
            return ""
        return f"""{{
            let mean = {f"add_lanes(sum_across(own, 1)) / {size}.0" if norm.centred else "0.0"};
            let d = within(own - mean, t * 4, {size});
            let factor = inverseSqrt(add_lanes(sum_across(d * d, 1)) / {size}.0 + {norm.eps});
            if ({condition} && t < {n_quads}) {{
                own = d * factor * {name}[t]{when(norm.has_bias, f" + {name}[{stride(size) // 4} + t]")};
            }}
        }}"""

    n_pairs = turn.n_pairs if turn else 0
    rotate = f"""
        {each(range(4), lambda i: f"whole[t * 4 + {i}] = own[{i}];")}
        workgroupBarrier();
        let angles = record(row, {ANGLES}) + {turn.at if turn else 0};
        if (is_q || is_k) {{ own = vec4f({", ".join(f"turned(t * 4 + {i}, angles)" for i in range(4))}); }}"""
    rotation = f"""
        var<workgroup> whole: array<f32, {4 * THREADS}>;
        fn turned(n: i32, angles: i32) -> f32 {{
            if (n >= {2 * n_pairs}) {{ return whole[n]; }}
            let pair = n % {n_pairs};
            let partner = select(whole[pair], -whole[pair + {n_pairs}], n == pair);
            return whole[n] * step_float(angles + pair) + partner * step_float(angles + {n_pairs} + pair);
        }}"""
    find_peak = "let m = max_across(abs(own), 1); let peak = max(max(max(m.x, m.y), max(m.z, m.w)), 1e-30);"
    return build(
        target,
        (target.n_rows, heads.n_heads + 2 * heads.n_kv_heads, 1),
        reads={"q": "f32", "k": "f32", "v": "f32"}
        | {"q_gain": when(kernel.q_norm, "vec4f"), "k_gain": when(kernel.k_norm, "vec4f")},
        writes={"out": "f32", "keys": cached, "values": cached, "scales": when(is_q8, "f32")},
        helpers=when(turn, rotation) + f"fn narrow(v: vec4f, peak: f32) -> {cached} {{ return {narrow}; }}",
        body=f"""
            let row = group.x;
            if (row >= step_table[{N_TOKENS}]) {{ return; }}
            let is_q = group.y < {heads.n_heads};
            let is_k = !is_q && group.y < {heads.n_heads + heads.n_kv_heads};
            let head = select((group.y - {heads.n_heads}) % {heads.n_kv_heads}, group.y, is_q);
            let at = row * select({kv_stride}, {q_stride}, is_q) + head * {size} + t * 4;
            var own = vec4f();
            for (var n = 0; n < min(4, {size} - t * 4); n++) {{
                if (is_q) {{ own[n] = q[at + n]; }}
                else if (is_k) {{ own[n] = k[at + n]; }}
                else {{ own[n] = v[at + n]; }}
            }}
            {normalise("q_gain", kernel.q_norm, "is_q")}
            {normalise("k_gain", kernel.k_norm, "is_k")}
            {when(turn, rotate)}
            {find_peak if is_q8 else "let peak = 1.0;"}
            if (t >= {n_quads}) {{ return; }}
            if (is_q) {{
                for (var n = 0; n < min(4, {size} - t * 4); n++) {{ out[at + n] = own[n]; }}
                return;
            }}
            let position = record(row, {POSITION});
            let home = (page_of(row, {kernel.group}, position) * {heads.n_kv_heads} + head) * {PAGE_SIZE};
            let place = position % {PAGE_SIZE};
            if (is_k) {{
                keys[home * {n_quads} + t * {PAGE_SIZE} + place] = narrow(own, peak);
            }} else {{
                values[(home + place) * {n_quads} + t] = narrow(own, peak);
            }}
            {when(is_q8, "if (t == 0) { scales[(home + place) * 2 + i32(!is_k)] = peak; }")}""",
    )


def attend(kernel: Attend, target: Target) -> Shader:
    """A workgroup has some queries that share a key head, four to a vector, and one split of their keys."""
    heads, is_q8, cap = kernel.heads, kernel.kv_type is KvType.Q8, float(kernel.heads.softcap or 0)
    size, n_quads, (cached, _, widen) = heads.size, _n_quads(heads.size), _CACHED[kernel.kv_type]
    sharing, q_stride, period = heads.n_heads // heads.n_kv_heads, stride(heads.n_heads * size), power_of_two(n_quads)
    room = (target.traits.workgroup_bytes - 20 * THREADS) // (16 * (4 * n_quads + THREADS))
    fours = range(min(ceil_div(kernel.task_rows * sharing, 4), MAX_QUERIES // 4, room))
    n_queries, window = 4 * len(fours), min(heads.window or 1 << 30, 1 << 30)
    parts = ceil_div(kernel.task_rows * sharing, n_queries)

    def weigh(f: int) -> str:
        return f"""{{
            {when(is_q8, f"score{f} *= scales[home * 2];")}
            {when(cap, f"score{f} = {cap} * safe_tanh(score{f} / {cap});")}
            let distance = position + four(first_query + {4 * f}) / {sharing} - key;
            let seen = select(vec4<bool>(), (distance >= vec4i()) & (distance < vec4i({window})), key < stop);
            let higher = max(peak{f}, max_across(select(vec4f({LOWEST}), score{f}, seen), 1));
            let kept = exp(max(peak{f} - higher, vec4f(-100.0)));
            let weight = select(vec4f(), exp(min(score{f} - higher, vec4f())), seen);
            peak{f} = higher;
            total{f} = total{f} * kept + weight;
            {each(range(4), lambda i: f"mix{f}[{i}] *= kept[{i}];")}
            shares[{f * THREADS} + t] = weight{when(is_q8, " * scales[home * 2 + 1]")};
        }}"""

    def each_query(text: Callable[[int, int], str]) -> str:
        return each(fours, lambda f: each(range(4), lambda i: text(f, i)))

    def finish(f: int, i: int) -> str:
        mix = f"sum_across(mix{f}[{i}], {period})"
        return f"store(task, first_query + {4 * f + i}, {mix}, peak{f}[{i}], total{f}[{i}]);"

    as_summary = f"""
        let at = ((row * {heads.n_heads} + head) * step_table[{N_SPLITS}] + split) * {summary_floats(size)};
        {each(range(4), lambda i: f"out[at + t * 4 + {i}] = v[{i}];")}
        if (t == 0) {{ out[at + {4 * n_quads}] = peak; out[at + {4 * n_quads + 1}] = total; }}"""
    as_result = each(
        range(4),
        lambda i: (
            f"if (t * 4 + {i} < {size}) {{ out[row * {q_stride} + head * {size} + t * 4 + {i}] = v[{i}] / total; }}"
        ),
    )
    return build(
        target,
        (target.n_rows * parts, heads.n_kv_heads, target.n_splits),
        reads={"q": "f32", "keys": cached, "values": cached, "scales": when(is_q8, "f32")},
        writes={"out": "f32"},
        helpers=f"""
            var<private> kv_head: i32;
            var<private> split: i32;
            var<workgroup> queries: array<vec4f, {n_queries * n_quads}>;  // [fours, values of a head]
            var<workgroup> shares: array<vec4f, {len(fours) * THREADS}>;
            var<workgroup> homes: array<i32, {THREADS}>;
            fn widen(v: {cached}) -> vec4f {{ return {widen}; }}
            fn query_value(task: i32, query: i32, n: i32) -> f32 {{
                if (query >= record(task, {TASK_LENGTH}) * {sharing} || n >= {size}) {{ return 0.0; }}
                let row = record(task, {TASK_ROW}) + query / {sharing};
                let head = kv_head * {sharing} + query % {sharing};
                return q[row * {q_stride} + head * {size} + n] * {float(heads.scale)};
            }}
            fn store(task: i32, query: i32, v: vec4f, peak: f32, total: f32) {{
                if (query >= record(task, {TASK_LENGTH}) * {sharing} || t >= {n_quads}) {{ return; }}
                let row = record(task, {TASK_ROW}) + query / {sharing};
                let head = kv_head * {sharing} + query % {sharing};
                {as_summary if kernel.split else as_result}
            }}""",
        body=f"""
            let task = group.x / {parts};
            let first_query = group.x % {parts} * {n_queries};
            if (task >= step_table[{N_TASKS}] || first_query >= record(task, {TASK_LENGTH}) * {sharing}) {{ return; }}
            kv_head = group.y;
            split = group.z;
            for (var n = t; n < {n_queries * n_quads}; n += {THREADS}) {{
                let query = first_query + n / {4 * n_quads} * 4;
                queries[n] = vec4f({", ".join(f"query_value(task, query + {i}, n % {4 * n_quads})" for i in range(4))});
            }}
            workgroupBarrier();

            let row = record(task, {TASK_ROW});
            let position = record(row, {POSITION});
            let oldest = max(0, position + 1 - {window});
            let end = position + record(task, {TASK_LENGTH});
            let per_split = (end - oldest + step_table[{N_SPLITS}] - 1) / step_table[{N_SPLITS}];
            let start = oldest + group.z * per_split;
            let stop = min(start + per_split, end);
            {each(fours, lambda f: f"var peak{f} = vec4f({LOWEST}); var total{f} = vec4f(); var mix{f} = mat4x4f();")}
            for (var block = start; block < stop; block += {THREADS}) {{
                let key = block + t;
                let real = min(key, stop - 1);
                let page = (page_of(row, {kernel.group}, real) * {heads.n_kv_heads} + group.y) * {PAGE_SIZE};
                let home = page + real % {PAGE_SIZE};
                homes[t] = home;
                {each(fours, lambda f: f"var score{f} = vec4f();")}
                for (var quad = 0; quad < {n_quads} && key < stop; quad++) {{
                    let v = widen(keys[page * {n_quads} + quad * {PAGE_SIZE} + real % {PAGE_SIZE}]);
                    {each_query(lambda f, i: f"score{f} += queries[{f * 4 * n_quads + i} + quad * 4] * v[{i}];")}
                }}
                {each(fours, weigh)}
                workgroupBarrier();
                for (var n = t / {period}; n < min({THREADS}, stop - block); n += {THREADS // period}) {{
                    let v = widen(values[homes[n] * {n_quads} + min(t % {period}, {n_quads - 1})]);
                    {each_query(lambda f, i: f"mix{f}[{i}] += v * shares[{f * THREADS} + n][{i}];")}
                }}
                workgroupBarrier();
            }}
            {each(fours, lambda f: f"total{f} = sum_across(total{f}, 1);")}
            {each_query(finish)}""",
    )


def merge(kernel: Merge, target: Target) -> Shader:
    size, floats = kernel.size, summary_floats(kernel.size)
    summaries = f"for (var at = first; at < first + step_table[{N_SPLITS}] * {floats}; at += {floats})"
    return build(
        target,
        (target.n_rows, kernel.n_heads, ceil_div(size, THREADS)),
        reads={"x": "f32"},
        writes={"out": "f32"},
        body=f"""
            let n = group.z * {THREADS} + t;
            if (group.x >= step_table[{N_TOKENS}] || n >= {size}) {{ return; }}
            let first = (group.x * {kernel.n_heads} + group.y) * step_table[{N_SPLITS}] * {floats};
            var peak = {LOWEST};
            {summaries} {{ peak = max(peak, x[at + {cached_size(size)}]); }}
            var sums = vec2f();
            {summaries} {{
                let share = exp(max(x[at + {cached_size(size)}] - peak, -100.0));
                sums += share * vec2f(x[at + n], x[at + {cached_size(size) + 1}]);
            }}
            out[group.x * {stride(kernel.n_heads * size)} + group.y * {size} + n] = sums.x / sums.y;""",
    )
