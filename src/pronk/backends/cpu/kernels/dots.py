"""Exact integer dot products of a block format's levels with 8-bit inputs, generated from its description."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pronk.backends.common.tiles import STRIP
from pronk.backends.cpu.kernels.inputs import ByteInput
from pronk.backends.cpu.kernels.primitives import dot_halves, dot_pairs, dot_quads, look_up
from pronk.jit import Isa, Ptr, Val, const, i16, i32, pin, target
from pronk.quant.formats import BlockFormat


@dataclass(frozen=True)
class Dots:
    """How a format's levels are fed to an instruction set's byte multiplier."""

    form: BlockFormat
    input: ByteInput
    lift: int  # added to each level to make the byte that is multiplied
    n_planes: int  # 2 if a byte is too large to sum in 16 bits, and is multiplied as its high and low nibbles

    @staticmethod
    def choose(form: BlockFormat, isa: Isa) -> "Dots":
        low, high = min(form.levels), max(form.levels)
        in_pairs, is_wide = isa.dot in ("pairs", "plain"), high - low > 127
        lift = (0 if isa.dot == "sdot" else 128) if is_wide else -low
        n_planes, run = 1 + (in_pairs and is_wide), form.group
        # A 16-bit sum may wrap on the way, so long as the true sum of its half of the run fits.
        while in_pairs and not is_wide and max(high, -low) * 127 * run // 2 >= 1 << 15:
            run //= 2
        group = None if form.dmin_at is None else form.group
        return Dots(form, ByteInput(form.block, run, lift // 16 ** (n_planes - 1), in_pairs, group), lift, n_planes)

    def planes(self, codes: Val) -> list[Val]:
        """The bytes to multiply, for a vector of unsigned codes."""
        if self.form.table:
            lifted = [level + self.lift for level in self.form.table]
            tables = [[x >> 4 for x in lifted], [x & 15 for x in lifted]] if self.n_planes == 2 else [lifted]
            return [look_up(table, codes) for table in tables]
        if self.n_planes == 2:
            return [codes >> 4 & 0x0F0F0F0F, codes & 0x0F0F0F0F]
        return [codes if self.lift == self.form.zero else codes ^ 0x80808080]

    def of_run(
        self, records: Sequence[Ptr], strip: Val | int, run: int, weights: Callable[[int], list[Val]]
    ) -> list[list[Val]]:
        """For each token's input block, the unfinished dot product with each plane that `weights(quad)` lists."""
        zero, quads = const(i32[target().lanes], 0), self.input.run // 4

        def word(record: Ptr, offset: Val | int) -> Val:
            return const(zero.type, (record + offset).view(i32)[0])

        start_at = self.input.starts_at + 4 * (strip * (STRIP // self.input.run) + run)
        dots = [[word(record, start_at) if self.input.offset else zero, zero][: self.n_planes] for record in records]
        for quad in range(run * quads, (run + 1) * quads):
            planes = weights(quad)
            for record, of_token in zip(records, dots, strict=True):
                of_token *= len(planes) // len(of_token)
                four = word(record, strip * STRIP + 4 * quad)
                of_token[:] = [pin(self._add(dot, plane, four)) for dot, plane in zip(of_token, planes, strict=True)]
        return dots

    def _add(self, dot: Val, plane: Val, four: Val) -> Val:
        return dot.view(i16) + dot_pairs(plane, four) if self.input.in_pairs else dot_quads(dot, plane, four)

    def multipliers(self, step_pair: Val, half: int) -> list[Val]:
        """What `finish` takes, to multiply by one of each lane's two 16-bit steps."""
        if not self.input.in_pairs:
            return [(step_pair.view(i32) << 16 * (1 - half)).shift_signed(16)]
        doubled = step_pair.pick(lane - lane % 2 + half for lane in range(step_pair.lanes))
        return [(doubled * 16).view(i32), doubled.view(i32)][-self.n_planes :]

    def finish(self, dots: Sequence[Val], vector: int, multipliers: Sequence[Val]) -> Val:
        """One vector of rows' dot products in 32 bits, times a step."""
        if not self.input.in_pairs:
            return dots[vector] * multipliers[0]
        high, *low = map(dot_halves, dots[vector * self.n_planes :], multipliers)
        return high + low[0] if low else high
