# mypy: ignore-errors
"""The PTX instructions that Triton has no name for, and what stands for each in its interpreter."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def await_inputs():
    """From Hopper on, a kernel starts while the one before it runs. Until this call it may read only the step table.

    Some program of every launch must get here: that alone orders the kernels on either side of it.
    """
    if not INTERPRETED:  # noqa: SIM102 (the interpreter has no card to ask about)
        if cuda_capability_geq(9, 0):
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Into the L2 cache. It takes no register, and nothing waits for it."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def pick_bytes(low, high, choices):
    """Each of the four lowest nibbles of `choices` names a byte: 0 to 3 of `low`, or 4 to 7 of `high`."""
    low, high, choices = tl.cast(low, tl.int32), tl.cast(high, tl.int32), tl.cast(choices, tl.int32)
    if INTERPRETED:
        both, picked = high.to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64), 0
        for n in tl.static_range(4):
            picked |= (both >> (choices >> 4 * n & 7) * 8 & 0xFF).to(tl.int32) << 8 * n
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1
        )
    return picked
