import io
import signal
import subprocess
import sys

import pytest

import pronk
from pronk.cli import COMMANDS, main
from tests.shared import data, smollm2
from tests.tiny import tiny_model

STORIES = {
    "greedy_200": ["-t", "0.0", "-n", "200"],
    "greedy_256": ["-t", "0.0"],
    "seed133742": ["-t", "1.0", "-p", "0.9", "-s", "133742"],
}


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as error:
            code = error.code
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


@pytest.fixture
def story():
    return data("stories260K/stories260K.bin")


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("name", STORIES)
def test_llama2c_stories_are_reproduced_byte_for_byte(cli, story, name, device):
    printed = cli("run", story, "-z", data("stories260K/tok512.bin"), "--device", device, *STORIES[name])
    assert printed.out.encode() == data(f"stories260K/expected_{name}.txt").read_bytes() + b"\n"
    assert "tok/s" in printed.err
    assert "cut off" in printed.err


def test_steps_count_the_prompt_and_a_story_ends_on_bos(cli, story):
    whole = data("stories260K/expected_greedy_200.txt").read_text()
    assert cli("run", story, "-t", 0, "-n", 200, "-i", "Once upon a time").out == whole + "\n"
    assert cli("run", story, "Once upon a time", "--no-echo", "-t", 0, "-n", 200).out == whole[16:] + "\n"
    assert "345 tokens" in cli("run", story, "-t", 0, "-n", 0).err


def test_a_prompt_is_the_same_from_an_argument_a_file_or_a_pipe(cli, story, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfTom ran.\r\nHe\r\n")
    common = ["run", story, "--topp", 0.8, "--topk", 9, "--seed", 3, "--max-tokens", 20]
    want = cli(*common, "Tom ran.\nHe").out
    assert want.startswith("Tom ran.\nHe ")
    assert cli(*common, "--prompt", "Tom ran.\nHe").out == want
    assert cli(*common, "-f", tmp_path / "prompt.txt").out == want
    assert cli(*common, stdin=b"Tom ran.\nHe\n").out == want


def test_piped_text_is_never_dropped_in_silence(story):
    def run(*flags):
        command = [sys.executable, "-m", "pronk", "run", story, "The end", "--max-tokens", "0", *flags]
        return subprocess.run(command, input="Once\n", capture_output=True, text=True, check=True)

    assert "standard input was not read" in run().stderr
    joined = run("-f", "-")
    assert joined.stdout == "Once\n\nThe end\n" and "standard input" not in joined.stderr


def test_a_model_cannot_drive_the_terminal(cli, story, monkeypatch):
    arguments = "run", story, "Once", "--regex", r"\x1b\[2J"
    assert cli(*arguments).out == "\x1b[2J\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli(*arguments).out == "\u241b[2J\n"


def test_a_chat_model_answers_by_its_template(cli):
    question, system = "What is the capital of France?", "Answer in one sentence."
    printed = cli("run", smollm2(), question, "--system-prompt", system, "-t", 0)
    assert "Paris" in printed.out
    assert "cut off" not in printed.err
    assert cli("run", smollm2(), question, "--regex", "Rome|Paris", "-t", 0).out == "Paris\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a", "-i", "b"], "only one of"),
        (["-f", "missing.txt"], "missing.txt"),
        (["-t", "-1"], "temperature"),
        (["-y", "Be brief."], "chat template"),
        (["a b c d e f", "-n", "2"], "counts the prompt"),
        (["word " * 400], "the context is 512"),
        (["--suffix", "x"], "fill in the middle"),
        (["--isq", "q9"], "q4_k_m"),
        (["--regex", "("], "regex"),
    ],
)
def test_a_mistake_is_one_line(cli, story, arguments, cause):
    printed = cli("run", story, *arguments, status=1)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert cause in printed.err


def test_wrong_files_and_flags_are_one_line(cli, story):
    printed = cli("run", story, "-z", data("llama2c-tokenizer/tokenizer-current.bin"), status=1)
    assert "32000 tokens, but the model has 512" in printed.err
    assert "not UTF-8" in cli("run", story, stdin="é".encode("utf-16"), status=1).err
    assert cli("run", story, "--nonsense", status=2).err.count("\n") == 1


