"""The frame of every shader, and the pieces that several use.

A body sees `t`, its thread's number, and `group`, its workgroup's. Indices are signed, as the step table is.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from pronk.backends.common.gpu.kernels import Normalise, Rows, stride
from pronk.backends.common.gpu.step import HEADER_WORDS, PAGES, RECORD_WORDS
from pronk.model.parts import Activation
from pronk.model.runner import PAGE_SIZE

THREADS = 128
LOWEST = "-3e38"  # WGSL has no infinity

Item = TypeVar("Item")


@dataclass(frozen=True)
class Traits:
    """What an adapter does well."""

    subgroups: bool
    f16: bool
    packed_dot: bool
    workgroup_bytes: int


@dataclass(frozen=True)
class Target:
    n_rows: int
    n_splits: int
    traits: Traits


@dataclass(frozen=True)
class Shader:
    source: str
    bindings: Mapping[str, bool]  # in order, with whether each is written
    grid: tuple[int, int, int]


_PRELUDE = f"""
var<private> t: i32;
fn record(row: i32, word: i32) -> i32 {{ return step_table[{HEADER_WORDS} + row * {RECORD_WORDS} + word]; }}
fn step_float(at: i32) -> f32 {{ return bitcast<f32>(step_table[at]); }}
fn page_of(row: i32, cache_group: i32, position: i32) -> i32 {{
    return step_table[record(row, {PAGES} + cache_group) + position / {PAGE_SIZE}];
}}
fn safe_tanh(v: vec4f) -> vec4f {{ return tanh(clamp(v, vec4f(-15.0), vec4f(15.0))); }}
fn four(first: i32) -> vec4i {{ return first + vec4i(0, 1, 2, 3); }}
fn within(v: vec4f, first: i32, width: i32) -> vec4f {{ return select(vec4f(), v, four(first) < vec4i(width)); }}
fn add(a: vec4f, b: vec4f) -> vec4f {{ return a + b; }}
fn add_lanes(v: vec4f) -> f32 {{ return v.x + v.y + v.z + v.w; }}
"""


def build(
    target: Target,
    grid: tuple[int, int, int],
    *,
    reads: Mapping[str, str | None],
    writes: Mapping[str, str | None],
    body: str,
    helpers: str = "",
    threads: int = THREADS,
) -> Shader:
    """`reads` and `writes` give each buffer's element type, or None if this variant lacks the buffer."""
    arrays = {name: element for name, element in {"step": "i32", **reads, **writes}.items() if element}
    declarations = [
        f"@group(0) @binding({n}) var<storage, {'read_write' if name in writes else 'read'}> "
        f"{'step_table' if name == 'step' else name}: array<{element}>;"
        for n, (name, element) in enumerate(arrays.items())
    ]
    reduces = any(name in helpers + body for name in ("sum_across", "max_across"))
    subgroups = reduces and target.traits.subgroups
    # Numbering the threads by subgroup makes a shuffle's partner a known thread.
    builtins = "@builtin(subgroup_id) s: u32, @builtin(subgroup_size) n: u32, @builtin(subgroup_invocation_id) i: u32"
    builtins = builtins if subgroups else "@builtin(local_invocation_index) i: u32"
    source = f"""{when("<f16>" in helpers, "enable f16;")}
        {each(declarations, str)}
        {_PRELUDE}
        {when(reduces, _reductions(threads, subgroups))}
        {helpers}
        @compute @workgroup_size({threads})
        fn main(@builtin(workgroup_id) id: vec3u, {builtins}) {{
            {"t = i32(s * n + i); lanes = i32(n);" if subgroups else "t = i32(i);"}
            let group = vec3i(id);
            {body}
        }}"""
    return Shader(source, {name: name in writes for name in arrays}, grid)


def _reductions(threads: int, subgroups: bool) -> str:
    """`sum_across(v, period)` and `max_across`: over the threads that are equal modulo `period`, a power of two."""

    def reduction(name: str, combine: str) -> str:
        by_subgroups = f"""
            for (var d = period; d < lanes; d *= 2) {{ v = {combine}(v, subgroupShuffleXor(v, u32(d))); }}
            exchange[t] = v;
            workgroupBarrier();
            let apart = max(period, lanes);
            v = exchange[t % apart];
            for (var i = t % apart + apart; i < {threads}; i += apart) {{ v = {combine}(v, exchange[i]); }}"""
        by_halves = f"""
            exchange[t] = v;
            workgroupBarrier();
            for (var d = {threads // 2}; d >= period; d /= 2) {{
                if (t < d) {{ exchange[t] = {combine}(exchange[t], exchange[t + d]); }}
                workgroupBarrier();
            }}
            v = exchange[t % period];"""
        return f"""fn {name}(own: vec4f, period: i32) -> vec4f {{
            var v = own;
            {by_subgroups if subgroups else by_halves}
            workgroupBarrier();
            return v;
        }}"""

    return f"""
        var<private> lanes: i32;
        var<workgroup> exchange: array<vec4f, {threads}>;
        {reduction("sum_across", "add")}
        {reduction("max_across", "max")}"""


def when(condition: object, text: str) -> str:
    return text if condition else ""


def each(items: Iterable[Item], text: Callable[[Item], str]) -> str:
    """Unrolled code: arrays in registers must have constant indices."""
    return "\n".join(map(text, items))


def gather(array: str, indices: str) -> str:
    """Four elements of an array, by a vec4i. They need no alignment."""
    return f"vec4({', '.join(f'{array}[({indices}).{lane}]' for lane in 'xyzw')})"


def count(rows: Rows) -> str:
    return f"step_table[{rows.word}] * {rows.copies}"


def quads(width: int) -> int:
    """A value's stride in vec4s."""
    return stride(width) // 4


def activate(activation: Activation | None, v: str) -> str:
    return {
        None: v,
        Activation.SILU: f"{v} / (1.0 + exp(min(-{v}, vec4f(80.0))))",
        Activation.GELU_TANH: f"0.5 * {v} * (1.0 + safe_tanh(0.7978845608 * ({v} + 0.044715 * {v} * {v} * {v})))",
        Activation.RELU: f"max({v}, vec4f())",
    }[activation]


def normaliser(norm: Normalise | None, width: int) -> str:
    """`input(at, quad)` reads the row of `x` at `at`, normalised once all threads have called `measure(at)`."""
    if not norm:
        return "fn measure(at: i32) {} fn input(at: i32, quad: i32) -> vec4f { return x[at + quad]; }"
    own_quads = f"for (var quad = t; quad * 4 < {width}; quad += {THREADS})"
    find_mean = f"""
        var sum = vec4f();
        {own_quads} {{ sum += x[at + quad]; }}
        mean = add_lanes(sum_across(sum, 1)) / {width}.0;"""
    return f"""
        var<private> mean: f32;
        var<private> factor: f32;
        fn measure(at: i32) {{
            {when(norm.centred, find_mean)}
            var squares = vec4f();
            {own_quads} {{
                let v = within(x[at + quad] - mean, quad * 4, {width});
                squares += v * v;
            }}
            factor = inverseSqrt(add_lanes(sum_across(squares, 1)) / {width}.0 + {norm.eps});
        }}
        fn input(at: i32, quad: i32) -> vec4f {{
            let v = {"(x[at + quad] - mean)" if norm.centred else "x[at + quad]"} * factor * gain[quad];
            return v{when(norm.has_bias, f" + gain[{quads(width)} + quad]")};
        }}"""
