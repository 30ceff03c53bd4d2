import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pronk.errors import ModelFileError
from pronk.formats.llama2c import read_llama2c
from pronk.formats.sources import identify
from pronk.quant.decode import decode
from pronk.quant.formats import F32, Q8_0
from tests.formats.files import write_llama2c
from tests.shared import data


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("version", [0, 1, 2])
def test_every_tensor_is_found(tmp_path, version, tied):
    stored = write_llama2c(tmp_path / "m", version, tied=tied)
    assert identify(tmp_path / "m") == "llama2c"
    tensors = read_llama2c(tmp_path / "m").tensors
    assert tensors.keys() == stored.keys()
    for name, values in stored.items():
        assert_allclose(tensors[name].to_floats(), values, rtol=2**-11 if version == 2 else 0)


@pytest.mark.parametrize(("hidden", "group", "expected"), [(96, 64, Q8_0), (172, 64, F32), (96, 16, F32)])
def test_groups_may_straddle_rows(tmp_path, hidden, group, expected):
    values = write_llama2c(tmp_path / "m", 2, hidden=hidden, group=group)["blk.1.ffn_down.weight"]
    tensor = read_llama2c(tmp_path / "m").tensors["blk.1.ffn_down.weight"]
    assert tensor.format is expected
    assert_allclose(decode(tensor.read(3, 8), expected), values[3:8], rtol=2**-11 if expected is Q8_0 else 0)


def test_the_published_v0_and_v1_files_agree():
    old, new = (read_llama2c(data(f"stories260K/stories260K{suffix}.bin")).tensors for suffix in ("", "-v1"))
    assert len(old) == len(new) == 47
    for name in old:
        assert_array_equal(old[name].to_floats(), new[name].to_floats())


@pytest.mark.parametrize("version", [0, 1, 2])
def test_a_wrong_size_gives_both_numbers(tmp_path, version):
    write_llama2c(path := tmp_path / "m", version)
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelFileError, match=f"{size:,} bytes, but the file has {size - 1:,}"):
        read_llama2c(path)


def test_a_width_that_starts_like_a_pickle_is_still_a_checkpoint(tmp_path):
    write_llama2c(tmp_path / "m", 0, dim=0x280)
    assert identify(tmp_path / "m") == "llama2c"
