"""Tokenizing, with a vocabulary of Llama 3's size, and chat templates."""

import sysconfig
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import tokenizers

import pronk
from benchmarks.models import model_file, tokenizer_folder
from benchmarks.race import Race, timed, timer
from benchmarks.rig import command
from tests.shared import data

MODEL = "llama3-q4_k_m"


def source_code(n_characters):
    """Python's own library: code, comments and prose."""
    parts, n_read = [], 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"), key=lambda path: (len(path.parts), path)):
        if n_read < n_characters and "site-packages" not in path.parts:
            parts.append(path.read_text(encoding="utf-8", errors="replace"))
            n_read += len(parts[-1])
    return "".join(parts)[:n_characters]


@cache
def ours():
    tokenizer = pronk.load_tokenizer(model_file(MODEL))
    tokenizer.encode(source_code(300_000))  # it builds its tables only once it needs them
    return tokenizer


@cache
def library():
    return tokenizers.Tokenizer.from_file(str(tokenizer_folder("llama3") / "tokenizer.json"))


def encode(n_characters, rig):
    text, vocabulary = source_code(n_characters), cache(lambda: rig.llama_cpp.Vocabulary(model_file(MODEL)))

    def by_library(tokenizer):
        return tokenizer.encode_batch_fast([text])[0].ids

    settings = {"tokenizers": timer(by_library, library()), "llama.cpp": lambda: timed(vocabulary().encode, text)}
    rounds = 5 if n_characters < 1_000_000 else 1
    return Race(f"{n_characters:,} characters", timer(ours().encode, text), "", settings, rounds=rounds)


def decode(rig):
    ids = ours().encode(source_code(317_000))
    return Race(
        f"{len(ids):,} ids to text", timer(ours().decode, ids), "tokenizers", {"": timer(library().decode, ids)}
    )


def count(rig):
    path = rig.new_folder() / "text"
    path.write_text(source_code(317_000), encoding="utf-8")

    def theirs():
        with closing(rig.llama_cpp.Vocabulary(model_file(MODEL))) as vocabulary:
            vocabulary.encode(path.read_text(encoding="utf-8"))

    mine = timer(command, "tokenize", model_file(MODEL), "--file", path, "--count")
    return Race("317,000 characters, with start-up", mine, "llama.cpp", {"": timer(theirs)}, rounds=3)


def template(rig):
    """The least is to tokenize what the template writes."""
    path, schema = data("chat-templates/qwen3.jinja"), {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": f"tool_{n}", "parameters": schema}} for n in range(13)]
    messages = [{"role": ("user", "assistant")[n % 2], "content": rig.words(67)} for n in range(211)]
    model = rig.load(model_file("qwen3-q8_0"), template=path)
    ours = partial(model.template.encode, messages, tools=tools)
    limit = timer(model.tokenizer.encode, model.tokenizer.decode(ours(), special=True))
    return Race("211 messages and 13 tools to ids", timer(ours), bound="tokenizing", limit=limit)


GROUPS = [
    {
        "tokenize/api/1KB": partial(encode, 1_013),
        "tokenize/api/100KB": partial(encode, 101_300),
        "tokenize/api/10MB": partial(encode, 10_130_000),
        "tokenize/api/decode": decode,
        "tokenize/api/chat-template": template,
        "tokenize/cli/317KB": count,
    }
]
