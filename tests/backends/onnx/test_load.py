"""ONNX models as users meet them: recognised, loaded, described, or refused with a reason."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest
import tokenizers

import pronk
from pronk import Regex
from pronk.api import onnx as api
from pronk.api.onnx import describe_onnx, is_onnx
from pronk.backends.onnx import graph
from pronk.backends.onnx.companions import write_companions
from pronk.cli import main
from pronk.errors import DeviceError, ModelFileError, OptionError, UnsupportedError
from pronk.model.checkpoint import Checkpoint, open_checkpoint, open_tokenizer
from pronk.text import load
from tests.backends.onnx.helpers import POOLED, exported, feed, genai_folder, open_runner, torch_split_folder
from tests.model import folders
from tests.shared import data
from tests.tiny import tiny_model

STORIES = "stories260K/stories260K.bin"


def stories(split=False):
    return exported(data(STORIES), split)


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def with_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "EMBEDDED_BYTES", 0)
    checkpoint = open_checkpoint(data(STORIES))
    api.export_onnx(checkpoint, checkpoint.decoder, tmp_path / "external", split=False, weights="f32")
    return tmp_path / "external"


@pytest.mark.parametrize(("split", "memory_limit"), [(False, None), (True, None), (True, POOLED + 3_000_000)])
def test_stories260k_tells_its_greedy_story(split, memory_limit):
    model = pronk.load(stories(split), memory_limit=memory_limit, threads=1)
    story = model.generate([1], max_tokens=256, temperature=0).text
    assert story == data("stories260K/expected_greedy_256.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("split", [False, True])
def test_batches_and_constraints_work(split):
    model, prompts = pronk.load(stories(split), threads=1), ["Once upon", "Tom and Lily went to the", "One day"]
    alone = [model.generate(prompt, max_tokens=20, temperature=0).text for prompt in prompts]
    assert [out.text for out in model.generate_many(prompts, max_tokens=20, temperature=0)] == alone
    assert model.generate("She saw a", constraint=Regex(" (zebra|yak)"), max_tokens=20).text in (" zebra", " yak")


def test_the_commands_take_a_split_folder_and_a_pool_size(capsys):
    folder = str(stories(split=True))
    assert main(["run", folder, "Once", "--poolsize", "0.3", "-t", "0", "--max-tokens", "3", "--threads", "1"]) == 0
    assert capsys.readouterr().out == "Once upon a time\n"
    assert main(["run", folder, "Once", "--poolsize", "0.01"]) != 0
    assert "this model needs" in capsys.readouterr().err
    assert main(["inspect", folder]) == 0
    assert "ONNX, split by layer" in capsys.readouterr().out


def test_an_export_keeps_the_context_that_yarn_gives(tmp_path):
    folder = folders.copy_of("llama_yarn", tmp_path, max_position_embeddings=32)
    assert pronk.load(exported(folder), threads=1).context == 32 * 8


def test_what_needs_the_weights_says_so():
    with pytest.raises(UnsupportedError, match="only ONNX graphs"):
        pronk.load(data(STORIES), draft=stories())


def test_a_strangers_tokenizer_is_refused():
    with pytest.raises(ModelFileError, match="has 32000 tokens, but the model has 512"):
        pronk.load(stories(), tokenizer=data("llama2c-tokenizer/tokenizer-current.bin"), threads=1)


def test_a_bare_split_folder_gets_the_defaults_of_llama_onnx():
    bare = pronk.load(torch_split_folder(), threads=1)
    alpaca = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
    prompt, other = f"{alpaca}\n\n### Instruction:\nHi\n\n### Response:", {"max_tokens": 30, "seed": 1}
    reply = bare.chat([{"role": "user", "content": " Hi "}], **other).tokens
    assert reply == bare.generate(prompt, temperature=0.1, top_k=40, **other).tokens
    assert reply != bare.generate(prompt, temperature=0.8, top_k=40, **other).tokens


def test_genai_folder_chats_with_its_own_template_and_sampling():
    tiny = tiny_model("qwen3")
    model = pronk.load(genai_folder(tiny.path, "fp32"), threads=1)
    prompt = model.tokenizer.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    reply = model.chat([{"role": "user", "content": "Hi"}], max_tokens=8).tokens  # do_sample is false
    assert reply == tiny.logits(prompt + reply)[len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "starcoder"])
def test_the_written_tokenizer_gives_published_ids_in_any_reader(name, tmp_path, monkeypatch):
    path = data(f"ggml-vocab/ggml-vocab-{name}.gguf")
    checkpoint = replace(open_checkpoint(data(STORIES)), tokenizer_source=path)
    monkeypatch.setattr(Checkpoint, "load_tokenizer", lambda _: open_tokenizer(path))
    write_companions(checkpoint, tmp_path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    theirs, ours = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), load.from_folder(tmp_path)
    for text, line in zip(texts[:-1], path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        ids = list(map(int, line.split()))
        assert theirs.encode(text, add_special_tokens=False).ids == ours.encode(text) == ids
        assert theirs.decode(ids) == text
    assert ours.adds_bos == (name == "llama-spm")


def test_recognition_is_by_content(tmp_path, copy_of):
    shutil.copy(stories() / "model.onnx", tmp_path / "graph.bin")
    shutil.copy(data(STORIES), tmp_path / "llama2c.onnx")
    both = copy_of(tiny_model("llama").path)
    shutil.copy(stories() / "model.onnx", both)
    assert all(map(is_onnx, [stories(), stories(True), tmp_path / "graph.bin", both / "model.onnx"]))
    assert not any(map(is_onnx, [both, both / "model.safetensors", tmp_path / "llama2c.onnx", tmp_path / "absent"]))


def test_a_hub_repository_loads_from_the_cache_through_its_links(with_external_data, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    home = tmp_path / "models--someone--stories"
    for folder in ("blobs", "pronk", "snapshots/main/onnx"):
        (home / folder).mkdir(parents=True)
    files = ["onnx/model_q4.onnx"]  # never downloaded, and not needed
    for index, path in enumerate(with_external_data.iterdir()):
        files.append(f"onnx/{path.name}" if "onnx" in path.name else path.name)
        (home / "snapshots/main" / files[-1]).symlink_to(shutil.copy(path, home / "blobs" / str(index)))
    (home / "pronk/main.json").write_text(json.dumps({"files": files}))
    for source in ("someone/stories", "someone/stories:onnx", "someone/stories:onnx/model.onnx"):
        assert is_onnx(source)
        assert pronk.load(source, threads=1).generate([1], max_tokens=4, temperature=0).text == "Once upon a time"


def test_describe():
    assert describe_onnx(torch_split_folder(half=True)).items() >= {
        **{"format": "ONNX, split by layer", "producer": "pytorch", "layers": "2"},
        **{"KV heads": "2 of 16, float16", "vocabulary": "320", "weights": "float16"},
    }.items()  # fmt: skip
    described = describe_onnx(genai_folder(tiny_model("qwen3").path, "int4"))
    assert (described["architecture"], described["weights"], described["context"]) == ("qwen3", "4-bit", "256")


@pytest.mark.parametrize("name", ["embed.onnx", "decoder-merge-2.onnx", "decoder-merge-4.onnx", "head.onnx"])
def test_a_missing_graph_is_named(name, copy_of):
    (folder := copy_of(stories(split=True))).joinpath(name).unlink()
    with pytest.raises(ModelFileError, match=f"{name}: missing; .*expect"):
        pronk.load(folder, threads=1)


def test_missing_or_short_external_data_is_named(with_external_data):
    (weights := with_external_data / "model.onnx_data").write_bytes(bytes(1000))
    with pytest.raises(ModelFileError, match=r"model.onnx_data: cut short: model.onnx expects"):
        pronk.load(with_external_data, threads=1)
    weights.unlink()
    with pytest.raises(ModelFileError, match=r"model.onnx_data: missing; model.onnx expects its external data"):
        pronk.load(with_external_data, threads=1)


def test_external_data_must_be_inside_the_folder(with_external_data):
    model = onnx.load(path := with_external_data / "model.onnx", load_external_data=False)
    model.graph.initializer[-1].external_data[0].value = "../external/model.onnx_data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelFileError, match="inside its own folder"):
        pronk.load(with_external_data, threads=1)


@pytest.mark.parametrize(("name", "expected"), [("model.onnx", "input_ids"), ("decoder-merge-1.onnx", "hidden_in")])
def test_an_unknown_input_is_named(name, expected, copy_of):
    model = onnx.load(path := copy_of(stories(split=name != "model.onnx")) / name)
    model.graph.input.append(onnx.helper.make_tensor_value_info("block_table", onnx.TensorProto.INT32, [1]))
    onnx.save(model, path)
    with pytest.raises(ModelFileError, match=f"{name}: unknown input 'block_table'; expected {expected}"):
        pronk.load(path.parent, threads=1)


@pytest.mark.parametrize("length", [0, 1, 40, 5000, -1])
def test_a_truncated_graph_is_named(length, copy_of):
    path = copy_of(stories()) / "model.onnx"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ModelFileError, match=r"model.onnx: cut short"):
        pronk.load(path.parent, threads=1)


def test_logits_narrower_than_declared_never_reach_the_sampler(copy_of):
    model = onnx.load(path := copy_of(stories(split=True)) / "head.onnx")
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 600
    onnx.save(model, path)
    with pytest.raises(ModelFileError, match=r"head.onnx"):
        feed(open_runner(path.parent), [1], 0)


@pytest.mark.parametrize(
    "options",
    [
        *({"adapters": {"a": "folder"}}, {"quantize": "q4_0"}, {"kv_type": "q8"}, {"device": "webgpu"}),
        *({"draft": "model.gguf"}, {"memory_limit": 1 << 30}, {"context": 513}, {"threads": 0}),
    ],
)
def test_what_a_graph_cannot_honour_is_refused_by_name(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        pronk.load(stories(), **options)


def test_providers_are_chosen_by_short_or_full_name():
    assert feed(open_runner(stories(), providers="CPUExecutionProvider, cpu"), [1], 0).argmax() == 403
    with pytest.raises(DeviceError, match=r"no execution provider 'abacus', only .*cpu"):
        open_runner(stories(), providers="abacus,cpu")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    folder = stories()
    monkeypatch.setattr(api, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r'pip install "\.\[onnx\]"'):
        pronk.load(folder)


@pytest.mark.parametrize(
    ("name", "value", "axis", "number", "cause"),
    [
        ("model.onnx", "logits", 2, 1 << 62, "a vocabulary of 4,611,"),
        ("model.onnx", "past_key_values.0.key", 0, 1 << 62, "declares more than"),
        ("decoder-merge-0.onnx", "past_key_in", 1, 1 << 62, "declares more than"),
        ("decoder-merge-0.onnx", "attn_mask", None, onnx.TensorProto.INT64, "should be a float"),
    ],
)
def test_what_a_graph_declares_is_checked(copy_of, name, value, axis, number, cause):
    path = copy_of(stories(split=name != "model.onnx")) / name
    model = onnx.load(path)
    (declared,) = (each.type.tensor_type for each in (*model.graph.input, *model.graph.output) if each.name == value)
    if axis is None:
        declared.elem_type = number
    else:
        declared.shape.dim[axis].dim_value = number
    onnx.save(model, path)
    with pytest.raises(ModelFileError, match=cause):
        pronk.load(path.parent, threads=1)


def test_running_needs_only_the_schema_of_the_onnx_package_which_can_still_be_imported():
    script = """if True:
        import sys, pronk
        pronk.load(sys.argv[1], threads=1).generate("Once", max_tokens=1)
        pronk.load(sys.argv[2], threads=1, memory_limit="1GB").generate("Once", max_tokens=1)
        assert "onnx" not in sys.modules
        import onnx
        onnx.checker.check_model(onnx.load(sys.argv[1] + "/model.onnx"))
    """
    subprocess.run([sys.executable, "-c", script, stories(), stories(split=True)], check=True)


def test_a_missing_tokenizer_is_named(copy_of):
    folder = copy_of(stories())
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelFileError, match=r"has no tokenizer\.json"):
        pronk.load(folder, threads=1)
