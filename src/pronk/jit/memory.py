"""Traced pointers, variables and scratch space."""

from __future__ import annotations

from pronk.errors import UnsupportedError
from pronk.jit.trace import Type, assign, emit, i8, i32, i64, tracing
from pronk.jit.values import Operand, Val, as_index, const, void_intrinsic

SCRATCH_BYTES = 1 << 20  # for each thread
_ADDRESS = Type("ptr", 64)


class Ptr:
    """A pointer to elements of one type. Offsets count elements, and nothing needs to be aligned."""

    __slots__ = ("element", "name")

    def __init__(self, element: Type, name: str) -> None:
        self.element, self.name = element, name

    def __add__(self, offset: Val | int) -> Ptr:
        if isinstance(offset, int) and offset == 0:
            return self
        return Ptr(self.element, assign(f"getelementptr {self.element}, ptr {self.name}, {as_index(offset)}"))

    def view(self, element: Type) -> Ptr:
        return Ptr(element, self.name)

    def load(self, offset: Val | int, lanes: int | None) -> Val:
        of = self.element[lanes]
        return Val(of, assign(f"load {of}, ptr {(self + offset).name}, align 1"))

    def __getitem__(self, offset: Val | int) -> Val:
        return self.load(offset, None)

    def __setitem__(self, offset: Val | int, value: Operand) -> None:
        """Store a scalar, or a vector's lanes from `offset` on."""
        lanes = value.type.lanes if isinstance(value, Val) else None
        emit(f"store {const(self.element[lanes], value)}, ptr {(self + offset).name}, align 1")

    def pointer(self, offset: Val | int, element: Type) -> Ptr:
        """Load a pointer to `element` from an array of 64-bit words."""
        return Ptr(element, assign(f"load ptr, ptr {(self + offset).name}, align 8"))

    @property
    def address(self) -> Val:
        return Val(i64, assign(f"ptrtoint ptr {self.name} to i64"))

    def prefetch(self, offset: Val | int = 0, level: int = 1, to_write: bool = False) -> None:
        """Ask for a line in the cache of this level. Any address is safe."""
        intent, locality, data = (const(i32, n) for n in (to_write, 4 - level, 1))
        void_intrinsic("llvm.prefetch.p0", Val(_ADDRESS, (self + offset).name), intent, locality, data)

    def atomic(self, operation: str, value: Operand) -> Val:
        """Apply LLVM's `add`, `sub`, `xchg`, `max`... and return the old value."""
        return Val(self.element, assign(f"atomicrmw {operation} ptr {self.name}, {const(self.element, value)} seq_cst"))

    def peek(self) -> Val:
        return Val(self.element, assign(f"load atomic {self.element}, ptr {self.name} seq_cst, align 8"))

    def call(self, *args: Ptr | Val) -> None:
        emit(f"call void {self.name}({', '.join(f'ptr {a.name}' if isinstance(a, Ptr) else str(a) for a in args)})")


class Var:
    """A value that changes across iterations or branches, as `.v`. LLVM keeps it in a register."""

    def __init__(self, initial: Val) -> None:
        trace = tracing.get()
        self._type, self._slot = initial.type, "%" + trace.new_name()
        trace.entry.append(f"{self._slot} = alloca {self._type}")
        self.v = initial

    @property
    def v(self) -> Val:
        return Val(self._type, assign(f"load {self._type}, ptr {self._slot}"))

    @v.setter
    def v(self, value: Operand) -> None:
        emit(f"store {const(self._type, value)}, ptr {self._slot}")


def scratch(element: Type, count: int) -> Ptr:
    """Uninitialised memory, private to the thread and valid for one work item."""
    trace = tracing.get()
    start = trace.scratch_bytes
    trace.scratch_bytes += -(-count * element.bits // 512) * 64
    if trace.scratch_bytes > SCRATCH_BYTES:
        raise UnsupportedError(f"the model's shape needs more than a kernel's {SCRATCH_BYTES:,} bytes of scratch")
    return (Ptr(i8, "%scratch") + start).view(element)
