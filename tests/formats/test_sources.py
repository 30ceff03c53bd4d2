import pytest

import pronk
from pronk.errors import ModelFileError, OptionError, UnsupportedError
from pronk.formats.adapter_files import locate_adapter
from pronk.formats.imatrix import read_imatrix
from pronk.formats.json_file import MAX_JSON_BYTES, read_object
from pronk.formats.sources import identify, locate, parse_hub_id
from pronk.formats.text_file import read_text


def test_a_local_path_wins_over_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_hub_id("org/model:Q4_K_M") == ("org/model", "Q4_K_M")
    assert parse_hub_id("org/model:sub/m.gguf") == ("org/model", "sub/m.gguf")
    assert parse_hub_id("org/model") == ("org/model", None)
    (tmp_path / "org/model").mkdir(parents=True)
    assert parse_hub_id("org/model") is None


@pytest.mark.parametrize("source", ["models/m.gguf", "out/model.bin", "./org/model", "model", "a/b/c"])
def test_a_mistyped_path_is_not_sought_on_the_hub(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelFileError, match="no such file or folder"):
        locate(source)


@pytest.mark.parametrize("name", ["~models/m.gguf", "x" * 300, "a\0b", "\ud800"])
@pytest.mark.parametrize("read", [pronk.load, locate_adapter, read_imatrix, read_object, read_text])
def test_an_impossible_path_is_a_users_error(read, name):
    with pytest.raises(pronk.Error):
        read(name)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "calibration.txt").write_text("text")
    assert read_text("~/calibration.txt") == "text"


def test_a_huge_json_file_is_refused_unread(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(ModelFileError, match="more than the 100,000,000 bytes"):
        read_object(tmp_path / "config.json")


def test_a_folder_of_ggufs(tmp_path):
    for name in ("m-Q4_0.gguf", "mmproj-m.gguf"):
        (tmp_path / name).touch()
    assert locate(tmp_path) == tmp_path / "m-Q4_0.gguf"
    (tmp_path / "m-Q8_0.gguf").touch()
    with pytest.raises(ModelFileError, match=r"name one: m-Q4_0\.gguf, m-Q8_0\.gguf$"):
        locate(tmp_path)
    with pytest.raises(OptionError, match="revision"):
        locate(tmp_path, revision="main")


@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_are_refused(tmp_path, zipped):
    import torch

    torch.save({"w": torch.ones(2)}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UnsupportedError, match="pickled"):
        identify(tmp_path / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="pickled"):
        locate(tmp_path)


def test_an_lfs_pointer_is_explained(tmp_path):
    (tmp_path / "m.gguf").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with pytest.raises(ModelFileError, match="git lfs pull"):
        identify(tmp_path / "m.gguf")
