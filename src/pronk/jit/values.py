"""Traced numbers and vectors: Python's operators on them record instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from pronk.jit.trace import Type, assign, emit, f16, f32, i1, i16, i32, i64, target, tracing

Operand: TypeAlias = "Val | float"


def const(of: Type, value: Operand | Sequence[float]) -> Val:
    """`value` as type `of`: a number or traced scalar fills every lane, and a sequence gives each lane its own."""
    if isinstance(value, Val):
        if value.type == of:
            return value
        if value.type != of[None]:
            raise TypeError(f"expected {of}, not {value.type}; convert with .to()")
        one = Val(of[1], assign(f"insertelement {of[1]} poison, {value}, i32 0"))
        return one.pick([0] * (of.lanes or 1))
    if isinstance(value, Sequence):
        return Val(of[len(value)], "<" + ", ".join(f"{of.name} {_literal(of, x)}" for x in value) + ">")
    return Val(of, f"splat ({of.name} {_literal(of, value)})" if of.lanes else _literal(of, value))


def _literal(of: Type, x: float) -> str:
    if not of.is_float:
        if x != int(x):
            raise TypeError(f"{x} is not an integer")
        half = 1 << of.bits - 1
        return str((int(x) + half) % (2 * half) - half)
    code = {16: "e", 32: "f", 64: "d"}[of.bits]
    return "0x" + struct.pack(">d", *struct.unpack(code, struct.pack(code, x))).hex()


def unify(*operands: Operand) -> list[Val]:
    """Give all operands the type of the traced ones, spreading scalars over the lanes."""
    widest = max((x.type for x in operands if isinstance(x, Val)), key=lambda t: t.lanes or 0)
    return [const(widest, x) for x in operands]


def _arithmetic(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[[Val, Operand], Val]:
    def apply(left: Val, right: Operand) -> Val:
        x, y = unify(right, left) if swap else unify(left, right)
        if not (name := on_floats if x.type.is_float else on_ints):
            raise TypeError(f"{on_ints or on_floats} does not apply to {x.type}")
        return Val(x.type, assign(f"{name} {x}, {y.name}"))

    return apply


def _comparison(on_ints: str, on_floats: str) -> Callable[[Val, Operand], Val]:
    def apply(left: Val, right: Operand) -> Val:
        x, y = unify(left, right)
        test = f"fcmp {on_floats}" if x.type.is_float else f"icmp {on_ints}"
        return Val(i1[x.type.lanes], assign(f"{test} {x}, {y.name}"))

    return apply


class Val:
    """A scalar or vector in the function being traced.

    Comparisons are signed and give masks. `>>` shifts in zeros; `//` and `%` are for values that are not negative.
    Float arithmetic is exactly as written: never fused or reordered.
    """

    __slots__ = ("name", "type")

    def __init__(self, of: Type, name: str) -> None:
        self.type, self.name = of, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__, shift_signed = _arithmetic("shl"), _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")

    def __eq__(self, other: Operand) -> Val:  # type: ignore[override]
        return _comparison("eq", "oeq")(self, other)

    def __ne__(self, other: Operand) -> Val:  # type: ignore[override]
        return _comparison("ne", "une")(self, other)

    def __neg__(self) -> Val:
        return Val(self.type, assign(f"fneg {self}")) if self.type.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __abs__(self) -> Val:
        if self.type.is_float:
            return intrinsic(f"llvm.fabs.{self.type.suffix}", self.type, self)
        return intrinsic(f"llvm.abs.{self.type.suffix}", self.type, self, const(i1, 0))

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth yet; use `when` or `select`")

    @property
    def lanes(self) -> int:
        return self.type.lanes or 1

    def __getitem__(self, lane: Val | int) -> Val:
        return Val(self.type[None], assign(f"extractelement {self}, {as_index(lane)}"))

    def pick(self, lanes: Iterable[int], other: Val | None = None) -> Val:
        """A vector of these lanes; those of `other` are numbered after this one's."""
        order = const(i32, list(lanes))
        second = other if other is not None else f"{self.type} poison"
        return Val(self.type[order.lanes], assign(f"shufflevector {self}, {second}, {order}"))

    def padded(self, lanes: int, fill: float = 0) -> Val:
        """This vector, lengthened with `fill`."""
        if lanes == self.lanes:
            return self
        return self.pick([min(lane, self.lanes) for lane in range(lanes)], const(self.type, fill))

    def to(self, element: Type, signed: bool = True) -> Val:
        """Convert each lane's value. Floats become integers by truncation, and must be in range and not NaN."""
        old, new = self.type, element[self.type.lanes]
        if old == new:
            return self
        if f16 in (old[None], new[None]) and not target().has_fma_and_half:
            return _widen_half(self).to(element) if old[None] == f16 else _narrow_to_half(self.to(f32))
        signed = signed and old.bits > 1
        if old.is_float and new.is_float:
            how = "fpext" if new.bits > old.bits else "fptrunc"
        elif old.is_float or new.is_float:
            how = ("fptosi" if signed else "fptoui") if old.is_float else ("sitofp" if signed else "uitofp")
        else:
            how = "trunc" if new.bits < old.bits else "sext" if signed else "zext"
        return Val(new, assign(f"{how} {self} to {new}"))

    def view(self, new: Type) -> Val:
        """The same bits as another type. Given a scalar type, a vector takes as many lanes as its bits fill."""
        if self.type.lanes and not new.lanes:
            new = new[self.lanes * self.type.bits // new.bits]
        return self if new == self.type else Val(new, assign(f"bitcast {self} to {new}"))


def as_index(value: Val | int) -> Val:
    return value.to(i64) if isinstance(value, Val) else const(i64, value)


def select(condition: Val, if_true: Operand, if_false: Operand) -> Val:
    x, y = unify(if_true, if_false)
    x, y = (const(x.type[condition.type.lanes or x.type.lanes], value) for value in (x, y))
    return Val(x.type, assign(f"select {condition}, {x}, {y}"))


def pin(x: Val) -> Val:
    """The same whole vector, computed by this point. It stops LLVM from reordering a long tile into spills."""
    if not (family := target().family):
        return x
    register = "v" if family == "x86" else "w"
    return Val(x.type, assign(f'call {x.type} asm sideeffect "", "={register},0"({x})'))


def intrinsic(name: str, returns: Type, *args: Val) -> Val:
    return Val(returns, assign(_declare_call(name, str(returns), args)))


def void_intrinsic(name: str, *args: Val) -> None:
    emit(_declare_call(name, "void", args))


def _declare_call(name: str, returns: str, args: Sequence[Val]) -> str:
    tracing.get().declarations.add(f"declare {returns} @{name}({', '.join(str(arg.type) for arg in args)})")
    return f"call {returns} @{name}({', '.join(map(str, args))})"


# Where the processor has no half-float instructions, LLVM would call a runtime library that is not there.


def _widen_half(half: Val) -> Val:
    bits = half.view(i16).to(i32, signed=False)
    shifted = (bits & 0x7FFF) << 13
    magnitude = select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, (shifted.view(f32) * 2.0**112).view(i32))
    return (magnitude | (bits & 0x8000) << 16).view(f32)


def _narrow_to_half(x: Val) -> Val:
    bits = x.view(i32)
    magnitude = bits & 0x7FFFFFFF
    subnormal = (magnitude.view(f32) + 0.5).view(i32) - 0x3F000000  # the addition rounds at the right bit
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    overflow = select(magnitude > 0x7F800000, const(bits.type, 0x7E00), 0x7C00)
    half = select(magnitude >= 143 << 23, overflow, select(magnitude < 113 << 23, subnormal, normal))
    return (half | bits >> 16 & 0x8000).to(i16).view(f16)
