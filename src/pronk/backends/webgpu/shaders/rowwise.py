"""Kernels that take each row by itself."""

from pronk.backends.common.gpu.kernels import N_BUCKETS, SHORTLIST_FLOATS, Embed, Rowwise, Shortlist, ceil_div, stride
from pronk.backends.common.gpu.step import N_TOKENS, OUTPUT, SHARPNESS, TOKEN
from pronk.backends.webgpu.shaders import unpack
from pronk.backends.webgpu.shaders.shader import (
    LOWEST,
    THREADS,
    Shader,
    Target,
    activate,
    build,
    count,
    each,
    gather,
    normaliser,
    quads,
    when,
)

_HUGE, _ABSENT = "3e38", "-3.4e38"


def embed(kernel: Embed, target: Target) -> Shader:
    slab = kernel.slab
    return build(
        target,
        (target.n_rows, ceil_div(unpack.n_quads(slab), THREADS), 1),
        reads={"weights0": unpack.element(slab)},
        writes={"out": "vec4f"},
        helpers=unpack.HELPERS + unpack.reader(slab, 0),
        body=f"""
            {unpack.set_up([slab])}
            let quad = group.y * {THREADS} + t;
            if (group.x >= step_table[{N_TOKENS}] || quad >= {unpack.n_quads(slab)}) {{ return; }}
            let token = record(group.x, {TOKEN}) - {slab.first};
            if (token < 0 || token >= {slab.n_rows}) {{ return; }}
            var rows = read0(token / 4, quad);
            out[group.x * {quads(slab.n_columns)} + quad] = rows[token % 4] * {float(kernel.scale)};""",
    )


def rowwise(kernel: Rowwise, target: Target) -> Shader:
    n_quads, cap = quads(kernel.width), float(kernel.softcap or 0)
    n_groups = 1 if kernel.norm else ceil_div(n_quads, THREADS)
    optional = {"gain": kernel.norm, "times": kernel.gated, "residual": kernel.adds}
    return build(
        target,
        (target.n_rows, n_groups, 1),
        reads={"x": "vec4f", **{name: when(present, "vec4f") for name, present in optional.items()}},
        writes={"out": "vec4f"},
        helpers=normaliser(kernel.norm, kernel.width),
        body=f"""
            if (group.x >= {count(kernel.rows)}) {{ return; }}
            let source = {f"record(group.x, {OUTPUT})" if kernel.gathers else "group.x"} * {n_quads};
            measure(source);
            for (var quad = group.y * {THREADS} + t; quad < {n_quads}; quad += {n_groups * THREADS}) {{
                let at = group.x * {n_quads} + quad;
                var v = input(source, quad);
                {when(cap, f"v = {cap} * safe_tanh(v / {cap});")}
                v = {activate(kernel.activation, "v")};
                {when(kernel.gated, "v *= times[at];")}
                {when(kernel.adds, "v += residual[at];")}
                out[at] = within(v, quad * 4, {kernel.width});
            }}""",
    )


def shortlist(kernel: Shortlist, target: Target) -> Shader:
    """A thread has one bucket."""
    fours = range(2)  # loaded together, so that their latencies overlap

    def load(f: int) -> str:
        return f"""
            let columns{f} = first + four({4 * f}) * {N_BUCKETS};
            let at{f} = group.x * {stride(kernel.width)} + min(columns{f}, vec4i({kernel.width - 1}));
            let bits{f} = {gather("x", f"at{f}")};
            let v{f} = select(vec4f({_ABSENT}), tame(bits{f}), columns{f} < vec4i({kernel.width}));"""

    def line(n: int, bits: str) -> str:
        return f"out[group.x * {SHORTLIST_FLOATS} + {n * N_BUCKETS} + bucket] = {bits};"

    return build(
        target,
        (target.n_rows, N_BUCKETS // THREADS, 1),
        reads={"x": "u32"},
        writes={"out": "u32"},
        helpers=f"""
            var<private> sharpness: f32;
            var<private> best: vec4f;
            var<private> places: vec4f;
            // NaN and infinity are told by their bits, since a GPU may assume that there are none.
            fn tame(bits: vec4u) -> vec4f {{
                let extreme = select(vec4f({_HUGE}), vec4f({LOWEST}), bits == vec4u(0xff800000));
                return select(bitcast<vec4f>(bits), extreme, (bits & vec4u(0x7f800000)) == vec4u(0x7f800000));
            }}
            fn insert(v: f32, column: i32) {{
                let beats = vec4f(v) > best;
                let moves = vec4<bool>(false, beats.xyz);
                places = select(places, select(vec4f(f32(column)), places.xxyz, moves), beats);
                best = select(best, select(vec4f(v), best.xxyz, moves), beats);
            }}
            fn weigh(v: vec4f) -> vec4f {{
                return exp(max(v - best.x, vec4f(-1e6)) * sharpness);
            }}""",
        body=f"""
            if (group.x >= {count(kernel.rows)}) {{ return; }}
            let bucket = group.y * {THREADS} + t;
            sharpness = bitcast<f32>(record(group.x, {SHARPNESS}));
            best = vec4f({_ABSENT});
            var sums = vec4f();
            for (var first = bucket; first < {kernel.width}; first += {4 * len(fours) * N_BUCKETS}) {{
                let before = best.xxxx;
                {each(fours, load)}
                {each(fours, lambda f: each(range(4), lambda i: f"insert(v{f}[{i}], columns{f}[{i}]);"))}
                sums = sums * weigh(before) + {" + ".join(f"weigh(v{f})" for f in fours)};
            }}
            let values = select(bitcast<vec4u>(best), vec4u(0x7f800000), best >= vec4f({_HUGE}));
            {each(range(4), lambda i: line(i, f"values[{i}]") + line(4 + i, f"bitcast<u32>(places[{i}])"))}
            {line(8, "bitcast<u32>(add_lanes(sums))")}""",
    )
