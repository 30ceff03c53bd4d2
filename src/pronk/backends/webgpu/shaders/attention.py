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
from pronk.backends.webgpu.shaders.shader import LOWEST, THREADS, Shader, Target, build, each, gather, when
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


def _remembering(kernel: Remember) -> tuple[dict[str, str], int, str]:
    """The buffers that it reads, how many heads a workgroup takes at once, and the function that all threads call.

    `remember(row, kind, head, caches)` gives quad `t / that many` of a head of q, k or v: kinds 0, 1 and 2.
    """
    heads, turn, is_q8 = kernel.heads, kernel.turn, kernel.kv_type is KvType.Q8
    size, n_quads, (cached, narrow, _) = heads.size, _n_quads(heads.size), _CACHED[kernel.kv_type]
    q_stride, kv_stride = stride(heads.n_heads * size), stride(heads.n_kv_heads * size)
    n_slots, n_pairs = THREADS // power_of_two(n_quads), turn.n_pairs if turn else 0

    def normalise(kind: int, gain: str, norm: Normalise | None) -> str:
        """Every thread takes the sums, so that no barrier is under a condition."""
        if not norm:
            return ""

        def scale(v: str, n: str) -> str:
            bias = when(norm.has_bias, " + " + gather(gain, f"{stride(size)} + {n}"))
            return f"{v} = ({v} - mean) * factor * {gather(gain, n)}{bias};"

        return f"""{{
            let mean = {f"add_lanes(sum_across(own, {n_slots})) / {size}.0" if norm.centred else "0.0"};
            let d = within(own - mean, quad * 4, {size});
            let factor = inverseSqrt(add_lanes(sum_across(d * d, {n_slots})) / {size}.0 + {norm.eps});
            if (kind == {kind}) {{ {scale("own", "n")} {scale("partner", "other")} }}
        }}"""

    rotate = f"""if (kind < 2) {{
        let cosines = record(row, {ANGLES}) + {turn.at if turn else 0} + n % {n_pairs};
        let sines = bitcast<vec4f>({gather("step_table", f"cosines + {n_pairs}")});
        let turned = own * bitcast<vec4f>({gather("step_table", "cosines")}) + select(partner, -partner, leads) * sines;
        own = select(own, turned, n < vec4i({2 * n_pairs}));
    }}"""
    find_peak = f"let m = max_across(abs(own), {n_slots}); let peak = max(max(max(m.x, m.y), max(m.z, m.w)), 1e-30);"
    helpers = f"""
        fn narrow(v: vec4f, peak: f32) -> {cached} {{ return {narrow}; }}
        fn projected(row: i32, kind: i32, head: i32, n: vec4i) -> vec4f {{
            let at = row * select({kv_stride}, {q_stride}, kind == 0) + head * {size} + n;
            if (kind == 0) {{ return {gather("q", "at")}; }}
            if (kind == 1) {{ return {gather("k", "at")}; }}
            return {gather("v", "at")};
        }}
        fn remember(row: i32, kind: i32, head: i32, caches: bool) -> vec4f {{
            let quad = t / {n_slots};
            let n = min(four(quad * 4), vec4i({size - 1}));
            let leads = n < vec4i({n_pairs});
            let other = select(n - {n_pairs}, n + {n_pairs}, leads);
            var own = within(projected(row, kind, head, n), quad * 4, {size});
            var partner = projected(row, kind, head, other);
            {normalise(0, "q_gain", kernel.q_norm)}
            {normalise(1, "k_gain", kernel.k_norm)}
            {when(turn, rotate)}
            own = within(own, quad * 4, {size});
            {find_peak if is_q8 else "let peak = 1.0;"}
            if (caches && kind > 0 && quad < {n_quads}) {{
                let position = record(row, {POSITION});
                let home = (page_of(row, {kernel.group}, position) * {heads.n_kv_heads} + head) * {PAGE_SIZE};
                let place = position % {PAGE_SIZE};
                if (kind == 1) {{
                    keys[home * {n_quads} + quad * {PAGE_SIZE} + place] = narrow(own, peak);
                }} else {{
                    values[(home + place) * {n_quads} + quad] = narrow(own, peak);
                }}
                {when(is_q8, "if (quad == 0) { scales[(home + place) * 2 + kind - 1] = peak; }")}
            }}
            return own;
        }}"""
    gains = {"q_gain": when(kernel.q_norm, "f32"), "k_gain": when(kernel.k_norm, "f32")}
    return {"q": "f32", "k": "f32", "v": "f32", **gains}, n_slots, helpers


