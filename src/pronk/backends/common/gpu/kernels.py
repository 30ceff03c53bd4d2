"""The kernels that a GPU back end supplies, as plain descriptions. Each names its buffers; all may read `step`.

A value is [rows, stride(width)]. No kernel writes anything but zeros past the width, so all may read there.
Fields marked *fused* are set only for a few rows, on a device that `fuses`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pronk.backends.common.settings import KvType
from pronk.backends.common.tiles import ROW_MULTIPLE, round_up
from pronk.model.parts import Activation, Heads
from pronk.quant.formats import BlockFormat, FloatFormat

Memory = Any  # the back end's own handle of a buffer
Element = Literal["f32", "f16", "bf16", "i32", "i8"]
ELEMENT_BYTES: dict[Element, int] = {"f32": 4, "f16": 2, "bf16": 2, "i32": 4, "i8": 1}

# Half of a warp's width: a 2048-row matrix still gives 128 workgroups, and every read fills whole 32-byte sectors.
TILE_ROWS = 16
N_BUCKETS, BUCKET_DEPTH = 512, 4  # of a `Shortlist`
SHORTLIST_FLOATS = (2 * BUCKET_DEPTH + 1) * N_BUCKETS


def stride(width: int) -> int:
    return round_up(width, ROW_MULTIPLE)


def cached_size(head_size: int) -> int:
    return round_up(head_size, 4)


def summary_floats(head_size: int) -> int:
    """Attention over part of a sequence: the unnormalised mix, then the greatest score and the sum of weights."""
    return cached_size(head_size) + 4


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length() if at_least else 0


def ceil_div(amount: int, size: int) -> int:
    return -(-amount // size)


@dataclass(frozen=True)
class Rows:
    """There are `step[word] * copies` of them."""

    word: int
    copies: int = 1


@dataclass(frozen=True)
class Normalise:
    """Its buffer holds the gain and then, a stride later, any bias."""

    eps: float
    centred: bool
    has_bias: bool


@dataclass(frozen=True)
class Slab:
    """Rows `first` onwards of a matrix of `width` rows, or of each of a stack, in tiles of `TILE_ROWS`."""

    format: FloatFormat | BlockFormat
    n_columns: int
    first: int
    n_rows: int
    width: int


@dataclass(frozen=True)
class Embed:
    """`out` = the rows of `weights0`, for those tokens that it holds."""

    slab: Slab
    scale: float


@dataclass(frozen=True)
class Route:
    """From the scores in `x`, each row's `top_k` entries of `chosen` and `shares`."""

    rows: Rows
    n_experts: int
    top_k: int
    renormalise: bool


@dataclass(frozen=True)
class Product:
    """`out{n}` = `weights{n}` @ norm(`x`, `gain`) + `bias{n}` for each slab; then any activation, then + `residual`.

    If `gated`, the second of two slabs multiplies the activation of the first. With experts, a row's is
    `chosen[row]`, or if `tiled` the one whose `members` list it; its input is row // `spread` of `x`.
    """

    rows: Rows
    slabs: tuple[Slab, ...]
    biased: tuple[bool, ...]
    tiled: bool
    norm: Normalise | None = None  # never when tiled
    activation: Activation | None = None
    gated: bool = False
    adds: bool = False
    n_experts: int = 0
    spread: int = 1
    list_words: int = 0  # of each expert in `members`
    route: Route | None = None  # fused: it does this first, from `scores`
    adapted: tuple[int, ...] = ()  # fused: it does `Expand` for these slabs, from `low` and `adapters0` onwards
    rank: int = 0  # as in the `Shrink` that made `low`


@dataclass(frozen=True)
class Rowwise:
    """`out` = `x` after those of these steps that are set, in this order."""

    rows: Rows
    width: int
    gathers: bool = False  # take the rows that the batch asks for
    norm: Normalise | None = None  # by `gain`
    softcap: float | None = None
    activation: Activation | None = None
    gated: bool = False  # times `times`
    adds: bool = False  # plus `residual`


@dataclass(frozen=True)
class Turn:
    """RoPE, by the cosines and then sines that lie `at` words into each row's angles."""

    n_pairs: int
    at: int


@dataclass(frozen=True)
class Remember:
    """Normalise (`q_gain`, `k_gain`) and turn `q` into `out`; likewise `k` into `keys`; put `v` in `values`.

    A page holds each head's positions together, in any order. An 8-bit cache also has `scales`.
    """

    heads: Heads
    kv_type: KvType
    group: int
    q_norm: Normalise | None
    k_norm: Normalise | None
    turn: Turn | None


@dataclass(frozen=True)
class Attend:
    """`q` over `keys` and `values` into `out`; if `split`, that is [rows, heads, splits] summaries for `Merge`."""

    heads: Heads
    kv_type: KvType
    group: int
    task_rows: int
    split: bool
    remember: Remember | None = None  # fused: it does this first, for a batch of one token


@dataclass(frozen=True)
class Merge:
    """The summaries in `x` into `out`."""

    n_heads: int
    size: int


@dataclass(frozen=True)
class RunningMean:
    """Of `x` into `out`, through `sums`, which is [pages, positions, width]."""

    width: int
    group: int


@dataclass(frozen=True)
class Enlist:
    """For each expert in `members`: how many entries of `chosen` name it, then their numbers."""

    rows: Rows
    n_experts: int
    list_words: int


@dataclass(frozen=True)
class Combine:
    """`out` = each token's `top_k` rows of `x`, weighted by `shares`; plus any `residual`."""

    rows: Rows
    width: int
    top_k: int
    adds: bool


@dataclass(frozen=True)
class Shrink:
    """`out` = `x`, or the token if `embeds`, through the first factor of each of the row's `adapters0` in turn."""

    rows: Rows
    n_columns: int
    rank: int  # the most that a row's adapters have together
    embeds: bool
    norm: Normalise | None = None  # fused: of `x`, by `gain`
    n_maps: int = 1  # fused: map n takes `adapters{n}`, and fills `rank` values of `out` from n * `rank` on


@dataclass(frozen=True)
class Expand:
    """Change `out` in place by what `Shrink` left in `x`. DoRA takes `bias` off first."""

    rows: Rows
    width: int
    rank: int
    biased: bool


@dataclass(frozen=True)
class Shortlist:
    """From a row of `x`, nine lines of `N_BUCKETS` floats in `out`. Bucket b holds columns b, b + N_BUCKETS...

    The lines are each bucket's four greatest values in order, their four columns, and the bucket's sum of
    exp((value - its greatest) * the row's sharpness). The lower column wins a tie. NaN counts as infinity, and either
    may stand for it. The width is at least `SHORTLIST_FLOATS`.
    """

    rows: Rows
    width: int


Kernel = (
    Embed
    | Product
    | Rowwise
    | Remember
    | Attend
    | Merge
    | RunningMean
    | Route
    | Enlist
    | Combine
    | Shrink
    | Expand
    | Shortlist
)


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    buffers: Mapping[str, Memory]
    n_rows: int  # the most that it must cover; the kernel reads the true number from `step`
    n_splits: int = 1  # of attention
