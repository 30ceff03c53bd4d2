"""Matrix products: one kernel for a few rows, bound by memory, and one for many, with tiles in workgroup memory."""

from collections.abc import Callable
from itertools import accumulate

from pronk.backends.common.gpu.kernels import TILE_ROWS, Product, Slab, ceil_div, stride
from pronk.backends.common.tiles import QUADS, STRIP, padded_rows
from pronk.backends.webgpu.shaders import adapters, experts, unpack
from pronk.backends.webgpu.shaders.shader import (
    THREADS,
    Shader,
    Target,
    activate,
    build,
    count,
    each,
    normaliser,
    quads,
    when,
)
from pronk.backends.webgpu.shaders.unpack import BANDS
from pronk.quant.formats import BF16, F32, BlockFormat

_SLICES = THREADS // BANDS  # threads that share a band's columns
_TILED_BANDS = THREADS // QUADS  # so that each thread decodes one quad of one band of a strip


def product(kernel: Product, target: Target) -> Shader:
    return (_tiled if kernel.tiled else _few_rows)(kernel, target)


def _outputs(kernel: Product) -> tuple[Slab, ...]:
    return kernel.slabs[: 1 if kernel.gated else None]


def _switch(kernel: Product, case: Callable[[int], str]) -> str:
    """The code for this workgroup's output. No barrier may be inside."""
    return " else ".join(f"if (output == {n}) {{ {case(n)} }}" for n in range(len(_outputs(kernel))))


def _build(kernel: Product, target: Target, across: int, group_bands: int, helpers: str, body: str) -> Shader:
    """Workgroups of `group_bands` bands run down each output's matrix in turn. The body gets `output` and `top`."""
    outputs = _outputs(kernel)
    starts = [0, *accumulate(ceil_div(slab.n_rows, 4 * group_bands) for slab in outputs)]
    reads: dict[str, str | None] = {"x": "vec4f", "gain": when(kernel.norm, "vec4f")}
    reads |= {
        "residual": when(kernel.adds, "vec4f"),
        "members" if kernel.tiled else "chosen": when(kernel.n_experts, "i32"),
        "scores": when(kernel.route, "vec4i"),
        "low": when(kernel.adapted, "f32"),
        **{f"adapters{n}": "i32" for n in range(len(kernel.adapted))},
    }
    for n, slab in enumerate(kernel.slabs):
        reads |= {f"weights{n}": unpack.element(slab), f"bias{n}": when(kernel.biased[n], "vec4f")}

    def claim(n: int) -> str:
        return f"if (group.y >= {starts[n]}) {{ output = {n}; base = {starts[n]}; }}"

    def biased(n: int, total: str) -> str:
        return total + when(kernel.biased[n], f" + bias{n}[expert * {quads(kernel.slabs[n].width)} + quad]")

    def store(n: int) -> str:
        slab = outputs[n]
        return f"""if (band * 4 < {slab.n_rows}) {{
            let quad = {slab.first // 4} + band;
            let at = row * {quads(slab.width)} + quad;
            var v = {biased(n, "first")};
            v = {activate(kernel.activation, "v")};
            {f"v *= {biased(1, 'second')};" if kernel.gated else ""}
            out{n}[at] = within(v{when(kernel.adds, " + residual[at]")}, quad * 4, {slab.width});
        }}"""

    return build(
        target,
        (across, starts[-1], 1),
        reads=reads,
        writes={**{f"out{n}": "vec4f" for n in range(len(outputs))}, **(experts.ROUTED if kernel.route else {})},
        helpers=f"""
            var<private> output: i32;
            var<private> expert: i32;
            {unpack.HELPERS}
            {each(enumerate(kernel.slabs), lambda pair: unpack.reader(pair[1], pair[0]))}
            fn store(row: i32, band: i32, first: vec4f, second: vec4f) {{ {_switch(kernel, store)} }}
            {helpers}""",
        body=f"""
            {unpack.set_up(kernel.slabs)}
            var base = 0;
            {each(range(len(outputs)), claim)}
            let top = (group.y - base) * {group_bands};
            {body}""",
    )


def _expert_band(slab: Slab) -> str:
    return f"expert * {padded_rows(slab.n_rows) // 4} + band"


