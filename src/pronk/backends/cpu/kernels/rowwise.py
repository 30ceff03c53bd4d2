"""Operations on one row at a time. Each can write its result straight into the form that a product reads."""

from dataclasses import dataclass
from operator import add
from typing import NamedTuple

from pronk.backends.common.tiles import STRIP
from pronk.backends.cpu.kernels.inputs import Input, Reader
from pronk.jit import Body, Ptr, Val, Var, across, const, exp, f32, fma, i8, i32, i64, kernel, select, spans, sqrt, tanh
from pronk.model.parts import Activation


class Row(NamedTuple):
    width: int
    x: Ptr
    y: Ptr  # the second operand, if the step has one
    gain: Ptr
    bias: Ptr


@dataclass(frozen=True)
class Copy:
    def open(self, row: Row) -> Reader:
        return row.x.load


@dataclass(frozen=True)
class Add:
    def open(self, row: Row) -> Reader:
        return lambda at, n: row.x.load(at, n) + row.y.load(at, n)


@dataclass(frozen=True)
class Softcap:
    cap: float

    def open(self, row: Row) -> Reader:
        return lambda at, n: tanh(row.x.load(at, n) * (1 / self.cap)) * self.cap


@dataclass(frozen=True)
class Activate:
    activation: Activation
    gated: bool

    def open(self, row: Row) -> Reader:
        def read(at: Val, n: int) -> Val:
            x = row.x.load(at, n)
            match self.activation:
                case Activation.SILU:
                    y = x / (1.0 + exp(-x))
                case Activation.GELU_TANH:  # (1 + tanh(u)) / 2 is the logistic function of 2u
                    y = x / (1.0 + exp(x * fma(x * x, -0.07135481627, -1.5957691216)))
                case Activation.RELU:
                    y = select(x < 0.0, 0.0, x)
            return y * row.y.load(at, n) if self.gated else y

        return read


@dataclass(frozen=True)
class Normalise:
    eps: float
    centred: bool
    has_bias: bool

    def open(self, row: Row) -> Reader:
        def mean_of(term: Reader) -> Val:
            total = Var(const(f32[STRIP], 0))
            for at, n in spans(row.width, STRIP):
                total.v += term(at, n).padded(STRIP)
            return across(add, total.v) / row.width

        def deviation(at: Val, n: int) -> Val:
            return row.x.load(at, n) - mean if self.centred else row.x.load(at, n)

        def read(at: Val, n: int) -> Val:
            scaled = deviation(at, n) * inverse * row.gain.load(at, n)
            return scaled + row.bias.load(at, n) if self.has_bias else scaled

        mean = mean_of(row.x.load) if self.centred else 0.0
        inverse = 1.0 / sqrt(mean_of(lambda at, n: (d := deviation(at, n)) * d) + self.eps)
        return read


Step = Copy | Add | Softcap | Activate | Normalise


@kernel(f32.ptr, f32.ptr, f32.ptr, f32.ptr, i32.ptr, i64, i8.ptr, i64)
def rowwise(step: Step, width: int, parts: int, gathers: bool, form: Input | None) -> Body:
    """An item is one of `parts` stretches of `width` in a row. If it `gathers`, row i comes from row `sources[i]`.

    With no `form` the result is floats spaced like the operands; otherwise `capacity` is the input's number of rows.
    """

    def body(
        item: Val, x: Ptr, y: Ptr, gain: Ptr, bias: Ptr, sources: Ptr, stride: Val, out: Ptr, capacity: Val
    ) -> None:
        row, left = item // parts, item % parts * width
        start = (sources[row].to(i64) if gathers else row) * stride + left
        read = step.open(Row(width, x + start, y + start, gain, bias))
        for at, n in spans(width, form.columns if form else STRIP):
            if form is None:
                out.view(f32)[row * stride + left + at] = read(at, n)
            else:
                form.write(out + (at // form.columns * capacity + row) * form.chunk_bytes, read, at, n)

    return body
