import errno
import os
from dataclasses import replace

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from pronk.backends.reference.forward import forward
from pronk.cli import main
from pronk.errors import ModelFileError, OptionError, UnsupportedError
from pronk.model import export
from pronk.model.checkpoint import open_checkpoint
from pronk.model.export import write_gguf
from pronk.model.parts import Linear, rewrite
from pronk.quant.formats import Q8_0
from tests.formats.files import finish
from tests.model.folders import TOKENS, converted, copy_of, logits_of
from tests.shared import data
from tests.tiny import CHAT_TEMPLATE, FAMILIES, tiny_model


def quantized(decoder, roles):
    def change(linear):
        def read(start, stop):
            return gguf.quantize(linear.weight.read(start, stop).view(np.float32), gguf.GGMLQuantizationType.Q8_0)

        return (
            replace(linear, weight=replace(linear.weight, format=Q8_0, read=read)) if linear.role in roles else linear
        )

    return rewrite(decoder, Linear, change)


@pytest.mark.parametrize("name", FAMILIES)
def test_tensors_have_the_names_that_llama_cpps_converter_gives_them(tmp_path, name):
    folder = tiny_model(name).path
    reader = gguf.GGUFReader(converted(folder, tmp_path / "m.gguf"))
    (architecture,) = (
        a for a, n in gguf.MODEL_ARCH_NAMES.items() if n == reader.fields["general.architecture"].contents()
    )
    names = gguf.get_tensor_name_map(architecture, 4)
    stored = load_file(folder / "model.safetensors")
    expected = {names.get_name(key, try_suffixes=(".weight", ".bias")) for key in stored if ".experts." not in key}
    assert {t.name for t in reader.tensors if "_exps" not in t.name and "rope" not in t.name} == expected
    assert reader.fields["tokenizer.chat_template"].contents() == CHAT_TEMPLATE


def test_a_llama2c_checkpoint_keeps_its_rows_and_its_tokenizer(tmp_path):
    source = data("stories260K/stories260K.bin")
    path = converted(source, tmp_path / "m.gguf")
    (first_q,) = (tensor.data for tensor in gguf.GGUFReader(path).tensors if tensor.name == "blk.0.attn_q.weight")
    assert_array_equal(first_q.ravel(), np.fromfile(source, np.float32, 64 * 64, offset=28 + 4 * (512 + 5) * 64))
    assert_array_equal(logits_of(path), logits_of(source))
    before, after = (open_checkpoint(each).load_tokenizer().encode("Once upon a 🦙") for each in (source, path))
    assert before == after


@pytest.mark.parametrize("name", ["llama3", "phi3", "mixtral"])
def test_a_rewrite_with_mixed_types_is_written_as_it_is(tmp_path, name):
    checkpoint = open_checkpoint(tiny_model(name).path)
    decoder = quantized(checkpoint.decoder, {"attn_q", "ffn_gate", "ffn_up", "output"})
    reports = []
    write_gguf(checkpoint, decoder, tmp_path / "m.gguf", progress=lambda *report: reports.append(report))
    assert_allclose(logits_of(tmp_path / "m.gguf"), forward(decoder, TOKENS).logits, atol=1e-4)
    total = sum(tensor.n_bytes for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors)
    assert reports[-1] == (total, total)


def test_converting_again_changes_nothing(tmp_path):
    first = converted(tiny_model("gemma3").path, tmp_path / "a.gguf")
    assert converted(first, tmp_path / "b.gguf").read_bytes() == first.read_bytes()


def test_an_interruption_leaves_what_was_there(tmp_path):
    path = converted(tiny_model("llama").path, tmp_path / "m.gguf")
    before = path.read_bytes()

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    checkpoint = open_checkpoint(tiny_model("qwen3").path)
    with pytest.raises(KeyboardInterrupt):
        write_gguf(checkpoint, checkpoint.decoder, path, progress=interrupt)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


def test_no_input_is_overwritten(tmp_path):
    folder = copy_of("llama", tmp_path)
    path = converted(folder, tmp_path / "m.gguf")
    (tmp_path / "link.gguf").hardlink_to(path)
    for source, output in [(path, path), (path, tmp_path / "link.gguf"), (folder, folder / "model.safetensors")]:
        with pytest.raises(OptionError, match=output.name):
            converted(source, output)
    with pytest.raises(ModelFileError, match="cannot write"):
        converted(folder, tmp_path / "absent" / "m.gguf")


@pytest.mark.parametrize(("to", "cause"), [("gguf", "m: cannot write it"), ("onnx", "--calibration applies only")])
def test_convert_reports_a_mistake_before_it_calibrates(tmp_path, capsys, to, cause):
    arguments = [tiny_model("llama").path, tmp_path / "absent" / "m", "--to", to, "--quantize", "q4_0"]
    assert main(["convert", *map(str, arguments), "--calibration", "never-read.txt"]) == 1
    assert cause in capsys.readouterr().err


def test_an_adapter_is_not_overwritten(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "lora.gguf", "llama")
    writer.add_type("adapter")
    finish(writer)
    with pytest.raises(OptionError, match="type 'adapter'"):
        converted(tiny_model("llama").path, tmp_path / "lora.gguf")


def test_what_gguf_cannot_hold_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="activation relu"):
        converted(copy_of("llama", tmp_path, hidden_act="relu"), tmp_path / "m.gguf")
    checkpoint = open_checkpoint(tiny_model("phi3").path)
    with pytest.raises(UnsupportedError, match="gate_up_proj in one tensor"):
        write_gguf(checkpoint, quantized(checkpoint.decoder, {"ffn_up"}), tmp_path / "m.gguf")


def test_what_llama_cpp_ignores_is_reported(tmp_path):
    for name, expected in [("starcoder2", ["the sliding window of 24"]), ("llama_yarn", [])]:
        checkpoint = open_checkpoint(tiny_model(name).path)
        assert write_gguf(checkpoint, checkpoint.decoder, tmp_path / "m.gguf") == expected


@pytest.mark.parametrize("name", ["gemma3", "stories"])
def test_arrays_are_packed_as_the_gguf_package_packs_them(tmp_path, monkeypatch, name):
    class ItemByItem(gguf.GGUFWriter):
        def add_key_value(self, key, value, *types):
            super().add_key_value(key, value.tolist() if isinstance(value, np.ndarray) else value, *types)

    source = data("stories260K/stories260K.bin") if name == "stories" else tiny_model(name).path
    ours = converted(source, tmp_path / "ours.gguf")
    monkeypatch.setattr(export, "_Writer", ItemByItem)
    assert ours.read_bytes() == converted(source, tmp_path / "theirs.gguf").read_bytes()


def test_a_disk_error_that_is_reported_only_once_leaves_no_file(tmp_path, monkeypatch):
    errors = [OSError(errno.EIO, "the disk failed")]

    def fsync(_):
        if errors:
            raise errors.pop()

    source = tiny_model("llama").path
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ModelFileError, match="the disk failed"):
        converted(source, tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())