def _few_rows(kernel: Product, target: Target) -> Shader:
    """A workgroup has one tile and one row. Rows vary fastest, so that those after the first find the tile cached."""
    n_columns = kernel.slabs[0].n_columns
    n_strips = n_columns // STRIP
    fits = n_strips * (STRIP + 4) + 20 * THREADS <= target.traits.workgroup_bytes
    packed = [
        target.traits.packed_dot and fits and isinstance(slab.format, BlockFormat) and not slab.format.table
        for slab in kernel.slabs
    ]
    quantize = f"""
        var<workgroup> packed: array<u32, {n_strips * QUADS}>;
        var<workgroup> packed_scales: array<f32, {n_strips}>;
        fn quantize(at: i32) {{
            for (var strip = t; strip < {n_strips}; strip += {THREADS}) {{
                var peaks = bitcast<vec4u>(vec4f(1e-30));  // as integers, so that a NaN wins
                {each(range(QUADS), lambda q: f"let v{q} = input(at, strip * {QUADS} + {q});")}
                {each(range(QUADS), lambda q: f"peaks = max(peaks, bitcast<vec4u>(v{q}) & vec4u(0x7fffffff));")}
                let peak = bitcast<f32>(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
                {each(range(QUADS), lambda q: f"packed[{q * n_strips} + strip] = pack4x8snorm(v{q} / peak);")}
                packed_scales[strip] = peak / 127.0;
            }}
            workgroupBarrier();
        }}"""

    def adapt(n: int) -> str:
        """An adapter's change is linear, so each thread adds a few ranks' share of it to its own share of the sum."""
        slab, number = kernel.slabs[n], kernel.adapted.index(n)
        low = f"row * {stride(len(kernel.adapted) * kernel.rank)} + {number * kernel.rank}"
        first_column = f"{slab.first} + band * 4"
        return adapters.expanding(number, kernel.rows, slab.width, "low", low, first_column, BANDS)

    def partial_sum(n: int) -> str:
        return f"""fn partial{n}(row: i32, at: i32, band: i32) -> vec4f {{
            let own = {_expert_band(kernel.slabs[n])};
            var total = vec4f();
            {_accumulate(kernel.slabs[n], n, packed[n])}
            {adapt(n) if n in kernel.adapted else ""}
            return total;
        }}"""

    choose = f"""
        expert = ranked(row / {kernel.spread}, row % {kernel.spread});
        if (group.y == 0 && row % {kernel.spread} == 0) {{ route(row / {kernel.spread}); }}"""
    return _build(
        kernel,
        target,
        target.n_rows,
        TILE_ROWS // 4,
        helpers=normaliser(kernel.norm, n_columns)
        + when(any(packed), quantize)
        + when(kernel.adapted, adapters.HELPERS)
        + (experts.routing(kernel.route, "scores") if kernel.route else "")
        + each(range(len(packed)), partial_sum),
        body=f"""
            let row = group.x;
            if (row >= {count(kernel.rows)}) {{ return; }}
            {when(kernel.n_experts, choose if kernel.route else "expert = chosen[row];")}
            let at = row / {kernel.spread} * {quads(n_columns)};
            let band = top + t % {BANDS};
            measure(at);
            {when(any(packed), "quantize(at);")}
            var first = vec4f();
            {_switch(kernel, lambda n: f"first = partial{n}(row, at, band);")}
            var second = {"partial1(row, at, band)" if kernel.gated else "vec4f()"};
            first = sum_across(first, {BANDS});
            {when(kernel.gated, f"second = sum_across(second, {BANDS});")}
            if (t < {BANDS}) {{ store(row, band, first, second); }}""",
    )


def _accumulate(slab: Slab, n: int, packed: bool) -> str:
    """Add this thread's share of the columns to `total`. A group's scale is applied once, to its sum."""
    form = slab.format
    if not isinstance(form, BlockFormat):
        return f"""for (var quad = t / {BANDS} * 2; quad < {unpack.n_quads(slab)}; quad += {2 * _SLICES}) {{
            total += input(at, quad) * read{n}(own, quad) + input(at, quad + 1) * read{n}(own, quad + 1);
        }}"""
    n_strips, per_group = slab.n_columns // STRIP, form.group // 4
    flip, zero = (0x80808080, 0) if packed and form.bits == 8 else (0, form.zero)  # packed codes are signed

    def float_quad(q: int) -> str:
        by_codes = f"""
            let codes = codes{n}(own, strip, {q});
            dots += v * BYTE_PLACES * mat4x4f({", ".join(f"unshifted(codes[{r}])" for r in range(4))});"""
        return f"""{{
            let v = input(at, strip * {QUADS} + {q});
            {f"dots += v * levels{n}(own, strip, {q});" if form.table else by_codes}
            sum += add_lanes(v);
        }}"""

    def packed_quad(q: int) -> str:
        return f"""{{
            let v = packed[{q * n_strips} + strip];
            let codes = codes{n}(own, strip, {q}) ^ vec4u({flip}u);
            dots += vec4i({", ".join(f"dot4I8Packed(codes[{r}], v)" for r in range(4))});
            sum += dot4I8Packed(0x01010101u, v);
        }}"""

    def group(first: int) -> str:
        addend = when(form.dmin_at is not None, " + f.addend * f32(sum)")
        dots = f"vec4f(dots - {zero} * sum)" if packed else "dots" if form.table else f"(dots - {zero}.0 * sum)"
        return f"""{{
            let f = factors{n}(own, strip, {first});
            {"var dots = vec4i(); var sum = 0;" if packed else "var dots = vec4f(); var sum = 0.0;"}
            {each(range(first, first + per_group), packed_quad if packed else float_quad)}
            total += (f.scale * {dots}{addend}){when(packed, " * packed_scales[strip]")};
        }}"""

    return f"""for (var strip = t / {BANDS}; strip < {n_strips}; strip += {_SLICES}) {{
        {each(range(0, QUADS, per_group), group)}
    }}"""


