"""Kernels as Python: running one records LLVM IR, which is compiled for this processor and cached.

@kernel(f32.ptr, f32)
def scale(width):                       # the shape: plain Python values, fixed at compile time
    def body(row, x, factor):           # the work item, then the arguments
        for at, n in spans(width, target().lanes):
            x[row * width + at] = x.load(row * width + at, n) * factor
    return body

shared_team().call(Call(scale(172), [matrix, 0.5], count=len(matrix)))
"""

from pronk.jit.compiler import Body, Kernel, kernel
from pronk.jit.control import loop, spans, when, while_
from pronk.jit.isa import Isa, current_isa
from pronk.jit.maths import across, exp, fma, lane_numbers, maximum, minimum, rint, sqrt, tanh, widen_bfloat
from pronk.jit.memory import Ptr, Var, scratch
from pronk.jit.plan import Call, Plan, Slot, address_of, aligned_zeros
from pronk.jit.team import Team, shared_team
from pronk.jit.trace import Type, f16, f32, f64, i1, i8, i16, i32, i64, target
from pronk.jit.values import Val, const, intrinsic, pin, select

__all__ = [
    "Body", "Call", "Isa", "Kernel", "Plan", "Ptr", "Slot", "Team", "Type", "Val", "Var", "across", "address_of",
    "aligned_zeros", "const", "current_isa", "exp", "f16", "f32", "f64", "fma", "i1", "i8", "i16", "i32", "i64",
    "intrinsic", "kernel", "lane_numbers", "loop", "maximum", "minimum", "pin", "rint", "scratch", "select",
    "shared_team", "spans", "sqrt", "tanh", "target", "when", "while_", "widen_bfloat",
]  # fmt: skip