def test_help_imports_nothing_heavy():
    program = f"""
import sys
from pronk.cli import main
for command in {[[], *([name] for name in COMMANDS)]}:
    try:
        main([*command, "--help"])
    except SystemExit as exit:
        assert not exit.code
assert not sys.modules.keys() & {{"numpy", "llvmlite", "jinja2", "tokenizers", "starlette", "huggingface_hub"}}
"""
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_ends_a_run_without_a_traceback():
    command = [sys.executable, "-m", "pronk", "run", smollm2(), "Count.", "--ignore-eos"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert b"Traceback" not in errors


def test_tokenize_goes_both_ways(cli):
    vocabulary, ids = (
        data("ggml-vocab/ggml-vocab-llama-spm.gguf"),
        "[1, 910, 338, 29871, 243, 162, 169, 156, 29889, 8223]",
    )
    assert cli("tokenize", vocabulary, "This is 🦙.cpp", "--bos").out == ids + "\n"
    assert cli("tokenize", vocabulary, "--decode", "--no-special", stdin=ids.encode()).out == "This is 🦙.cpp\n"
    assert cli("tokenize", vocabulary, "This is", "--pieces").out == '910\t" This"\n338\t" is"\n'
    assert "outside the vocabulary" in cli("tokenize", vocabulary, "--decode", "32000", status=1).err


def test_inspect_shows_fallbacks_and_memory(cli):
    lines = [" ".join(line.split()) for line in cli("inspect", smollm2(), "--quantize", "Q4K").out.splitlines()]
    assert "parameters 134,515,008" in lines
    assert "model.layers.0.mlp.down_proj.weight 576 x 1536 BF16 -> Q4_K 497.7 kB" in lines
    assert "model.layers.0.mlp.up_proj.weight 1536 x 576 BF16 -> Q5_0 (fallback from Q4_K) 608.3 kB" in lines
    assert any(line.startswith("KV cache 23.0 kB a token in f16") for line in lines)


def test_a_converted_model_equals_the_one_quantized_at_load(cli, tmp_path):
    source, out, text = tiny_model("starcoder2").path, tmp_path / "out.gguf", tmp_path / "calibration.txt"
    text.write_text("the quick brown fox jumps over the lazy dog " * 9)
    assert "sliding window" in cli("convert", source, out, "--quantize", "q4_0", "--calibration", text).err
    tokens = list(range(3, 60))
    guided = pronk.load(source, quantize="q4_0", calibration=text).logits(tokens)
    assert (pronk.load(out).logits(tokens) == guided).all()
    assert (pronk.load(source, quantize="q4_0").logits(tokens) != guided).any()
    assert "is the input" in cli("convert", out, out, status=1).err


def test_perplexity_follows_llama_cpps_method(cli, tmp_path):
    import torch

    tiny, text = tiny_model("llama3"), data("text/tinyshakespeare-300k.txt").read_text()[:600]
    (tmp_path / "text").write_text(text)
    tokens, losses = pronk.load_tokenizer(tiny.path).encode(text), []
    assert not pronk.load_tokenizer(tiny.path).adds_bos
    for chunk in torch.tensor(tokens[:192]).view(3, 64):
        logits = torch.from_numpy(tiny.logits(chunk.tolist()))
        losses.append(torch.nn.functional.cross_entropy(logits[32:-1], chunk[33:]))
    common = ["perplexity", tiny.path, tmp_path / "text", "--length", 64, "--chunks", 3, "--base", tiny.path]

    def figures(*more):
        return {line[:16].strip(): line[16:].split()[0] for line in cli(*common, *more).out.splitlines()}

    same, coarse = figures(), figures("--quantize", "q4_0")
    assert float(same["perplexity"]) == pytest.approx(torch.stack(losses).mean().exp().item(), rel=1e-3)
    assert (same["tokens scored"], float(same["KL divergence"]), same["same top token"]) == ("93", 0, "100.00%")
    assert coarse["base perplexity"] == same["perplexity"]
    assert float(coarse["KL divergence"]) > 0


def test_bench_compares_devices(cli, story):
    printed = cli("bench", story, "--device", "cpu,reference", "--prompt-tokens", 9, "--new-tokens", 4, "--rounds", 1)
    rows = [line.split() for line in printed.out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["cpu", "reference"]
    assert all(float(cell.replace(",", "")) > 0 for row in rows for cell in (row[2], row[3], row[5]))


def test_devices_lists_the_processor(cli):
    assert cli("devices").out.splitlines()[1].startswith("cpu")
