"""The integer kernels at the edges of their ranges, which random data never reaches: no sum may wrap or saturate."""

from dataclasses import replace

import numpy as np
import pytest

from pronk.backends.common.tiles import ROW_MULTIPLE
from pronk.backends.cpu.kernels import rowwise
from pronk.backends.cpu.kernels.inputs import input_bytes
from pronk.backends.cpu.kernels.matmul import input_for, matmul
from pronk.backends.cpu.runner import CpuRunner
from pronk.backends.cpu.weights import Weights
from pronk.backends.reference.forward import forward
from pronk.jit import Call, shared_team
from pronk.model.parts import Linear, rewrite
from pronk.quant.encode import convert
from pronk.quant.formats import BF16, F16, BlockFormat
from pronk.quant.tensor import Tensor
from tests.backends.builders import KERNEL_FORMATS, Design, feed
from tests.backends.conformance import SETTINGS, assert_close

COLUMNS = 512


def multiply(tensor, x):
    weights, team, out = Weights(), shared_team(1), np.zeros((len(x), ROW_MULTIPLE), np.float32)
    matrix = weights.matrix([tensor])
    form = input_for(matrix.format)
    weights.load(team)
    inputs = np.zeros(input_bytes(form, COLUMNS, len(x)), np.uint8)
    prepare = rowwise.rowwise(rowwise.Copy(), COLUMNS, 1, False, form)
    team.call(Call(prepare, [x, None, None, None, None, COLUMNS, inputs, len(x)], len(x)))
    shape = [matrix.address, 1, COLUMNS, matrix.row_bytes, np.array([0, 0, len(x)])]
    team.call(Call(matmul(matrix.format), [*shape, inputs, len(x), None, None, out, ROW_MULTIPLE]))
    return out[:, : tensor.n_rows]


@pytest.mark.parametrize("form", [form for form in KERNEL_FORMATS if isinstance(form, BlockFormat)], ids=repr)
def test_the_largest_weights_times_the_largest_inputs(form):
    patterns = [[0x00], [0xFF], [0x7F], [0x80], [0x7F, 0x7F, 0x80, 0x80], [0x7F, 0x80], [0x00, 0xFF], [0x0F, 0xF0]]
    blocks = np.array([np.resize(each, (COLUMNS // form.block, form.block_bytes)) for each in patterns], np.uint8)
    for at in {form.d_at, form.dmin_at} - {None}:
        factor = [128] if form.d_is_exponent else np.ones(1, np.float16).view(np.uint8)
        blocks[..., at : at + len(factor)] = factor
    rows = blocks.reshape(len(patterns), -1)
    tensor = Tensor("extreme", form, (len(rows), COLUMNS), lambda start, stop: rows[start:stop])
    signs = [[1], [-1], [1, -1], [1, 1, -1, -1], [1, 0, 0, 0, 0, 0], [1, 1, 1, 1, -1, -1, -1, -1], [1, 1, 0.99, 1.01]]
    x, floats = np.array([np.resize(each, COLUMNS) for each in signs], np.float32), tensor.to_floats()
    assert (abs(multiply(tensor, x) - x @ floats.T) <= 0.015 * abs(x) @ abs(floats.T) + 1e-3).all()


def test_float_weights_that_lie_along_their_inputs():
    floats = np.random.default_rng(0).standard_normal((4, COLUMNS), np.float32)
    floats[1], floats[2], floats[3, 7] = 0, 0.999, 6e4
    tensor = convert(Tensor.from_floats("extreme", floats), BF16)
    x = tensor.to_floats()
    lengths = np.linalg.norm(x, axis=1)
    assert (abs(multiply(tensor, x) - x @ x.T) <= 3e-4 * np.outer(lengths, lengths)).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_float_weight_that_is_not_finite_spoils_its_own_row(bad):
    floats = np.ones((2, COLUMNS), np.float32)
    floats[1, 300] = bad
    rows = (floats.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    tensor = Tensor("bad", BF16, floats.shape, lambda start, stop: rows[start:stop])
    assert np.isfinite(multiply(tensor, np.ones((1, COLUMNS), np.float32))).tolist() == [[True, False]]


@pytest.mark.parametrize("size", [1e-6, 1.0, 3e5], ids=["tiny", "usual", "past float16"])
def test_attention_over_a_span_of_equal_keys_and_values(size):
    """Every query lies along every key, and each value is its head's largest."""

    def level(linear):
        if linear.role not in ("attn_q", "attn_k", "attn_v"):
            return linear
        scale = size if linear.role == "attn_v" else 1.0
        return replace(linear, weight=Tensor.from_floats("level", np.full(linear.weight.shape, scale / 8)))

    decoder = rewrite(Design((F16,), n_layers=1, head_size=64, rotated=2).build(), Linear, level)
    runner = CpuRunner(decoder, replace(SETTINGS, kv_type=None))
    if size > 1 and runner._space.caches[0].form.element.is_float:
        pytest.skip("this processor's default cache is float16")
    assert_close(feed(runner, [[3] * 300], [100])[0], forward(decoder, [3] * 300).logits, 0.002)
