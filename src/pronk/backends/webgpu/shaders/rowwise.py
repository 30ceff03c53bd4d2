"""Kernels that take each row by itself."""

from pronk.backends.common.gpu.kernels import N_CANDIDATES, Best, Embed, Rowwise, ceil_div, stride
from pronk.backends.common.gpu.step import N_TOKENS, OUTPUT, TOKEN
from pronk.backends.webgpu.shaders import unpack
from pronk.backends.webgpu.shaders.shader import (
    LOWEST,
    THREADS,
    Shader,
    Target,
    activate,
    build,
    count,
    normaliser,
    quads,
    when,
)


def embed(kernel: Embed, target: Target) -> Shader:
    slab = kernel.slab
    return build(
        target,
        (target.n_rows, ceil_div(unpack.n_quads(slab), THREADS), 1),
        reads={"weights0": unpack.element(slab)},
        writes={"out": "vec4f"},
        helpers=unpack.HELPERS + unpack.reader(slab, 0),
        body=f"""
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


def best(kernel: Best, target: Target) -> Shader:
    length = ceil_div(kernel.width, N_CANDIDATES)
    return build(
        target,
        (target.n_rows, N_CANDIDATES, 1),
        reads={"x": "u32"},
        writes={"out": "u32"},
        body=f"""
            if (group.x >= {count(kernel.rows)}) {{ return; }}
            let first = min(group.y * {length}, {kernel.width - length});
            let row = group.x * {stride(kernel.width)};
            var greatest = {LOWEST};
            var index = first;
            for (var n = first + t; n < first + {length}; n += {THREADS}) {{
                // Told by its bits, since a GPU may assume that there is no NaN.
                let v = select(bitcast<f32>(x[row + n]), 3.4e38, (x[row + n] & 0x7fffffffu) > 0x7f800000u);
                if (v > greatest) {{ greatest = v; index = n; }}
            }}
            let wins = greatest == max_across(vec4f(greatest), 1).x;
            let winner = -max_across(vec4f(select({LOWEST}, -f32(index), wins)), 1).x;
            if (t == 0) {{
                out[group.x * {2 * N_CANDIDATES} + group.y] = x[row + i32(winner)];
                out[group.x * {2 * N_CANDIDATES} + {N_CANDIDATES} + group.y] = bitcast<u32>(winner);
            }}""",
    )
