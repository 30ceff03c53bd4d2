"""Read tiled weights in any format: see `backends/common/tiles.py`.

A thread takes a *band* of four adjacent rows, so each load is 16 bytes and each input value is used four times.
A *quad* is four adjacent columns.
"""

from collections.abc import Sequence

from pronk.backends.common.gpu.kernels import TILE_ROWS, Slab
from pronk.backends.common.tiles import FLOAT_COLUMNS, QUADS, STRIP, TileLayout, round_up
from pronk.backends.webgpu.shaders.shader import each, gather, when
from pronk.quant.formats import BF16, F16, F32, BlockFormat, FloatFormat, field_bits

BANDS = TILE_ROWS // 4  # in a tile

HELPERS = """
struct Factors { scale: vec4f, addend: vec4f }
fn halves(words: vec2u) -> vec4f { return vec4f(unpack2x16float(words.x), unpack2x16float(words.y)); }
fn shorts(words: vec2u) -> vec4u { return (words.xxyy >> vec4u(0, 16, 0, 16)) & vec4u(0xffff); }
fn bytes(word: u32) -> vec4u { return (vec4u(word) >> vec4u(0, 8, 16, 24)) & vec4u(0xff); }
// Bytes where they lie, since Apple's shifts are slow: times `BYTE_PLACES`, these are their values.
fn unshifted(word: u32) -> vec4f { return vec4f(vec4u(word) & vec4u(0xff, 0xff00, 0xff0000, 0xff000000)); }
const BYTE_PLACES = 1.0 / vec4f(1.0, 256.0, 65536.0, 16777216.0);
fn half_of(words: vec4u, band: i32) -> vec2u { return select(words.xy, words.zw, (band & 1) == 1); }
"""


def element(slab: Slab) -> str:
    return "vec2u" if slab.format in (F16, BF16) else "vec4u"


def n_quads(slab: Slab) -> int:
    return round_up(slab.n_columns, FLOAT_COLUMNS) // 4


def set_up(slabs: Sequence[Slab]) -> str:
    """What all threads must run before any reads these slabs: tables of levels go to workgroup memory."""
    levels = [
        f"table{n}[{code}] = {level}.0;"
        for n, slab in enumerate(slabs)
        if isinstance(slab.format, BlockFormat)
        for code, level in enumerate(slab.format.table or ())
    ]
    return when(levels, f"if (t == 0) {{ {each(levels, str)} }} workgroupBarrier();")


def reader(slab: Slab, n: int) -> str:
    """`read{n}(band, quad)` gives a matrix with a column for each row of `weights{n}`, so `v * it` is four dots."""
    if isinstance(slab.format, FloatFormat):
        widen = {F32: "bitcast<vec4f>({})", F16: "halves({})", BF16: "bitcast<vec4f>(shorts({}) << vec4u(16))"}
        columns = ", ".join(widen[slab.format].format(f"weights{n}[at + {c * BANDS}]") for c in range(4))
        return f"""fn read{n}(band: i32, quad: i32) -> mat4x4f {{
            let at = (band / {BANDS} * {n_quads(slab)} + quad) * {4 * BANDS} + band % {BANDS};
            return transpose(mat4x4f({columns}));
        }}"""
    return f"""
        {_block_reader(slab.format, slab.n_columns, n)}
        fn read{n}(band: i32, quad: i32) -> mat4x4f {{
            let f = factors{n}(band, quad / {QUADS}, quad % {QUADS});
            let m = levels{n}(band, quad / {QUADS}, quad % {QUADS});
            return mat4x4f({", ".join(f"m[{r}] * f.scale[{r}] + f.addend[{r}]" for r in range(4))});
        }}"""