def _tiled(kernel: Product, target: Target) -> Shader:
    """A workgroup decodes a strip of 64 weight rows at a time. Each thread sums one band for several input rows."""
    n_tokens = target.n_rows // kernel.rows.copies
    busy_rows = target.n_rows // max(kernel.n_experts, 1)
    own_rows = range(4 if busy_rows <= 32 else 8)
    group_rows = len(own_rows) * QUADS
    blocks = ceil_div(n_tokens, group_rows)  # for each expert
    sides = range(1 + kernel.gated)
    narrow = target.traits.f16 and not any(slab.format in (F32, BF16) for slab in kernel.slabs)
    stored = "vec4<f16>" if narrow else "vec4f"

    def read(n: int) -> str:
        slab = kernel.slabs[n]
        inside = f"band * 4 < {slab.n_rows} && quad < {unpack.n_quads(slab)}"
        return f"if ({inside}) {{ m = read{n}({_expert_band(slab)}, quad); }}"

    def share(side: int) -> str:
        return f"""{{
            var m = mat4x4f();
            {read(1) if side else _switch(kernel, read)}
            {each(range(4), lambda r: f"decoded[{(side * 4 + r) * THREADS} + t] = {stored}(m[{r}]);")}
        }}"""

    def multiply(side: int) -> str:
        columns = ", ".join(f"vec4f(decoded[{(side * 4 + r) * THREADS} + at])" for r in range(4))
        return f"let m{side} = mat4x4f({columns});" + each(own_rows, lambda r: f"sum{side}_{r} += v{r} * m{side};")

    def store(r: int) -> str:
        return f"if (first + {r} < n_rows) {{ store(row_of(first + {r}), band, sum0_{r}, sum{sides[-1]}_{r}); }}"

    n_rows = f"members[group.x % {kernel.n_experts} * {kernel.list_words}]" if kernel.n_experts else count(kernel.rows)
    row_of = f"members[expert * {kernel.list_words} + 1 + n]" if kernel.n_experts else "n"
    return _build(
        kernel,
        target,
        blocks * max(kernel.n_experts, 1),
        _TILED_BANDS,
        helpers=f"""
            var<workgroup> decoded: array<{stored}, {len(sides) * 4 * THREADS}>;
            var<workgroup> inputs: array<vec4f, {group_rows * QUADS}>;
            fn row_of(n: i32) -> i32 {{ return {row_of}; }}""",
        body=f"""
            expert = group.x % {max(kernel.n_experts, 1)};
            let n_rows = {n_rows};
            let start = group.x / {max(kernel.n_experts, 1)} * {group_rows};
            if (start >= n_rows) {{ return; }}
            let band = top + t % {_TILED_BANDS};
            let mine = t / {_TILED_BANDS} * {len(own_rows)};
            {each(sides, lambda side: each(own_rows, lambda r: f"var sum{side}_{r} = vec4f();"))}
            for (var strip = 0; strip < {ceil_div(kernel.slabs[0].n_columns, STRIP)}; strip++) {{
                let quad = strip * {QUADS} + t / {_TILED_BANDS};
                {each(sides, share)}
                for (var n = t; n < {group_rows * QUADS}; n += {THREADS}) {{
                    let row = row_of(min(start + n / {QUADS}, n_rows - 1)) / {kernel.spread};
                    inputs[n] = x[row * {quads(kernel.slabs[0].n_columns)} + strip * {QUADS} + n % {QUADS}];
                }}
                workgroupBarrier();
                for (var q = 0; q < {QUADS}; q++) {{
                    let at = q * {_TILED_BANDS} + t % {_TILED_BANDS};
                    {each(own_rows, lambda r: f"let v{r} = inputs[(mine + {r}) * {QUADS} + q];")}
                    {each(sides, multiply)}
                }}
                workgroupBarrier();
            }}
            let first = start + mine;
            {each(own_rows, store)}""",
    )
