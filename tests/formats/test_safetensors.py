import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

from pronk.errors import ModelFileError, UnsupportedError
from pronk.formats.safetensors import read_safetensors

TENSORS = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.float16([1, 2, 3])}


def write_index(folder, places):
    (folder / "index.json").write_text(json.dumps({"weight_map": places}))
    return folder / "index.json"


def test_shards_are_joined_and_a_missing_one_is_named(tmp_path):
    for name, values in TENSORS.items():
        save_file({name: values}, tmp_path / f"shard-{name}", metadata={"format": "pt"})
    index = write_index(tmp_path, {"a": "shard-a", "b": "shard-b"})
    tensors = read_safetensors(index)
    for name, values in TENSORS.items():
        assert_array_equal(tensors[name].to_floats(), values)
    with pytest.raises(ModelFileError, match="lacks tensor 'b'"):
        read_safetensors(write_index(tmp_path, {"b": "shard-a"}))
    with pytest.raises(ModelFileError, match="shard-c"):
        read_safetensors(write_index(tmp_path, {"a": "shard-a", "c": "shard-c"}))


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    save_file(TENSORS, tmp_path / "outside")
    (tmp_path / "model").mkdir()
    with pytest.raises(ModelFileError, match="same folder"):
        read_safetensors(write_index(tmp_path / "model", {"a": "../outside"}))


def test_a_file_cut_anywhere_is_refused_by_name(tmp_path):
    save_file(TENSORS, tmp_path / "whole")
    whole = (tmp_path / "whole").read_bytes()
    for size in range(len(whole)):
        (path := tmp_path / f"cut{size}").write_bytes(whole[:size])
        with pytest.raises(ModelFileError, match=path.name):
            read_safetensors(path)


def test_integers_are_refused_by_name(tmp_path):
    save_file({"qweight": np.int32([1])}, tmp_path / "m")
    with pytest.raises(UnsupportedError, match="'qweight' is 'I32'"):
        read_safetensors(tmp_path / "m")


@pytest.mark.parametrize("shape", [(0,), (1 << 40, 0)])
def test_an_empty_tensor_is_refused_by_name(tmp_path, shape):
    save_file({"lora_A": np.zeros(shape, np.float32)}, tmp_path / "m")
    with pytest.raises(ModelFileError, match="'lora_A' is empty"):
        read_safetensors(tmp_path / "m")
