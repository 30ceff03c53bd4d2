import json
import re
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc

import jsonschema
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import pronk
from pronk.cli import main
from pronk.engine.request import Request
from pronk.server.batch import Batch, lines
from tests.model.adapters.peft_models import lora
from tests.shared import data
from tests.tiny import tiny_model

MESSAGES = [{"role": "user", "content": "Tell me a story"}]
SCHEMA = {
    "type": "object",
    "properties": {"happy": {"type": "boolean"}, "pet": {"enum": ["cat", "dog"]}},
    "required": ["happy", "pet"],
    "additionalProperties": False,
}


class Job:
    def __init__(self, folder):
        self.model = str(data("stories260K/stories260K.bin"))
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *requests):
        texts = (each if isinstance(each, bytes) else json.dumps(each).encode() for each in requests)
        self.input.write_bytes(b"".join(text + b"\n" for text in texts))

    def arguments(self, *flags):
        return ["batch", self.model, str(self.input), str(self.output), "--threads", "1", *flags]

    def run(self, *flags):
        return main(self.arguments(*flags))

    def rows(self):
        return sorted(map(json.loads, self.output.read_bytes().splitlines()), key=lambda row: row["line"])

    def texts(self):
        return [row["response"]["body"]["choices"][0]["text"] for row in self.rows()]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="module")
def model():
    with pronk.load(data("stories260K/stories260K.bin"), template="llama2", threads=1) as loaded:
        yield loaded


def stories(count, max_tokens=8):
    return [{"id": i, "prompt": f"Lily had {i} cats", "seed": i + 1, "max_tokens": max_tokens} for i in range(count)]


def test_openai_lines_give_rows_that_the_openai_package_reads(job, model):
    shape = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA, "strict": True}}
    bodies = {
        "/v1/chat/completions": {"messages": MESSAGES, "response_format": shape, "max_completion_tokens": 200},
        "/v1/completions": {"prompt": "Once", "max_tokens": 9, "temperature": 0, "n": 2},
        "/v1/embeddings": {"input": "Once"},
        "/v1/responses": {"input": "Once"},
    }
    job.write(*({"custom_id": u, "method": "POST", "url": u, "body": {"model": "gpt", **b}} for u, b in bodies.items()))
    assert job.run("--template", "llama2", "--seed", "1", "--max-tokens", "3") == 0
    rows = job.rows()
    assert [(row["custom_id"], row["response"]["status_code"], row["error"]) for row in rows] == [
        (url, 200, None) for url in bodies
    ]
    chat, completion, embedding, response = (row["response"]["body"] for row in rows)
    assert Response.model_validate(response).usage.output_tokens == 3
    jsonschema.validate(json.loads(ChatCompletion.model_validate(chat).choices[0].message.content), SCHEMA)
    expected = model.generate("Once", max_tokens=9, temperature=0).text
    assert [choice.text for choice in Completion.model_validate(completion).choices] == [expected] * 2
    assert CreateEmbeddingResponse.model_validate(embedding).data[0].embedding == pytest.approx(model.embed("Once"))


def test_flags_are_defaults_that_a_line_can_overrule(job):
    as_json = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    job.write({"prompt": "A"}, {"prompt": "A", "max_tokens": 1}, {"prompt": "A", "response_format": as_json})
    assert job.run("--regex", "[a-z]{30}", "--max-tokens", "40", "-t", "0") == 0
    whole, cut, other = job.texts()
    assert re.fullmatch("[a-z]{30}", whole) and whole.startswith(cut) and cut != whole and other == "7"


def test_a_line_gets_the_adapters_unless_it_chooses(job, tmp_path):
    job.model, adapter = str(tiny_model("llama").path), shutil.copytree(lora("llama").path, tmp_path / "v1.5")
    choices = [{}, {"model": "v1.5"}, {"adapter": "v1.5"}, {"model": "llama"}, {"adapter": {}}]
    job.write(*({"prompt": "Once", **choice} for choice in choices))
    assert job.run("--adapter", str(adapter), "-t", "0", "--max-tokens", "9") == 0
    with pronk.load(job.model, adapters={"a": adapter}) as model:
        tuned, base = (model.generate("Once", temperature=0, max_tokens=9, adapter=name).text for name in ("a", None))
    assert job.texts() == [tuned] * 3 + [base] * 2 and tuned != base


