"""LoRA, with each row's own adapters and weights: see `backends/common/gpu/adapters.py`."""

from pronk.backends.common.gpu.adapters import DOWN, ENTRY_WORDS, RANK, SLOT, STRETCH, UP
from pronk.backends.common.gpu.kernels import Expand, Rows, Shrink, ceil_div, stride
from pronk.backends.common.gpu.step import ADAPTERS, N_ADAPTERS, N_OUTPUTS, N_SLOTS, OUTPUT, SCALINGS, TOKEN
from pronk.backends.webgpu.shaders.shader import (
    THREADS,
    Shader,
    Target,
    build,
    count,
    each,
    gather,
    normaliser,
    quads,
    when,
)

HELPERS = f"""
fn entry_of(token_row: i32, n: i32) -> i32 {{ return step_table[record(token_row, {ADAPTERS}) + n] * {ENTRY_WORDS}; }}
"""


def _find_adapters(rows: Rows) -> str:
    return f"""
        let token_row = {f"record(row, {OUTPUT})" if rows.word == N_OUTPUTS else "row"};
        let n_adapters = record(token_row, {N_ADAPTERS});"""


def _factors(number: int, indices: str) -> str:
    return f"bitcast<vec4f>({gather(f'adapters{number}', indices)})"


def shrink(kernel: Shrink, target: Target) -> Shader:
    """A workgroup has one row, one map and one rank, counted through all of the row's adapters."""
    n_columns, maps = kernel.n_columns, range(kernel.n_maps)

    def own_sum(n: int) -> str:
        dot = f"""for (var quad = t; quad * 4 < {n_columns}; quad += {THREADS}) {{
            let at = down + min(four(quad * 4), vec4i({n_columns - 1}));
            own += {_factors(n, "at")} * input(row * {quads(n_columns)}, quad);
        }}"""
        look_up = f"if (t == 0) {{ own.x = bitcast<f32>(adapters{n}[down + record(token_row, {TOKEN})]); }}"
        return f"""if (group.z == {n}) {{
            var rank = group.y;
            for (var n = 0; n < n_adapters && rank >= 0; n++) {{
                let entry = entry_of(token_row, n);
                if (rank < adapters{n}[entry + {RANK}]) {{
                    let down = adapters{n}[entry + {DOWN}] + rank * {n_columns};
                    {look_up if kernel.embeds else dot}
                }}
                rank -= adapters{n}[entry + {RANK}];
            }}
        }}"""

    return build(
        target,
        (target.n_rows, kernel.rank, kernel.n_maps),
        reads={f"adapters{n}": "i32" for n in maps}
        | {"x": when(not kernel.embeds, "vec4f"), "gain": when(kernel.norm, "vec4f")},
        writes={"out": "f32"},
        helpers=HELPERS + when(not kernel.embeds, normaliser(kernel.norm, n_columns)),
        body=f"""
            let row = group.x;
            if (row >= {count(kernel.rows)}) {{ return; }}
            {_find_adapters(kernel.rows)}
            if (n_adapters == 0) {{ return; }}
            {when(kernel.norm, f"measure(row * {quads(n_columns)});")}
            var own = vec4f();
            {each(maps, own_sum)}
            let v = add_lanes(sum_across(own, 1));
            let first = row * {stride(kernel.n_maps * kernel.rank)} + group.z * {kernel.rank};
            if (t == 0) {{ out[first + group.y] = v; }}""",
    )


def expanding(number: int, rows: Rows, width: int, low: str, first_rank: str, first_column: str, period: int) -> str:
    """Apply `adapters{number}` to `total`: four columns of `row`, without their bias, from `first_column` on.

    Its ranks lie in the buffer `low` from `first_rank` on. Threads that are equal modulo `period` share them.
    """
    store = f"adapters{number}"
    return f"""
        {_find_adapters(rows)}
        let columns = min(four({first_column}), vec4i({width - 1}));
        var first_rank = {first_rank};
        for (var n = 0; n < n_adapters; n++) {{
            let entry = entry_of(token_row, n);
            var change = vec4f();
            for (var r = t / {period}; r < {store}[entry + {RANK}]; r += {THREADS // period}) {{
                let up = {store}[entry + {UP}] + r * {width} + columns;
                change += {low}[first_rank + r] * {_factors(number, "up")};
            }}
            first_rank += {store}[entry + {RANK}];
            if ({store}[entry + {STRETCH}] != 0) {{
                let stretch = {store}[entry + {STRETCH}] + columns;
                change += {_factors(number, "stretch")} * total;
            }}
            let slot = min({store}[entry + {SLOT}], record(token_row, {N_SLOTS}) - 1);
            total += step_float(record(token_row, {SCALINGS}) + slot * n_adapters + n) * change;
        }}"""


def expand(kernel: Expand, target: Target) -> Shader:
    width, bias = kernel.width, "bias[quad]" if kernel.biased else "vec4f()"
    return build(
        target,
        (target.n_rows, ceil_div(width, 4 * THREADS), 1),
        reads={"adapters0": "i32", "x": "f32", "bias": when(kernel.biased, "vec4f")},
        writes={"out": "vec4f"},
        helpers=HELPERS,
        body=f"""
            let row = group.x;
            let quad = group.y * {THREADS} + t;
            if (row >= {count(kernel.rows)} || quad * 4 >= {width}) {{ return; }}
            var total = out[row * {quads(width)} + quad] - {bias};
            {expanding(0, kernel.rows, width, "x", f"row * {stride(kernel.rank)}", "quad * 4", THREADS)}
            out[row * {quads(width)} + quad] = within(total + {bias}, quad * 4, {width});""",
    )
