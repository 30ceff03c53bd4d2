"""LoRA, with each row's own adapters and weights: see `backends/common/gpu/adapters.py`."""

from pronk.backends.common.gpu.adapters import DOWN, ENTRY_WORDS, RANK, SLOT, STRETCH, UP
from pronk.backends.common.gpu.kernels import Expand, Rows, Shrink, ceil_div, stride
from pronk.backends.common.gpu.step import ADAPTERS, N_ADAPTERS, N_OUTPUTS, N_SLOTS, OUTPUT, SCALINGS, TOKEN
from pronk.backends.webgpu.shaders.shader import THREADS, Shader, Target, build, count, when

_HELPERS = f"""
fn entry_of(token_row: i32, n: i32) -> i32 {{ return step_table[record(token_row, {ADAPTERS}) + n] * {ENTRY_WORDS}; }}
fn factor(at: i32) -> f32 {{ return bitcast<f32>(adapters[at]); }}
"""


def _find_row(rows: Rows) -> str:
    return f"""
        if (group.x >= {count(rows)}) {{ return; }}
        let token_row = {f"record(group.x, {OUTPUT})" if rows.word == N_OUTPUTS else "group.x"};
        let n_adapters = record(token_row, {N_ADAPTERS});"""


def shrink(kernel: Shrink, target: Target) -> Shader:
    """A workgroup has one row and one rank, counted through all of the row's adapters."""
    n_columns = kernel.n_columns
    dot = f"""
        var own = 0.0;
        for (var n = t; n < {n_columns}; n += {THREADS}) {{
            own += factor(down + n) * x[group.x * {stride(n_columns)} + n];
        }}
        let v = sum_across(vec4f(own), 1).x;"""
    return build(
        target,
        (target.n_rows, kernel.rank, 1),
        reads={"adapters": "i32", "x": when(not kernel.embeds, "f32")},
        writes={"out": "f32"},
        helpers=_HELPERS,
        body=f"""
            {_find_row(kernel.rows)}
            var rank = group.y;
            var down = -1;
            for (var n = 0; n < n_adapters && rank >= 0; n++) {{
                let entry = entry_of(token_row, n);
                if (rank < adapters[entry + {RANK}]) {{ down = adapters[entry + {DOWN}] + rank * {n_columns}; }}
                rank -= adapters[entry + {RANK}];
            }}
            if (down < 0) {{ return; }}
            {f"let v = factor(down + record(token_row, {TOKEN}));" if kernel.embeds else dot}
            if (t == 0) {{ out[group.x * {stride(kernel.rank)} + group.y] = v; }}""",
    )


def expand(kernel: Expand, target: Target) -> Shader:
    return build(
        target,
        (target.n_rows, ceil_div(kernel.width, THREADS), 1),
        reads={"adapters": "i32", "x": "f32", "bias": when(kernel.biased, "f32")},
        writes={"out": "f32"},
        helpers=_HELPERS,
        body=f"""
            {_find_row(kernel.rows)}
            let column = group.y * {THREADS} + t;
            if (column >= {kernel.width}) {{ return; }}
            var y = out[group.x * {stride(kernel.width)} + column];
            var low = group.x * {stride(kernel.rank)};
            for (var n = 0; n < n_adapters; n++) {{
                let entry = entry_of(token_row, n);
                let up = adapters[entry + {UP}] + column;
                var change = 0.0;
                for (var r = 0; r < adapters[entry + {RANK}]; r++) {{
                    change += x[low + r] * factor(up + r * {kernel.width});
                }}
                low += adapters[entry + {RANK}];
                if (adapters[entry + {STRETCH}] != 0) {{
                    let stretch = factor(adapters[entry + {STRETCH}] + column);
                    change += stretch * (y{when(kernel.biased, " - bias[column]")});
                }}
                let slot = min(adapters[entry + {SLOT}], record(token_row, {N_SLOTS}) - 1);
                y += step_float(record(token_row, {SCALINGS}) + slot * n_adapters + n) * change;
            }}
            out[group.x * {stride(kernel.width)} + column] = y;""",
    )
