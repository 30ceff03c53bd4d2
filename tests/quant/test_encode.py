import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pronk.errors import ModelFileError, OptionError, UnsupportedError
from pronk.jit.isa import supported_isas
from pronk.quant import formats as f
from pronk.quant.encode import convert
from pronk.quant.tensor import Tensor

# The RMS error on normal values that each format must stay under, as a share of their RMS.
ERROR_LIMITS = {
    f.Q4_0: 0.086, f.Q4_1: 0.078, f.Q5_0: 0.043, f.Q5_1: 0.038, f.Q8_0: 0.0053, f.Q2_K: 0.275, f.Q3_K: 0.150,
    f.Q4_K: 0.072, f.Q5_K: 0.036, f.Q6_K: 0.0175, f.IQ4_NL: 0.076, f.IQ4_XS: 0.077, f.MXFP4: 0.115,
}  # fmt: skip


def normal(*shape):
    return np.random.default_rng(0).normal(0, 0.05, shape).astype(np.float32)


def stored(tensor):
    return tensor.read(0, tensor.n_rows)


def round_trip(values, form, **options):
    """Encoded by us, decoded by the `gguf` package."""
    rows = stored(convert(Tensor.from_floats("w", values), form, **options))
    return gguf.dequantize(rows, gguf.GGMLQuantizationType(form.gguf_id))


def rms(x):
    return np.sqrt(np.mean(np.square(x, dtype=np.float64)))


@pytest.mark.parametrize("form", ERROR_LIMITS, ids=str)
def test_error_is_within_the_formats_limit(form):
    values = normal(37, 768)  # the blocks do not fill the last work item
    assert rms(round_trip(values, form) - values) < ERROR_LIMITS[form] * rms(values)


@pytest.mark.parametrize("form", [f.Q4_0, f.Q4_1, f.Q5_0, f.Q5_1, f.Q8_0, f.MXFP4], ids=str)
def test_error_is_below_that_of_ggufs_quantizer(form):
    values = np.random.default_rng(0).standard_t(5, (64, 512)).astype(np.float32)
    kind = gguf.GGMLQuantizationType(form.gguf_id)
    assert rms(round_trip(values, form) - values) < rms(gguf.dequantize(gguf.quantize(values, kind), kind) - values)


@pytest.mark.parametrize("form", [f.Q4_0, f.Q5_1, f.Q8_0, f.Q2_K, f.Q6_K, f.IQ4_XS], ids=str)
def test_importance_moves_error_to_the_columns_that_matter_less(form):
    values, importance = normal(32, 512), np.ones(512)
    importance[np.random.default_rng(1).choice(512, 24, replace=False)] = 1e3
    plain, weighted = (round_trip(values, form, importance=each) - values for each in (None, importance))
    assert rms(weighted[:, importance > 1]) < 0.7 * rms(plain[:, importance > 1])
    assert rms(weighted) < 1.5 * rms(plain)


@pytest.mark.parametrize("form", ERROR_LIMITS, ids=str)
def test_degenerate_blocks_survive(form):
    spike = np.eye(1, 256, 77)[0]
    values = np.array([0 * spike, 0 * spike + 0.75, 0 * spike - 3, 2 * spike, -500 * spike, 1e-38 * spike], np.float32)
    error = np.abs(round_trip(values, form) - values).max(axis=1)
    assert (error <= (0.05 if form is f.MXFP4 else 0.01) * np.abs(values).max(axis=1) + 1e-20).all()


def test_one_overwhelming_column_does_not_wreck_the_others():
    values, importance = normal(64, 256), np.ones(256)
    importance[5], importance[100:110] = 1e30, 0
    assert rms(round_trip(values, f.Q5_1, importance=importance) - values) < 1.2 * ERROR_LIMITS[f.Q5_1] * rms(values)


def test_importance_of_all_zeros_is_none():
    values = normal(4, 256)
    assert_array_equal(round_trip(values, f.Q4_K, importance=np.zeros(256)), round_trip(values, f.Q4_K))


@pytest.mark.parametrize("form", [f.Q4_0, f.Q2_K], ids=str)
def test_bytes_depend_on_neither_threads_nor_the_rows_asked_for(form):
    tensor, importance = Tensor.from_floats("w", normal(50, 768)), np.abs(normal(768))
    whole = stored(convert(tensor, form, importance=importance, threads=1))
    parts = convert(tensor, form, importance=importance, threads=3)
    assert_array_equal(np.concatenate([parts.read(0, 1), parts.read(1, 1), parts.read(1, 50)]), whole)


