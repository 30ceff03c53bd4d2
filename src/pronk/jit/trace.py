"""The function being traced: its types, and the LLVM IR recorded so far."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field

from pronk.jit.isa import Isa


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector if `lanes` is set. Vectors may have any length; LLVM splits them to fit."""

    name: str  # of the element, in LLVM
    bits: int
    is_float: bool = False
    lanes: int | None = None

    def __getitem__(self, lanes: int | None) -> Type:
        """`f32[8]` is a vector of eight floats, and `f32[None]` one float."""
        return Type(self.name, self.bits, self.is_float, lanes)

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.name}>" if self.lanes else self.name

    @property
    def suffix(self) -> str:
        """How overloaded intrinsics spell this type."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f" if self.is_float else "i") + str(self.bits)

    @property
    def ptr(self) -> PointerTo:
        return PointerTo(self)


@dataclass(frozen=True)
class PointerTo:
    element: Type


i1, i8, i16, i32, i64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
f16, f32, f64 = Type("half", 16, True), Type("float", 32, True), Type("double", 64, True)


@dataclass
class Trace:
    isa: Isa
    declarations: set[str] = field(default_factory=set)
    entry: list[str] = field(default_factory=list)  # stack slots, which must come first to become registers
    lines: list[str] = field(default_factory=list)
    scratch_bytes: int = 0
    n_names: int = 0

    def new_name(self) -> str:
        self.n_names += 1
        return f"v{self.n_names}"

    def module(self, parameters: str, attributes: str) -> str:
        body = "\n".join([*self.entry, *self.lines, "ret void"])
        attributes += ' nounwind "min-legal-vector-width"="512" "no-builtins" "no-stack-arg-probe"'
        return "\n".join([*sorted(self.declarations), f"define void @kernel({parameters}) {attributes} {{", body, "}"])


tracing: ContextVar[Trace] = ContextVar("tracing")


def target() -> Isa:
    """The instruction set that the running trace is for."""
    return tracing.get().isa


def emit(line: str) -> None:
    tracing.get().lines.append(line)


def assign(expression: str) -> str:
    """Record an instruction and return the name of its result."""
    trace = tracing.get()
    name = "%" + trace.new_name()
    trace.lines.append(f"{name} = {expression}")
    return name
