"""Exact integer dot products of a block format's levels with 8-bit inputs, generated from its description."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache

from pronk.backends.common.tiles import QUADS, STRIP
from pronk.backends.cpu.kernels.float_product import register_order
from pronk.backends.cpu.kernels.inputs import ByteInput
from pronk.backends.cpu.kernels.primitives import apply_signs, dot_halves, dot_pairs, dot_quads, look_up, shuffle_bytes
from pronk.jit import Isa, Ptr, Val, const, i8, i16, i32, i64, pin, select, target
from pronk.quant.formats import BlockFormat


class Method(Enum):
    QUADS = auto()  # one instruction sums four products into 32 bits
    PAIRS = auto()  # one sums two into 16 bits, where those of small levels can go on being added
    WIDENED_PAIRS = auto()  # levels fill a byte, so each pair is widened at once
    SIGNED_PAIRS = auto()  # the same, where weights must be unsigned: their signs move to the inputs
    MIRRORED_PAIRS = auto()  # or each picks an input or its negation, which spares the multiplier's ports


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
        if high - low > 127:
            method = {"pairs": Method.MIRRORED_PAIRS, "plain": Method.WIDENED_PAIRS}.get(isa.dot, method)
            offset = 128 if isa.dot == "vnni" else 0
        # A 16-bit sum may wrap on the way, so long as the true sum of its half of the run fits.
        while method is Method.PAIRS and max(high, -low) * 127 * run // 2 >= 1 << 15:
            run //= 2
        group = 0 if form.dmin_at is None else form.group
        in_pairs, mirrored = method is Method.PAIRS, method is Method.MIRRORED_PAIRS
        return Dots(form, method, ByteInput(form.block, run, offset, in_pairs, mirrored, group))

    def for_one_use(self) -> "Dots":
        """The same results with the least work on each weight, where that is not shared by many tokens."""
        return replace(self, method=Method.SIGNED_PAIRS) if self.input.mirrored else self

    @property
    def n_planes(self) -> int:
        return 1 + self.input.mirrored

    def planes(self, codes: Val) -> list[Val]:
        """The bytes to multiply, for a vector of unsigned codes; if mirrored, also what signs the inputs."""
        form, offset = self.form, self.input.offset
        if form.table:
            levels = look_up([level + offset for level in form.table], codes)
        else:
            levels = codes if offset == form.zero else codes ^ 0x80808080
        if not self.input.mirrored:
            return [levels]
        signed, places = levels.view(i8), const(i8, [0, 1, 2, 3] * levels.lanes)
        if self.method is Method.SIGNED_PAIRS:
            return [abs(signed).view(i32), levels]
        return [abs(signed).view(i32), (select(signed < 0, const(signed.type, 4), 0) | places).view(i32)]

    def of_run(
        self,
        records: Sequence[Ptr],
        strip: Val | int,
        run: int,
        n_vectors: int,
        weights: Callable[[int, int], Sequence[Val]],
    ) -> list[list[Val]]:
        """For each token's input block and each vector of rows, the unfinished dot with `weights(quad, vector)`."""
        lanes, quads, layout = target().lanes, self.input.run // 4, self.input

        def spread(record: Ptr, offset: Val | int, n_bytes: int) -> Val:
            word = (record + offset).view(i32 if n_bytes == 4 else i64)[0]
            return const(word.type[4 * lanes // n_bytes], word).view(i32)

        start_at = layout.starts_at + 4 * (strip * (STRIP // layout.run) + run)
        zero, wanted = const(i32[lanes], 0), 8 if self.method is Method.MIRRORED_PAIRS else 4
        dots = [[spread(record, start_at, 4) if layout.offset else zero] * n_vectors for record in records]
        inputs = cache(lambda quad, token: spread(records[token], (strip * QUADS + quad) * layout.quad_bytes, wanted))
        planes = cache(weights)
        for quad in range(run * quads, (run + 1) * quads):
            for token, vector in register_order(len(records), n_vectors):
                dots[token][vector] = pin(self._add(dots[token][vector], planes(quad, vector), inputs(quad, token)))
        return dots

    def _add(self, dot: Val, planes: Sequence[Val], quad: Val) -> Val:
        match self.method:
            case Method.QUADS:
                return dot_quads(dot, planes[0], quad)
            case Method.PAIRS:
                return dot.view(i16) + dot_pairs(planes[0], quad)
            case Method.WIDENED_PAIRS:
                pairs = dot_pairs(planes[0], quad, both_signed=True)
            case Method.SIGNED_PAIRS:
                pairs = dot_pairs(planes[0], apply_signs(quad, planes[1]))
            case Method.MIRRORED_PAIRS:
                pairs = dot_pairs(planes[0], shuffle_bytes(quad, planes[1]))
        return dot + dot_halves(pairs, const(pairs.type, 1))

    def multiplier(self, step_pair: Val, half: int) -> Val:
        """What `finish` takes, to multiply by one of each lane's two 16-bit steps."""
        if self.method is Method.PAIRS:
            return step_pair.pick(lane - lane % 2 + half for lane in range(step_pair.lanes)).view(i32)
        return (step_pair.view(i32) << 16 * (1 - half)).shift_signed(16)

    def finish(self, dot: Val, multiplier: Val) -> Val:
        """The dot product in 32 bits, times a step."""
        return dot_halves(dot, multiplier) if self.method is Method.PAIRS else dot * multiplier