def test_a_bad_line_costs_one_row(job, monkeypatch, capsys):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 20_000)
    faults = {
        b'{"prompt": ': "not JSON",
        b"[1]": "not a JSON object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b"[" * 19_000: "nested too deeply",
        b'{"prompt": "%s"}' % (b"x" * 50_000): "more than 20,000 characters",
        b'{"prompt": "%s"}' % (b"z " * 1000): "the context is 512",
        b'{"text": "Once"}': "needs messages, a prompt",
        b'{"prompt": "Once", "colour": 1}': "colour",
        b'{"prompt": "Once", "temperature": NaN}': "temperature",
        b'{"prompt": "Once", "grammar": {"type": "regex", "value": "("}}': "regex",
        b'{"url": "/v1/images", "body": {}}': "url must be",
        b'{"custom_id": [], "prompt": "Once"}': "custom_id",
        b'{"custom_id": 0, "prompt": "Once"}': "an earlier line has the id 0",
    }
    first, last = stories(2)
    job.write(first, *faults, last)
    assert job.run() == 0
    assert "the last error was on line" in capsys.readouterr().err
    good, *bad, also_good = job.rows()
    assert good["error"] is None and also_good["error"] is None and also_good["line"] == len(faults) + 2
    for row, cause in zip(bad, faults.values(), strict=True):
        assert row["response"]["status_code"] == 400 and cause in row["error"]["message"] and row["custom_id"] is None


@pytest.mark.parametrize("end", ["\r\n", "\r", " \n\n"])
def test_files_as_editors_save_them(job, model, end):
    prompts = ["Zoë ran", "a\u2028b"]
    requests = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    job.input.write_bytes(end.join(requests).encode("utf-8-sig"))
    assert job.run("-t", "0", "--max-tokens", "5") == 0
    assert job.texts() == [model.generate(prompt, temperature=0, max_tokens=5).text for prompt in prompts]


def test_mistakes_that_would_fail_every_line_write_no_row(job, capsys):
    job.input.write_text('{"prompt": "Once"}\n', encoding="utf-16")
    assert job.run() == 1 and "UTF-8" in capsys.readouterr().err
    job.write({"prompt": "Once"})
    assert job.run("--regex", "(") == 1 and "regex" in capsys.readouterr().err
    assert job.rows() == []


@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_killed_job_resumes_with_each_row_once(job, model, how):
    requests = stories(400, max_tokens=48)
    job.write(*requests)
    job.output.touch()
    with subprocess.Popen([sys.executable, "-m", "pronk", *job.arguments()], stderr=subprocess.PIPE) as process:
        while process.poll() is None and job.output.stat().st_size < 10_000:
            time.sleep(0.005)
        process.send_signal(getattr(signal, how))
        assert b"Traceback" not in process.communicate()[1]
    before = job.output.read_bytes().rpartition(b"\n")[0]
    assert 0 < before.count(b"\n") < len(requests) - 1
    assert job.run() == 0
    assert job.output.read_bytes().startswith(before)
    assert [row["custom_id"] for row in job.rows()] == list(range(len(requests)))
    alone = (Request(each["prompt"], {"seed": each["seed"], "max_tokens": 48}) for each in requests)
    assert job.texts() == [out.text for out in model.generate_many(alone)]


def test_a_row_cut_anywhere_is_written_again(job, model):
    job.write(*stories(2, max_tokens=1))

    def finish():
        with Batch(job.input, job.output, job="") as batch:
            batch.run(model)
        return job.texts()

    expected = finish()
    first, second = job.output.read_bytes().splitlines(keepends=True)
    for length in [*range(45), len(second) - 1]:
        job.output.write_bytes(first + second[:length])
        assert finish() == expected and job.output.read_bytes().startswith(first)


def test_added_lines_and_deleted_rows_are_all_that_is_answered(job):
    job.write(*stories(3))
    job.run()
    kept = b"".join(job.output.read_bytes().splitlines(keepends=True)[1:])
    job.output.write_bytes(kept)
    job.write(*stories(5))
    assert job.run("--no-speculate") == 0
    assert job.output.read_bytes().startswith(kept) and [row["line"] for row in job.rows()] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("change", ["input", "model", "flag", "load flag", "notes", "itself", "cut row"])
def test_another_jobs_file_is_left_alone(job, capsys, change):
    job.write(*stories(1))
    job.run()
    flags = {"flag": ["-t", "0.1"], "load flag": ["--context", "64"]}.get(change, [])
    if change in ("input", "cut row"):
        job.write({"id": 0, "prompt": "Another"})
    if change == "cut row":
        job.output.write_bytes(job.output.read_bytes()[:-1])
    if change == "model":
        job.model = str(data("stories260K/stories260K-v1.bin"))
    if change == "notes":
        job.output.write_text("my notes")
    if change == "itself":
        job.output = job.input
    before = job.output.read_bytes()
    assert job.run(*flags) == 1
    assert "is not a result of this input" in capsys.readouterr().err and job.output.read_bytes() == before


def test_a_model_that_was_saved_again_is_another_job_but_a_copy_is_not(job, tmp_path, capsys):
    job.model = str(shutil.copytree(tiny_model("llama").path, tmp_path / "model"))
    flags = ["--merge", str(shutil.copytree(lora("llama", 1).path, tmp_path / "adapter"))]
    job.write(*stories(1))
    job.run(*flags)
    for seed, status in [(2, 1), (1, 0)]:
        shutil.copy(lora("llama", seed).path / "adapter_model.safetensors", tmp_path / "adapter")
        assert job.run(*flags) == status
    shutil.copy(tiny_model("mistral").path / "model.safetensors", job.model)
    assert job.run(*flags) == 1 and capsys.readouterr().err.count("files have changed") == 2
    job.output.write_text(json.dumps({k: v for k, v in job.rows()[0].items() if k != "fingerprint"}) + "\n")
    assert job.run(*flags) == 0


def test_two_runs_cannot_share_an_output(job, capsys):
    job.write(*stories(1))
    with Batch(job.input, job.output, job=""):
        assert job.run() == 1
    assert "another job is writing" in capsys.readouterr().err


def test_a_failure_of_the_model_leaves_no_row(job):
    job.write(*stories(3))
    model = pronk.load(job.model, threads=1)
    with Batch(job.input, job.output, job="") as batch, pytest.raises(pronk.Error, match="closed"):
        batch.run(model, width=1, progress=lambda *_: model.close())
    assert [row["error"] for row in job.rows()] == [None]


def test_memory_does_not_grow_with_the_files(job, model):
    job.write(*({"prompt": "Once", "max_tokens": 1, "user": "x" * 50_000} for _ in range(200)))
    tracemalloc.start()
    try:
        with Batch(job.input, job.output, job="") as batch:
            batch.run(model, width=4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert batch.rows.count == 200 and peak < job.input.stat().st_size / 4
