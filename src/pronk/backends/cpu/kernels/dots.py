"""Exact integer dot products of a block format's levels with 8-bit inputs, generated from its description."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

from pronk.backends.common.tiles import QUADS, STRIP
from pronk.backends.cpu.kernels.inputs import ByteInput
from pronk.backends.cpu.kernels.outer_product import register_order
from pronk.backends.cpu.kernels.primitives import dot_halves, dot_pairs, dot_quads, look_up
from pronk.jit import Isa, Ptr, Val, const, i16, i32, pin, target
from pronk.quant.formats import BlockFormat


class Method(Enum):
    QUADS = auto()  # one instruction sums four products into 32 bits
    PAIRS = auto()  # one sums two into 16 bits, where those of small levels can go on being added
    STEPPED_PAIRS = auto()  # levels fill a byte, so inputs are scaled in fours, each to what its 16-bit sum allows


@dataclass(frozen=True)
class Dots:
    """How a format's levels are fed to an instruction set's byte multiplier."""

    form: BlockFormat
    method: Method
    input: ByteInput

    @staticmethod
    def choose(form: BlockFormat, isa: Isa) -> "Dots":
        low, high = min(form.levels), max(form.levels)
        method, offset, run = Method.QUADS if isa.dot in ("vnni", "sdot") else Method.PAIRS, -low, form.group
        n_steps = 0
        if high - low > 127:
            offset = 0 if isa.dot == "sdot" else 128
            if method is Method.PAIRS:
                largest_per_step = form.block // 4 * max(form.scale_zero, 1) << 15
                method, n_steps = Method.STEPPED_PAIRS, (1 << 31) // largest_per_step - 1
        # A 16-bit sum may wrap on the way, so long as the true sum of its half of the run fits.
        while method is Method.PAIRS and max(high, -low) * 127 * run // 2 >= 1 << 15:
            run //= 2
        group = 0 if form.dmin_at is None else form.group
        return Dots(form, method, ByteInput(form.block, run, offset, method is Method.PAIRS, n_steps, group))

    def levels(self, codes: Val) -> Val:
        """The bytes to multiply, for a vector of unsigned codes."""
        form, offset = self.form, self.input.offset
        if form.table:
            return look_up([level + offset for level in form.table], codes)
        return codes if offset == form.zero else codes ^ 0x80808080

    def of_run(
        self, records: Sequence[Ptr], strip: Val | int, run: int, n_vectors: int, weights: Callable[[int, int], Val]
    ) -> list[list[Val]]:
        """For each token's input block and each vector of rows, the unfinished dot with `weights(quad, vector)`."""
        words, quads, layout = i32[target().lanes], self.input.run // 4, self.input
        levels = cache(weights)

        def add(dot: Val, quad: int, token: int, vector: int) -> Val:
            if self.method is Method.QUADS:
                return dot_quads(dot, levels(quad, vector), inputs(quad, token))
            pairs = dot_pairs(levels(quad, vector), inputs(quad, token))
            if self.method is Method.PAIRS:
                return dot.view(i16) + pairs
            fours = pairs + dot_pairs(levels(quad + quads // 2, vector), inputs(quad + quads // 2, token))
            return dot + dot_halves(fours, steps(quad, token))

        def spread(token: int, word: Val | int) -> Val:
            return const(words, records[token].view(i32)[word])

        inputs = cache(lambda quad, token: spread(token, strip * QUADS + quad))
        steps = cache(lambda quad, token: spread(token, layout.steps_at // 4 + strip * (QUADS // 2) + quad))
        start = layout.starts_at // 4 + strip * (STRIP // layout.run) + run
        dots = [[spread(n, start) if layout.offset else const(words, 0)] * n_vectors for n in range(len(records))]
        for quad in range(quads // 2) if layout.n_steps else range(run * quads, (run + 1) * quads):
            for token, vector in register_order(len(records), n_vectors):
                dots[token][vector] = pin(add(dots[token][vector], quad, token, vector))
        return dots

    def multiplier(self, step_pair: Val, half: int) -> Val:
        """What `finish` takes, to multiply by one of each lane's two 16-bit steps."""
        if self.method is Method.PAIRS:
            return step_pair.pick(lane - lane % 2 + half for lane in range(step_pair.lanes)).view(i32)
        return (step_pair.view(i32) << 16 * (1 - half)).shift_signed(16)

    def finish(self, dot: Val, multiplier: Val) -> Val:
        """The dot product in 32 bits, times a step."""
        return dot_halves(dot, multiplier) if self.method is Method.PAIRS else dot * multiplier
