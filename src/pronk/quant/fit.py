"""Choose every field of a block, in any block format. Traced, with a block in each lane."""

from dataclasses import dataclass

from pronk.jit import Val, Var, const, f16, f32, i32, loop, maximum
from pronk.quant.formats import BlockFormat, field_bits
from pronk.quant.grids import Best, Grid, Group, Levels, Search, Vectors, reciprocal

# A value's error counts as `|value| + _WEIGHT_FLOOR * largest in its group`, times its column's importance.
# Large weights sit in the columns that carry large activations more often than not.
_WEIGHT_FLOOR = 0.7


@dataclass(frozen=True)
class Fields:
    unit: Grid  # d and dmin, exactly as they can be stored
    scales: Vectors  # of each group, as whole numbers
    minimums: Vectors
    codes: Vectors  # the bits of 32-bit integers
    checksum: Val  # finite if all the values were, and the format can hold them


def fit_block(form: BlockFormat, values: Vectors, weights: Vectors, has_importance: bool, n_trials: int) -> Fields:
    """The codes replace `values`. `weights` is work space, which starts as each value's importance if there is any."""
    size = form.group if form.scales else form.block
    n_groups = form.block // size
    bottom = min(form.levels) + form.signed_codes  # other engines negate signed codes, which -128 does not survive
    levels = Levels(bottom, max(form.levels), form.zero, form.table, form.dmin_at is not None, bool(form.minimums))
    scales, minimums, group_weights = (Vectors.allocate(n_groups, values.width) for _ in range(3))
    checksum = Var(const(f32[values.width], 0))

    def group(g: Val | int) -> Group:
        return Group(levels, size, values + g * size, weights + g * size)

    def search(g: Val | int) -> Grid:
        def weigh(i: Val, x: Val, largest: Val) -> Val:
            if form.table and not has_importance:  # tables are coarsest where values are large, so guard those more
                return x * x + largest * largest * 0.25
            weight = abs(x) + largest * _WEIGHT_FLOOR
            return weight * weights[g * size + i] if has_importance else weight

        found = Search(group(g), weigh)
        group_weights[g] = found.total_weight
        checksum.v += found.sum_of_squares
        return found.best(n_trials)

    if not form.scales:
        unit = _power_of_two(group(0), search(0)) if form.d_is_exponent else Grid(*map(_to_half, search(0)))
        _write_codes(group(0), unit)
    else:
        with loop(0, n_groups) as g:
            scales[g], minimums[g] = search(g)
        # Storing the groups' scales as multiples of d is the same problem again, and so is storing their offsets.
        scale_levels = Levels(-form.scale_zero, (1 << field_bits(form.scales)) - 1 - form.scale_zero)
        minimum_levels = Levels(0, (1 << field_bits(form.minimums)) - 1)

        def unit_of(steps: Levels, wanted: Vectors) -> Val:
            found = Search(Group(steps, n_groups, wanted, group_weights), lambda g, *_: group_weights[g])
            return _to_half(found.best(n_trials).scale)

        d = unit_of(scale_levels, scales)
        unit = Grid(d, unit_of(minimum_levels, minimums) if form.minimums else const(d.type, 0))
        with loop(0, n_groups) as g:
            steps = _best_steps(group(g), Grid(scales[g], minimums[g]), unit, scale_levels, minimum_levels)
            scales[g], minimums[g] = steps
            _write_codes(group(g), Grid(steps.scale * unit.scale, steps.offset * unit.offset))
    return Fields(unit, scales, minimums, values, checksum.v + unit.scale + unit.offset)


def _to_half(x: Val) -> Val:
    return x.to(f16).to(f32)


def _power_of_two(group: Group, wanted: Grid) -> Grid:
    below = (maximum(abs(wanted.scale), 2.0**-90).view(i32) & 0x7F800000).view(f32)
    grids = [Grid(scale, wanted.offset) for scale in (below, below + below)]
    best = Best(grids[0])
    for grid in grids:
        best.offer(group.error(grid), grid)
    return best.grid


def _best_steps(group: Group, wanted: Grid, unit: Grid, scale_levels: Levels, minimum_levels: Levels) -> Grid:
    """The multiples of `unit` that serve `group` best: of those next to `wanted`, the nearest is often not the one."""
    ideal = wanted.scale * reciprocal(unit.scale)
    best = Best(Grid(scale_levels.nearest(ideal), const(ideal.type, 0)))
    scale_reach, minimum_reach = (1, 1) if group.levels.has_offset else (1 + scale_levels.count // 64, 0)
    with loop(-scale_reach, scale_reach + 1) as more_scale:
        scale = scale_levels.nearest(ideal + more_scale.to(f32))
        # The middle of the grid stays put when its scale changes.
        offset = wanted.offset + (scale * unit.scale - wanted.scale) * (group.levels.top / 2)
        with loop(-minimum_reach, minimum_reach + 1) as more_minimum:
            minimum = minimum_levels.nearest(offset * reciprocal(unit.offset) + more_minimum.to(f32))
            best.offer(group.error(Grid(scale * unit.scale, minimum * unit.offset)), Grid(scale, minimum))
    return best.grid


def _write_codes(group: Group, grid: Grid) -> None:
    place = group.levels.places(grid)

    def step(i: Val, x: Val) -> tuple[()]:
        group.values[i] = group.levels.nearest_code(place(x)).view(f32)
        return ()

    group.fold([], step)
