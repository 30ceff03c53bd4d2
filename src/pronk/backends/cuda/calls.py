"""For each launch: its Triton kernel, the constants that it is compiled for, and its grid."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from pronk.backends.common.gpu import kernels as k
from pronk.backends.common.gpu.kernels import Launch, ceil_div, power_of_two, stride
from pronk.backends.common.settings import KvType
from pronk.backends.common.tiles import padded_rows
from pronk.backends.cuda.blocks import SMALLEST_DOT, Chip, product_blocks
from pronk.backends.cuda.kernels import adapters, attention, experts, product, rowwise
from pronk.backends.cuda.kernels.basics import Norm
from pronk.backends.cuda.kernels.unpack import describe

PROMPT_QUERIES = 64  # the rows of one of Hopper's matrix instructions
_ROW_BLOCK = 1024


class Call(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    options: dict[str, Any]


def plan(launch: Launch, chip: Chip) -> list[Call]:
    calls = [_PLANNERS[type(part.kernel)](part.kernel, part, chip) for part in _by_format(launch)]
    return [call._replace(options={**call.options, "launch_pdl": chip.overlaps}) for call in calls]


def _by_format(launch: Launch) -> list[Launch]:
    """The outputs of one call are of one format, and all have a bias or none has."""
    kernel = launch.kernel
    if not isinstance(kernel, k.Product) or kernel.gated:
        return [launch]
    kinds = [(slab.format, biased) for slab, biased in zip(kernel.slabs, kernel.biased, strict=True)]
    shared = {name: memory for name, memory in launch.buffers.items() if not name[-1].isdigit()}
    parts = []
    for kind in dict.fromkeys(kinds):
        alike = [n for n, other in enumerate(kinds) if other == kind]
        own = {
            f"{name}{new}": launch.buffers.get(f"{name}{old}")
            for new, old in enumerate(alike)
            for name in ("weights", "bias", "out")
        }
        part = replace(kernel, slabs=tuple(kernel.slabs[n] for n in alike), biased=(kind[1],) * len(alike))
        parts.append(replace(launch, kernel=part, buffers=shared | own))
    return parts


def _call(
    kernel: Any, launch: Launch, grid: tuple[int, ...], warps: int = 4, stages: int = 1, **constants: Any
) -> Call:
    """A buffer that the launch lacks is None, and the kernel is compiled without it."""
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    given = {**launch.buffers, **constants}
    return Call(kernel, grid, {name: given.get(name) for name in kernel.arg_names}, options)


def _norm(norm: k.Normalise | None, width: int) -> Norm | None:
    return Norm(width, stride(width), power_of_two(width), norm.eps, norm.centred, norm.has_bias) if norm else None


def _embed(kernel: k.Embed, launch: Launch, chip: Chip) -> Call:
    columns = 256
    grid = launch.n_rows, ceil_div(kernel.slab.n_columns, columns)
    sizes = {"STRIDE": stride(kernel.slab.n_columns), "COLUMNS": columns}
    sizes |= {"FIRST": kernel.slab.first, "N_ROWS": kernel.slab.n_rows}
    return _call(rowwise.embed, launch, grid, W=describe(kernel.slab), SCALE=float(kernel.scale), **sizes)


def _rowwise(kernel: k.Rowwise, launch: Launch, chip: Chip) -> Call:
    block = power_of_two(kernel.width) if kernel.norm else _ROW_BLOCK
    return _call(
        rowwise.rowwise,
        launch,
        (launch.n_rows, ceil_div(kernel.width, block)),
        warps=8 if block > 2048 else 4,
        **_value(kernel.rows, kernel.width, block),
        GATHERS=kernel.gathers,
        NORM=_norm(kernel.norm, kernel.width),
        SOFTCAP=float(kernel.softcap or 0),
        ACTIVATION=kernel.activation.value if kernel.activation else "none",
    )


def _value(rows: k.Rows, width: int, block: int) -> dict[str, Any]:
    return {"WORD": rows.word, "COPIES": rows.copies, "WIDTH": width, "STRIDE": stride(width), "BLOCK": block}


def _shortlist(kernel: k.Shortlist, launch: Launch, chip: Chip) -> Call:
    buckets, sizes = 16, _value(kernel.rows, kernel.width, power_of_two(ceil_div(kernel.width, k.N_BUCKETS)))
    return _call(rowwise.shortlist, launch, (launch.n_rows, k.N_BUCKETS // buckets), 8, BUCKETS=buckets, **sizes)


def _product(kernel: k.Product, launch: Launch, chip: Chip) -> Call:
    blocks = product_blocks(kernel, launch.n_rows, launch.buffers["x"].element_size(), chip)
    n_columns = kernel.slabs[0].n_columns
    constants: dict[str, Any] = {
        "W": describe(kernel.slabs[0]),
        "UP": describe(kernel.slabs[1]) if kernel.gated else None,
    }
    down = 0
    for n, slab in enumerate(kernel.slabs[: 1 if kernel.gated else None]):
        constants[f"E{n}"] = product.Extent(down, slab.first, slab.n_rows, padded_rows(slab.n_rows), stride(slab.width))
        down += ceil_div(slab.n_rows, blocks.rows)
    across = ceil_div(launch.n_rows, blocks.tokens)
    if kernel.tiled:  # each expert may end on a part of a block
        across = min(across + kernel.n_experts, launch.n_rows)
    settings = product.Settings(
        word=kernel.rows.word,
        copies=kernel.rows.copies,
        x_stride=stride(n_columns),
        tiled=kernel.tiled,
        norm=_norm(kernel.norm, n_columns),
        activation=kernel.activation.value if kernel.activation else "none",
        n_experts=kernel.n_experts,
        expert_block=power_of_two(kernel.n_experts),
        spread=kernel.spread,
        list_words=kernel.list_words,
        block_tokens=blocks.tokens,
        block_rows=blocks.rows,
        block_columns=blocks.columns,
        threads=32 * blocks.warps,
        shares=blocks.shares,
        ahead=blocks.ahead,
    )
    call = _call(product.product, launch, (across, down), blocks.warps, blocks.stages, P=settings, **constants)
    call.options["maxnreg"] = blocks.registers
    return call


def _heads(kernel: k.Remember | k.Attend) -> attention.Heads:
    heads = kernel.heads
    return attention.Heads(
        heads.n_heads,
        heads.n_kv_heads,
        heads.size,
        k.cached_size(heads.size),
        max(SMALLEST_DOT, power_of_two(heads.size)),
        stride(heads.n_heads * heads.size),
        stride(heads.n_kv_heads * heads.size),
        kernel.group,
    )


def _remember(kernel: k.Remember, launch: Launch, chip: Chip) -> Call:
    heads, turn = kernel.heads, kernel.turn or k.Turn(0, 0)
    return _call(
        attention.remember,
        launch,
        (launch.n_rows, heads.n_heads + 2 * heads.n_kv_heads),
        warps=1,
        H=_heads(kernel),
        Q_NORM=_norm(kernel.q_norm, heads.size),
        K_NORM=_norm(kernel.k_norm, heads.size),
        N_PAIRS=turn.n_pairs,
        ANGLES_AT=turn.at,
    )


def _attend(kernel: k.Attend, launch: Launch, chip: Chip) -> Call:
    heads, exact = kernel.heads, kernel.kv_type is KvType.F32
    n_queries = kernel.task_rows * heads.n_heads // heads.n_kv_heads
    # What the registers hold: a float32 product takes three passes, and bytes must be widened.
    queries, keys = PROMPT_QUERIES, 64 if heads.size <= 128 and kernel.kv_type is KvType.F16 else 32
    if exact or (heads.size > 128 and kernel.kv_type is KvType.Q8):
        queries = SMALLEST_DOT
    queries = min(queries, max(SMALLEST_DOT, power_of_two(n_queries)))
    without_wgmma = chip.capability != 90 and queries > SMALLEST_DOT and kernel.kv_type is KvType.F16
    if (heads.size > 128 and exact) or (heads.size > 64 and without_wgmma):
        keys //= 2
    parts = ceil_div(n_queries, queries)
    # There may be a task for every row, but a prompt has few, and a program with none still takes its turn.
    enough = ceil_div(4 * chip.n_multiprocessors, parts * heads.n_kv_heads * launch.n_splits)
    n_tasks = (
        launch.n_rows
        if kernel.task_rows == 1
        else min(launch.n_rows, max(enough, ceil_div(launch.n_rows, kernel.task_rows)))
    )
    return _call(
        attention.attend,
        launch,
        (n_tasks * parts, heads.n_kv_heads, launch.n_splits),
        stages=1 if exact else 3 if heads.size <= 128 else 2,
        H=_heads(kernel),
        SCALE=float(heads.scale),
        WINDOW=min(heads.window or 1 << 30, 1 << 30),
        SOFTCAP=float(heads.softcap or 0),
        SUMMARY=k.summary_floats(heads.size) if kernel.split else 0,
        PARTS=parts,
        QUERIES=queries,
        KEYS=keys,
    )


def _merge(kernel: k.Merge, launch: Launch, chip: Chip) -> Call:
    return _call(
        attention.merge,
        launch,
        (launch.n_rows, kernel.n_heads),
        SIZE=kernel.size,
        STRIDE=stride(kernel.n_heads * kernel.size),
        SUMMARY=k.summary_floats(kernel.size),
        BLOCK=power_of_two(kernel.size),
    )


def _running_mean(kernel: k.RunningMean, launch: Launch, chip: Chip) -> Call:
    sizes = {"WIDTH": kernel.width, "STRIDE": stride(kernel.width), "BLOCK": power_of_two(kernel.width)}
    return _call(experts.running_mean, launch, (1,), warps=1, GROUP=kernel.group, **sizes)


def _route(kernel: k.Route, launch: Launch, chip: Chip) -> Call:
    sizes = _value(kernel.rows, kernel.n_experts, power_of_two(kernel.n_experts))
    return _call(
        experts.route, launch, (launch.n_rows,), 1, TOP_K=kernel.top_k, RENORMALISE=kernel.renormalise, **sizes
    )


def _enlist(kernel: k.Enlist, launch: Launch, chip: Chip) -> Call:
    return _call(experts.enlist, launch, (kernel.n_experts,), **_value(kernel.rows, kernel.list_words, _ROW_BLOCK))


def _combine(kernel: k.Combine, launch: Launch, chip: Chip) -> Call:
    grid = launch.n_rows, ceil_div(kernel.width, _ROW_BLOCK)
    return _call(experts.combine, launch, grid, TOP_K=kernel.top_k, **_value(kernel.rows, kernel.width, _ROW_BLOCK))


def _shrink(kernel: k.Shrink, launch: Launch, chip: Chip) -> Call:
    sizes = _value(kernel.rows, kernel.n_columns, min(power_of_two(kernel.n_columns), 4 * _ROW_BLOCK))
    return _call(adapters.shrink, launch, (launch.n_rows, kernel.rank), LOW_STRIDE=stride(kernel.rank), **sizes)


def _expand(kernel: k.Expand, launch: Launch, chip: Chip) -> Call:
    block = 256
    grid, sizes = (launch.n_rows, ceil_div(kernel.width, block)), _value(kernel.rows, kernel.width, block)
    return _call(adapters.expand, launch, grid, LOW_STRIDE=stride(kernel.rank), **sizes)


_PLANNERS: dict[type, Callable[[Any, Launch, Chip], Call]] = {
    k.Embed: _embed,
    k.Rowwise: _rowwise,
    k.Shortlist: _shortlist,
    k.Product: _product,
    k.Remember: _remember,
    k.Attend: _attend,
    k.Merge: _merge,
    k.RunningMean: _running_mean,
    k.Route: _route,
    k.Enlist: _enlist,
    k.Combine: _combine,
    k.Shrink: _shrink,
    k.Expand: _expand,
}
