import sys

import gguf
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from pronk.errors import ModelFileError, UnsupportedError
from pronk.formats.gguf import read_gguf
from tests.formats.files import finish, write_gguf
from tests.shared import data

TENSORS = {f"t{n}": np.arange(n, n + 96, dtype=np.float32).reshape(3, 32) for n in range(5)}


def test_values_and_tensors_are_those_written(tmp_path):
    blocks = gguf.quantize(np.linspace(-1, 1, 384, dtype=np.float32).reshape(2, 3, 64), gguf.GGMLQuantizationType.Q4_0)
    writer = gguf.GGUFWriter(tmp_path / "m", "llama")
    writer.add_custom_alignment(128)
    for kind in ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float32", "float64"):
        getattr(writer, f"add_{kind}")(kind, 7 if kind.startswith("u") else -7)
    writer.add_bool("bool", True)
    writer.add_array("floats", [0.5, 2.0])
    writer.add_tensor("half", np.float16([1, 2, 3]))
    writer.add_tensor("blocks", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    finish(writer)
    file = read_gguf(tmp_path / "m")
    assert {key: value for key, value in file.metadata.items() if key[-1].isdigit()} == {
        **dict.fromkeys(["uint8", "uint16", "uint32", "uint64"], 7),
        **dict.fromkeys(["int8", "int16", "int32", "int64", "float32", "float64"], -7),
    }
    assert file.metadata["bool"] is True
    assert file.metadata["floats"].tolist() == [0.5, 2.0]
    assert file.tensors["half"].to_floats().tolist() == [1, 2, 3]
    assert_array_equal(file.tensors["blocks"].to_floats(), gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0))


def test_a_real_vocabulary_equals_the_gguf_packages_reading():
    path = data("ggml-vocab/ggml-vocab-llama-spm.gguf")
    theirs, ours = gguf.GGUFReader(path).fields, read_gguf(path).metadata
    for key, value in ours.items():
        assert (value.tolist() if isinstance(value, np.ndarray) else value) == theirs[key].contents()
    assert len(ours["tokenizer.ggml.tokens"]) == 32000


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.text("a\0\1é🦙", max_size=9) | st.sampled_from(["x" * 256, "y" * 300, "z"]), min_size=1, max_size=30)
)
def test_awkward_strings_survive(tmp_path_factory, strings):
    path = write_gguf(tmp_path_factory.mktemp("s") / "m", TENSORS, strings)
    assert read_gguf(path).metadata["strings"] == strings


def test_any_part_of_a_split_model_opens_it_and_a_missing_part_is_named(tmp_path):
    write_gguf(tmp_path / "m.gguf", TENSORS, split_max_tensors=2)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for part in parts:
        file = read_gguf(part)
        assert file.metadata["strings"] == ["a", "b"]
        assert_array_equal([tensor.to_floats() for tensor in file.tensors.values()], list(TENSORS.values()))
    parts[2].unlink()
    with pytest.raises(ModelFileError, match=parts[2].name):
        read_gguf(parts[0])
    with pytest.raises(ModelFileError, match="one of 3 parts"):
        read_gguf(parts[0].rename(tmp_path / "renamed.gguf"))


def test_a_file_cut_anywhere_is_refused_by_name(tmp_path):
    whole = write_gguf(tmp_path / "m", {"t": TENSORS["t0"]}).read_bytes()
    for size in range(len(whole)):
        (path := tmp_path / f"cut{size}").write_bytes(whole[:size])
        with pytest.raises(ModelFileError, match=path.name):
            read_gguf(path)


def test_version_2_is_read_and_others_are_refused(tmp_path):
    whole = write_gguf(tmp_path / "m", TENSORS).read_bytes()

    def with_version(name, version):
        (tmp_path / name).write_bytes(whole[:4] + version + whole[8:])
        return read_gguf(tmp_path / name)

    assert list(with_version("two", b"\2\0\0\0").tensors) == list(TENSORS)
    with pytest.raises(UnsupportedError, match="version 1"):
        with_version("one", b"\1\0\0\0")
    with pytest.raises(UnsupportedError, match="big-endian"):
        with_version("big", b"\0\0\0\3")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file be cut")
def test_a_file_cut_after_opening_is_an_error_not_a_crash(tmp_path):
    tensor = read_gguf(path := write_gguf(tmp_path / "m", TENSORS)).tensors["t4"]
    path.write_bytes(b"")
    with pytest.raises(ModelFileError, match="cut short"):
        tensor.to_floats()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems drop the pages when they choose")
def test_pages_stay_only_while_a_view_lives(tmp_path):
    tensor = read_gguf(write_gguf(tmp_path / "m", {"t": np.ones((1024, 8192), np.float32)})).tensors["t"]
    process = psutil.Process()
    rows = tensor.read(0, 1024).view(np.float32)[1:]
    assert rows.min() == 1
    held = process.memory_info().rss
    del rows
    assert held - process.memory_info().rss > 0.9 * tensor.n_bytes


def test_a_tensor_with_no_columns_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"a": np.zeros((3, 0), np.float32)})
    with pytest.raises(ModelFileError, match="'a' is empty"):
        read_gguf(path)