def _pages(kv_type: KvType) -> dict[str, str]:
    return {"keys": _CACHED[kv_type][0], "values": _CACHED[kv_type][0], "scales": when(kv_type is KvType.Q8, "f32")}


def _store_quad(size: int, start: str, quad: str, v: str) -> str:
    return each(range(4), lambda i: f"if ({quad} * 4 + {i} < {size}) {{ out[{start} + {quad} * 4 + {i}] = {v}[{i}]; }}")


def remember(kernel: Remember, target: Target) -> Shader:
    heads, (reads, n_slots, helpers) = kernel.heads, _remembering(kernel)
    n_all, start = (
        heads.n_heads + 2 * heads.n_kv_heads,
        f"row * {stride(heads.n_heads * heads.size)} + head * {heads.size}",
    )
    return build(
        target,
        (target.n_rows, ceil_div(n_all, n_slots), 1),
        reads=reads,
        writes={"out": "f32", **_pages(kernel.kv_type)},
        helpers=helpers,
        body=f"""
            let row = group.x;
            if (row >= step_table[{N_TOKENS}]) {{ return; }}
            let slot = group.y * {n_slots} + t % {n_slots};
            let kind = i32(slot >= {heads.n_heads}) + i32(slot >= {heads.n_heads + heads.n_kv_heads});
            let head = select(max(slot - {heads.n_heads}, 0) % {heads.n_kv_heads}, slot, kind == 0);
            let own = remember(row, kind, head, slot < {n_all});
            if (kind == 0) {{ {_store_quad(heads.size, start, f"t / {n_slots}", "own")} }}""",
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
    as_result = "let result = v / total;" + _store_quad(size, f"row * {q_stride} + head * {size}", "t", "result")

    reads, writes, helpers = {"q": "f32", **_pages(kernel.kv_type)}, {"out": "f32"}, ""
    load_queries = f"""for (var n = t; n < {n_queries * n_quads}; n += {THREADS}) {{
        let query = min(first_query + n / {n_quads}, record(task, {TASK_LENGTH}) * {sharing} - 1);
        let at = (row + query / {sharing}) * {q_stride} + (kv_head * {sharing} + query % {sharing}) * {size}
            + min(four(n % {n_quads} * 4), vec4i({size - 1}));
        queries[n] = within({gather("q", "at")}, n % {n_quads} * 4, {size}) * {float(heads.scale)};
    }}"""
    if kernel.remember:  # each workgroup turns its own queries, and the one that will read the new key caches it
        (reads, n_slots, helpers), writes = _remembering(kernel.remember), writes | _pages(kernel.kv_type)
        load_queries = f"""for (var first = 0; first < {n_queries + 2}; first += {n_slots}) {{
            let slot = first + t % {n_slots};
            let kind = clamp(slot - {n_queries - 1}, 0, 2);
            let head = select(kv_head, kv_head * {sharing} + min(first_query + slot, {sharing - 1}), kind == 0);
            let own = remember(row, kind, head, slot < {n_queries + 2} && start <= position && position < stop);
            if (kind == 0 && t / {n_slots} < {n_quads}) {{
                queries[slot * {n_quads} + t / {n_slots}] = own * {float(heads.scale)};
            }}
        }}
        storageBarrier();"""

    # wgpu's guard on loops keeps drivers from unrolling them, and a single token has little else to hide a load behind.
    loads, apart = range(4 if kernel.task_rows == 1 and n_quads % 4 == 0 else 1), THREADS // period

    def score(j: int) -> str:
        def columns(f: int) -> str:
            return ", ".join(f"queries[{(4 * f + i) * n_quads + j} + quad]" for i in range(4))

        return each(fours, lambda f: f"score{f} += widen(v{j}) * mat4x4f({columns(f)});")

    def mix(j: int) -> str:
        return each_query(lambda f, i: f"mix{f}[{i}] += widen(v{j}) * shares[{f * THREADS + j * apart} + n][{i}];")

    return build(
        target,
        (target.n_rows * parts, heads.n_kv_heads, target.n_splits),
        reads=reads,
        writes=writes,
        helpers=f"""
            var<private> kv_head: i32;
            var<private> split: i32;
            var<workgroup> queries: array<vec4f, {n_queries * n_quads}>;
            var<workgroup> shares: array<vec4f, {len(fours) * THREADS}>;
            var<workgroup> homes: array<i32, {THREADS}>;
            fn widen(v: {cached}) -> vec4f {{ return {widen}; }}
            fn store(task: i32, query: i32, v: vec4f, peak: f32, total: f32) {{
                if (query >= record(task, {TASK_LENGTH}) * {sharing} || t >= {n_quads}) {{ return; }}
                let row = record(task, {TASK_ROW}) + query / {sharing};
                let head = kv_head * {sharing} + query % {sharing};
                {as_summary if kernel.split else as_result}
            }}
            {helpers}""",
        body=f"""
            let task = group.x / {parts};
            let first_query = group.x % {parts} * {n_queries};
            if (task >= step_table[{N_TASKS}] || first_query >= record(task, {TASK_LENGTH}) * {sharing}) {{ return; }}
            kv_head = group.y;
            split = group.z;
            let row = record(task, {TASK_ROW});
            let position = record(row, {POSITION});
            let oldest = max(0, position + 1 - {window});
            let end = position + record(task, {TASK_LENGTH});
            let per_split = (end - oldest + step_table[{N_SPLITS}] - 1) / step_table[{N_SPLITS}];
            let start = oldest + group.z * per_split;
            let stop = min(start + per_split, end);
            {load_queries}
            workgroupBarrier();
            {each(fours, lambda f: f"var peak{f} = vec4f({LOWEST}); var total{f} = vec4f(); var mix{f} = mat4x4f();")}
            for (var block = start; block < stop; block += {THREADS}) {{
                let key = block + t;
                let real = min(key, stop - 1);
                let page = (page_of(row, {kernel.group}, real) * {heads.n_kv_heads} + group.y) * {PAGE_SIZE};
                let home = page + real % {PAGE_SIZE};
                homes[t] = home;
                {each(fours, lambda f: f"var score{f} = vec4f();")}
                for (var quad = 0; quad < {n_quads} && key < stop; quad += {len(loads)}) {{
                    let at = page * {n_quads} + quad * {PAGE_SIZE} + real % {PAGE_SIZE};
                    {each(loads, lambda j: f"let v{j} = keys[at + {j * PAGE_SIZE}];")}
                    {each(loads, score)}
                }}
                {each(fours, weigh)}
                workgroupBarrier();
                let own_quad = min(t % {period}, {n_quads - 1});
                for (var n = t / {period}; n < min({THREADS}, stop - block); n += {len(loads) * apart}) {{
                    {each(loads, lambda j: f"let v{j} = values[homes[n + {j * apart}] * {n_quads} + own_quad];")}
                    {each(loads, mix)}
                }}
                workgroupBarrier();
            }}
            {each(fours, lambda f: f"total{f} = sum_across(total{f}, 1);")}
            {each_query(finish)}""",
    )


def merge(kernel: Merge, target: Target) -> Shader:
    size, floats = kernel.size, summary_floats(kernel.size)
    splits = range(target.n_splits)

    def load(s: int) -> str:
        at = f"first + {s * floats}"
        return f"let s{s} = vec3f(x[{at} + n], x[{at} + {cached_size(size) + 1}], x[{at} + {cached_size(size)}]);"

    return build(
        target,
        (target.n_rows, kernel.n_heads, ceil_div(size, THREADS)),
        reads={"x": "f32"},
        writes={"out": "f32"},
        body=f"""
            let n = group.z * {THREADS} + t;
            if (group.x >= step_table[{N_TOKENS}] || n >= {size}) {{ return; }}
            let first = (group.x * {kernel.n_heads} + group.y) * {len(splits) * floats};
            {each(splits, load)}
            var peak = {LOWEST};
            {each(splits, lambda s: f"peak = max(peak, s{s}.z);")}
            var sums = vec2f();
            {each(splits, lambda s: f"sums += exp(max(s{s}.z - peak, -100.0)) * s{s}.xy;")}
            out[group.x * {stride(kernel.n_heads * size)} + group.y * {size} + n] = sums.x / sums.y;""",
    )