def test_a_tensor_larger_than_one_piece_is_read_in_pieces_and_only_on_demand():
    source, asked = Tensor.from_floats("w", np.tile(normal(3, 4096), (200, 1))), []

    def read(start, stop):
        asked.append(stop - start)
        return source.read(start, stop)

    lazy = convert(Tensor("w", f.F32, source.shape, read), f.Q4_0)
    assert not asked
    assert_array_equal(stored(lazy), np.tile(stored(convert(source.slice_rows(0, 3), f.Q4_0)), (200, 1)))
    assert sum(asked) == 600 > max(asked)


@pytest.mark.parametrize("isa", supported_isas(), ids=lambda isa: isa.name)
def test_every_instruction_set_quantizes(isa, monkeypatch):
    monkeypatch.setenv("PRONK_ISA", isa.name)
    values = normal(37, 768)
    for form in (f.Q5_1, f.Q4_K, f.IQ4_NL):
        assert rms(round_trip(values, form) - values) < ERROR_LIMITS[form] * rms(values)
    assert_array_equal(round_trip(values, f.F16), values.astype(np.float16))


@pytest.mark.parametrize("source", [f.F16, f.BF16, f.Q8_0], ids=str)
@pytest.mark.parametrize("form", [f.Q5_0, f.F32], ids=str)
def test_any_source_gives_what_its_values_would(source, form):
    tensor = convert(Tensor.from_floats("w", normal(5, 96)), source)
    assert_array_equal(
        stored(convert(tensor, form)), stored(convert(Tensor.from_floats("w", tensor.to_floats()), form))
    )


@pytest.mark.parametrize("form", [f.F16, f.BF16], ids=str)
def test_floats_round_as_gguf_does(form):
    values = normal(3, 43)
    values[0, :6] = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65504, 1e-7, -0.0]
    expected = gguf.quantize(values, gguf.GGMLQuantizationType(form.gguf_id))
    assert_array_equal(stored(convert(Tensor.from_floats("w", values), form)), expected.view(np.uint8))


def test_ternary_weights_widen_exactly():
    kind = gguf.GGMLQuantizationType.TQ1_0
    rows = gguf.quantize(normal(9, 512) * (np.arange(9) > 0)[:, None].astype(np.float32), kind)
    widened = convert(Tensor("w", f.TQ1_0, (9, 512), lambda start, stop: rows[start:stop]), f.TQ2_0)
    assert_array_equal(widened.to_floats(), gguf.dequantize(rows, kind))


@pytest.mark.parametrize("form", [f.Q4_0, f.Q4_1, f.Q4_K, f.IQ4_NL, f.MXFP4, f.F16, f.BF16], ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [0, 100, 255])
def test_weights_that_are_not_finite_name_the_tensor(form, bad, column):
    values = normal(3, 256)
    values[2, column] = bad
    with pytest.raises(ModelFileError, match="tensor 'w' has NaN or infinite weights"):
        round_trip(values, form)


@pytest.mark.parametrize(("form", "weight"), [(f.F16, 7e4), (f.Q4_0, 1e6), (f.Q4_1, -7e4), (f.Q6_K, 1e9)], ids=str)
def test_weights_too_large_for_the_format_name_the_tensor(form, weight):
    values = normal(3, 256)
    values[1, 9] = weight
    with pytest.raises(ModelFileError, match=f"tensor 'w' has a weight of .*, too large for {form}"):
        round_trip(values, form)


@pytest.mark.parametrize(
    ("form", "importance", "error", "message"),
    [
        (f.Q4_K, None, OptionError, "rows of 64 in tensor 'w' are not whole Q4_K blocks"),
        (f.IQ2_S, None, UnsupportedError, "IQ2_S can be read, but not written"),
        (f.Q4_0, np.ones(32), OptionError, "another model.*tensor 'w'"),
        (f.Q4_0, np.full(64, np.nan), OptionError, "tensor 'w' is negative, NaN or infinite"),
        (f.Q4_0, -np.ones(64), OptionError, "tensor 'w' is negative, NaN or infinite"),
    ],
)
def test_impossible_conversions_are_refused_at_once(form, importance, error, message):
    with pytest.raises(error, match=message):
        convert(Tensor.from_floats("w", normal(2, 64)), form, importance=importance)
