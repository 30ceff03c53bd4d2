import numpy as np
import pytest

from pronk.jit import Call, exp, f16, f32, i16, i32, kernel, rint, shared_team, spans, tanh
from pronk.jit.maths import exp2
from tests.jit.instruction_sets import each_isa  # noqa: F401

FUNCTIONS = {
    "exp": (exp, np.exp, (-87, 87)),
    "exp2": (exp2, np.exp2, (-125, 0)),
    "tanh": (tanh, np.tanh, (-12, 12)),
    "rint": (rint, np.rint, (-1000, 1000)),
}


@kernel(f32.ptr)
def apply(name, count):
    def body(_, x):
        for at, n in spans(count, 16):
            x[at] = FUNCTIONS[name][0](x.load(at, n))

    return body


@pytest.mark.parametrize("name", FUNCTIONS)
def test_maths_matches_numpy(each_isa, name):  # noqa: F811
    _, oracle, bounds = FUNCTIONS[name]
    x = np.append(np.linspace(*bounds, 20001), [0, -1e-6, np.nan]).astype(np.float32)
    want = oracle(x.astype(np.float64))
    shared_team(1).call(Call(apply(name, len(x)), [x]))
    np.testing.assert_allclose(x, want, rtol=1e-6)
    assert x[-3] == want[-3]


@kernel(f16.ptr, f32.ptr)
def convert(widen):
    def body(item, halves, floats):
        if widen:
            floats[8 * item] = halves.load(8 * item, 8).to(f32)
        else:
            halves[8 * item] = floats.load(8 * item, 8).to(f16)

    return body


def test_half_floats_convert_exactly(each_isa):  # noqa: F811
    halves, floats = np.arange(1 << 16, dtype=np.uint16).view(np.float16), np.zeros(1 << 16, np.float32)
    shared_team(1).call(Call(convert(True), [halves, floats], len(floats) // 8))
    np.testing.assert_array_equal(floats, halves.astype(np.float32))

    with np.errstate(all="ignore"):
        ties = (floats + np.roll(floats, 1)) / 2
        floats = np.concatenate([ties, ties * np.float32(1.0000001), ties * 3])
        want, halves = floats.astype(np.float16), np.zeros(len(floats), np.float16)
    shared_team(1).call(Call(convert(False), [halves, floats], len(floats) // 8))
    np.testing.assert_array_equal(halves, want)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: 1 if x[0] == 0 else 2, "no truth"),
        (lambda x: x[0] + x.view(i16)[0], "convert with"),
        (lambda x: x[0] * 0.5, "not an integer"),
    ],
)
def test_tracing_mistakes_are_python_errors(mistake, message):
    with pytest.raises(TypeError, match=message):
        kernel(i32.ptr)(lambda: lambda _, x: mistake(x))()
