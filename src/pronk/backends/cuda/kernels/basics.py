# mypy: ignore-errors
"""The step table, number types, norms and activations."""

from dataclasses import dataclass

import triton
import triton.language as tl

from pronk.backends.common.gpu import step as table
from pronk.backends.cuda.kernels.machine import INTERPRETED
from pronk.model import runner

_HEADER_WORDS, _RECORD_WORDS, _PAGES = map(tl.constexpr, (table.HEADER_WORDS, table.RECORD_WORDS, table.PAGES))
N_TOKENS, POSITION, PAGE_SIZE = map(tl.constexpr, (table.N_TOKENS, table.POSITION, runner.PAGE_SIZE))
TOKEN, OUTPUT = map(tl.constexpr, (table.TOKEN, table.OUTPUT))


@dataclass(frozen=True)
class Norm:
    width: int
    bias_at: int
    block: int  # a power of two that holds the width
    eps: float
    centred: bool
    has_bias: bool


@triton.jit
def record(step, row, WORD: tl.constexpr):
    return tl.load(step + _HEADER_WORDS + row * _RECORD_WORDS + WORD)


@triton.jit
def as_float(words):
    return words.to(tl.float32, bitcast=True)


@triton.jit
def page_table(step, row, GROUP: tl.constexpr):
    return step + record(step, row, _PAGES + GROUP)


# The interpreter keeps bfloat16 as integers and computes with them as such, so there it is converted by its bits.


@triton.jit
def widen(v):
    if INTERPRETED and v.dtype == tl.bfloat16:
        v = as_float(v.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    return v.to(tl.float32)


@triton.jit
def narrow(v, TYPE: tl.constexpr):
    if v.dtype != TYPE:
        v = widen(v)
        if INTERPRETED and tl.bfloat16 == TYPE:
            bits = v.to(tl.int32, bitcast=True)
            v = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
        elif tl.float16 == TYPE:
            v = tl.clamp(v, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL).to(TYPE)
        else:
            v = v.to(TYPE)
    return v


@triton.jit
def store(pointers, v, mask):
    tl.store(pointers, narrow(v, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a, b, total):
    """On tensor cores, in the type of `b`."""
    a = narrow(a, b.dtype)
    if INTERPRETED:
        total += tl.dot(widen(a), widen(b), input_precision="ieee")
    elif b.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def tanh(v):
    return 2 * tl.sigmoid(2 * v) - 1


@triton.jit
def activate(v, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        v *= tl.sigmoid(v)
    elif ACTIVATION == "gelu_tanh":
        v *= tl.sigmoid(1.5957691216 * (v + 0.044715 * v * v * v))
    elif ACTIVATION == "relu":
        v = tl.where(v < 0, 0.0, v)
    else:
        tl.static_assert(ACTIVATION == "none", "no kernel has this activation")
    return v


@triton.jit
def measure(row, NORM: tl.constexpr):
    """The mean and the factor that `normalised` needs for the values at `row`."""
    mean, factor = 0.0, 1.0
    if NORM is not None:
        columns = tl.arange(0, NORM.block)
        v = tl.load(row + columns, columns < NORM.width, 0.0)
        if NORM.centred:
            mean = tl.sum(v) / NORM.width
            v = tl.where(columns < NORM.width, v - mean, 0.0)
        factor = tl.rsqrt(tl.sum(v * v) / NORM.width + NORM.eps)
    return mean, factor


@triton.jit
def normalised(row, gain, columns, inside, mean, factor, NORM: tl.constexpr):
    v = widen(tl.load(row + columns, inside, 0.0))
    if NORM is not None:
        if NORM.centred:
            v -= mean
        v *= factor * tl.load(gain + columns, inside, 0.0)
        if NORM.has_bias:
            v += tl.load(gain + NORM.bias_at + columns, inside, 0.0)
    return v