def _block_reader(form: BlockFormat, n_columns: int, n: int) -> str:
    """`codes{n}`, `levels{n}` and `factors{n}` of (band, strip, quad within the strip)."""
    layout, strips = TileLayout(form, TILE_ROWS), form.block // STRIP
    locate = f"""
        let block = (band / {BANDS} * {n_columns // form.block} + strip / {strips}) * {layout.block_bytes // 16};
        let own = band % {BANDS};"""
    planes = " | ".join(
        f"(((weights{n}[at + ({part.word} + quad * {part.width} / 8) * {BANDS}] >> vec4u(u32(quad * {part.width} % 8)))"
        f" & vec4u({0x01010101 * ((1 << part.width) - 1)}u)) << vec4u({part.low}))"
        for part in layout.code_parts(0)
    )
    return f"""
        fn codes{n}(band: i32, strip: i32, quad: i32) -> vec4u {{
            {locate}
            let at = block + {layout.codes_at // 16} + strip % {strips} * {layout.strip_bytes // 16} + own;
            return {planes};
        }}
        {_level(form, n)}
        fn levels{n}(band: i32, strip: i32, quad: i32) -> mat4x4f {{
            let words = codes{n}(band, strip, quad);
            return mat4x4f({", ".join(f"level{n}(words[{r}])" for r in range(4))});
        }}
        {when(form.scales, _step_half(layout, n))}
        fn factors{n}(band: i32, strip: i32, quad: i32) -> Factors {{
            {locate}
            {_block_factors(layout, n)}
            {_group_factors(form, n) if form.scales else ""}
            return f;
        }}"""


def _level(form: BlockFormat, n: int) -> str:
    if not form.table:
        return f"fn level{n}(word: u32) -> vec4f {{ return unshifted(word) * BYTE_PLACES - {form.zero}.0; }}"
    return f"""
        var<workgroup> table{n}: array<f32, {len(form.table)}>;
        fn level{n}(word: u32) -> vec4f {{ let code = bytes(word); return {gather(f"table{n}", "code")}; }}"""


def _block_factors(layout: TileLayout, n: int) -> str:
    form = layout.form
    if form.d_is_exponent:
        return f"""
            let e = bytes(weights{n}[block][own]);
            let power = select((e - 1u) << vec4u(23), (e + 1u) << vec4u(21), e < vec4u(2));
            var f = Factors(bitcast<vec4f>(power), vec4f());"""
    d, dmin = (f"halves(half_of(weights{n}[block + {at // 16} + own / 2], own))" for at in (0, layout.dmin_at))
    return f"var f = Factors({d}, {'vec4f()' if form.dmin_at is None else dmin if form.adds_minimum else '-' + dmin});"


def _step_half(layout: TileLayout, n: int) -> str:
    """The half of a word of steps that belongs to even groups, or to odd ones."""
    whole, rest = divmod(layout.step_bits, 32)
    short = f"shorts(half_of(weights{n}[at + {whole * BANDS} + own / 2], own))"
    return f"""fn step_half{n}(block: i32, own: i32, word: i32, odd: u32) -> vec4u {{
        let at = block + {layout.steps_at // 16};
        {when(rest, f"if (word >= {whole}) {{ return ({short} >> vec4u(8 * odd)) & vec4u(0xff); }}")}
        return (weights{n}[at + word * {BANDS} + own] >> vec4u(16 * odd)) & vec4u(0xffff);
    }}"""


def _group_factors(form: BlockFormat, n: int) -> str:
    scale_bits, minimum_bits = field_bits(form.scales), field_bits(form.minimums)
    bits = scale_bits + minimum_bits
    straddle = f"if (bit % 16 > {16 - bits}) {{ steps |= step_half{n}(block, own, bit / 16 + 1, odd) << vec4u(16); }}"
    minimum = f"f.addend *= vec4f((steps >> vec4u({scale_bits})) & vec4u({(1 << minimum_bits) - 1}));"
    return f"""
        let number = (strip % {form.block // STRIP} * {STRIP} + quad * 4) / {form.group};
        let odd = u32(number % 2);
        let bit = number / 2 * {bits};
        var steps = step_half{n}(block, own, bit / 16, odd);
        {when(16 % bits, straddle)}
        steps >>= vec4u(u32(bit % 16));
        f.scale *= vec4f(steps & vec4u({(1 << scale_bits) - 1})) - {form.scale_zero}.0;
        {when(minimum_bits, minimum)}"""
