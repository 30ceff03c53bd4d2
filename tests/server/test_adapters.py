import shutil

import pytest

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def scores(server, model, **fields):
    body = {"model": model, "prompt": list(range(50, 90)), "max_tokens": 3, "logprobs": 0, "temperature": 0, **fields}
    return server.call("/v1/completions", body).json["choices"][0]["logprobs"]["token_logprobs"]


def test_load_replace_and_unload(tiny):
    assert tiny.call(LOAD, {"lora_name": "new", "lora_path": "second"}).json["parent"] == "llama"
    base, first, second = (scores(tiny, name) for name in ("llama", "tuned", "new"))
    assert base != first != second != base
    assert scores(tiny, "llama", adapter={"tuned": 1.0, "new": 0.0}) == first
    assert tiny.call(LOAD, {"lora_name": "new", "lora_path": "first"}).status == 400
    assert tiny.call(LOAD, {"lora_name": "new", "lora_path": "first", "load_inplace": True}).status == 200
    assert scores(tiny, "new") == first
    assert [tiny.call(UNLOAD, {"lora_name": "new"}).status for _ in range(2)] == [200, 404]
    assert tiny.call("/v1/completions", {"model": "new", "prompt": "a"}).status == 404


def test_an_adapter_cannot_take_a_models_name(tiny):
    assert tiny.call(LOAD, {"lora_name": "coder", "lora_path": "first", "load_inplace": True}).status == 400


def test_only_the_named_folder_is_read(tiny, adapter_dir, tmp_path):
    outside = shutil.copytree(adapter_dir / "first", tmp_path / "outside")
    (adapter_dir / "link").symlink_to(outside)
    for path in (str(outside), f"../{tmp_path.name}/outside", "link", "missing/adapter", "a\0b"):
        answer = tiny.call(LOAD, {"lora_name": "new", "lora_path": path})
        assert (answer.status, answer.json["error"]["param"]) == (404, "lora_path")


def test_a_broken_adapter_is_named_without_the_folder(tiny, adapter_dir):
    (adapter_dir / "empty").mkdir()
    answer = tiny.call(LOAD, {"lora_name": "new", "lora_path": "empty"})
    assert answer.status == 400 and "empty" in answer.text and str(adapter_dir) not in answer.text


@pytest.mark.parametrize(("path", "fields"), [(LOAD, {"lora_path": "first"}), (UNLOAD, {})])
def test_changes_are_off_by_default(smol, path, fields):
    answer = smol.call(path, {"lora_name": "new", **fields})
    assert answer.status == 403 and "--adapter-dir" in answer.text
