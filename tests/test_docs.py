"""The manual's examples run, its links lead somewhere, and its flags exist.

Each page's `python` and `sh` blocks run in order, in a folder of stand-ins for the models and files that they name.
A comment on the line above a fence changes that: `<!-- not run: why -->`, or `<!-- file: NAME -->` to save the block.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

import pytest
from markdown_it import MarkdownIt

import pronk
from pronk import cli
from tests.model.adapters.peft_models import lora, xlora
from tests.server.coder import write_coder
from tests.server.process import serve
from tests.shared import data, require, smollm2
from tests.text.support import WEATHER

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

OWN_SERVER = "localhost:8000"
REACHES_OUT = re.compile(r"\bpip |\bray start|--ray (?!local)\w|address=|scripts/test|://(?!localhost:8000)")


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def spans_of(page, *kinds):
    return [child for token in tokens_of(page) for child in token.children or () if child.type in kinds]


def blocks_of(page):
    """Each fence, with the comment above it."""
    lines = ["", *page.read_text(encoding="utf-8").splitlines()]
    fences = (token for token in tokens_of(page) if token.type == "fence")
    return [(fence, "".join(re.findall(r"<!-- (.*) -->", lines[fence.map[0]]))) for fence in fences]


def commands_of(fence):
    """A command goes on to the next line after a backslash, or within quotes."""
    return re.findall(r"""(?m)^(?!#)(?:'[^']*'|"[^"]*"|\\\n| #.*|.)+""", fence.content)


def pronk_arguments(command):
    found = re.search(r"(?:^|[ /])pronk (.*)", command.replace("\\\n", " "), re.DOTALL)
    return found and shlex.split(re.split(r" [|&<>]", found[1])[0], comments=True)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """What pages call each file. A path wins over a hub id, so nothing is downloaded."""
    folder = tmp_path_factory.mktemp("stand-ins")
    tiny, smol = write_coder(folder / "tiny", "llama"), folder / "smol"
    assert cli.main(["convert", str(tiny), str(folder / "tiny.gguf")]) == 0
    shutil.copytree(smollm2(), smol, copy_function=os.symlink)
    # Greedy and short, so that an example does the same each time, and soon.
    for name, changes in {
        "config": {"max_position_embeddings": 512},
        "generation_config": {"do_sample": False},
    }.items():
        settings = json.loads((path := smol / f"{name}.json").read_text())
        path.unlink()
        path.write_text(json.dumps(settings | changes))
    (folder / "wiki").write_bytes(b"".join(data("text/wiki.test.raw").read_bytes().splitlines(True)[:13]))
    (folder / "lines").write_text('{"prompt": "Once upon a time", "max_tokens": 8}\n')
    shutil.copytree(lora("llama").path, folder / "lora")
    return {
        **dict.fromkeys(["MODEL", "BASE"], tiny),
        "model.gguf": folder / "tiny.gguf",
        **dict.fromkeys([f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")], smol),
        **dict.fromkeys(["adapters/sql", "adapters/sql-v2", "adapters/pirate", "someone/pirate-lora"], folder / "lora"),
        "path/to/x-lora": xlora("llama").path,
        **dict.fromkeys(["in.jsonl", "documents.jsonl"], folder / "lines"),
        **dict.fromkeys(["wiki.test.raw", "notes.txt"], folder / "wiki"),
    }


def names(model):
    """What a page's Python may use without defining it."""
    return {
        **{"pronk": pronk, "model": model, "base": "BASE", "prompt": "Once", "tokens": [5, 6, 7]},
        **{"messages": [{"role": "user", "content": "Is it raining in Rome?"}], "tools": [WEATHER]},
        "run": lambda name, arguments: "Snow",
    }


class Session:
    """Someone who follows one page. The latest `pronk serve` keeps running, and stands for localhost:8000."""

    def __init__(self, page, namespace, servers):
        self.page, self.namespace, self.servers, self.address = page, namespace, servers, None
        Path(".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
        path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        self.environment = os.environ | {"PATH": path, "CURL_HOME": str(Path.cwd())}

    def follow(self, fence):
        assert not REACHES_OUT.search(fence.content), f"line {fence.map[0] + 1} needs <!-- not run: why -->"
        if fence.info == "python":
            source = "\n" * (fence.map[0] + 1) + self._addressed(fence.content)
            exec(compile(source, self.page, "exec"), self.namespace)
            return
        for command in commands_of(fence):
            if command.startswith("pronk serve "):
                self.servers.close()
                self.address = f"127.0.0.1:{self.servers.enter_context(serve(*pronk_arguments(command)[1:])).port}"
            else:
                require(shutil.which("sh") and shutil.which("curl"), "needs sh and curl")
                command = self._addressed(command)
                subprocess.run(command, shell=True, check=True, env=self.environment, stdin=subprocess.DEVNULL)

    def _addressed(self, text):
        assert self.address or OWN_SERVER not in text, "no pronk serve comes before this example"
        return text.replace(OWN_SERVER, str(self.address))


@each_page
def test_examples_run(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in stand_ins.items():
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, path, symlinks=True)
        else:
            shutil.copy(source, path)
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    with pronk.load("MODEL") as model, ExitStack() as servers:
        vars(module).update(names(model))
        session = Session(page, vars(module), servers)
        for fence, comment in blocks_of(page):
            if comment.startswith("file: "):
                Path(comment.removeprefix("file: ")).write_text(fence.content, encoding="utf-8")
            elif fence.info in ("python", "sh") and not comment.startswith("not run: "):
                session.follow(fence)
    vars(module).clear()  # frees its models


@each_page
def test_even_examples_that_are_not_run_parse(page):
    for fence, _ in blocks_of(page):
        if fence.info == "python":
            compile(fence.content, page, "exec")
        elif fence.info == "sh":
            for arguments in filter(None, map(pronk_arguments, commands_of(fence))):
                assert cli.parse(arguments).run
        else:
            assert not re.search(r"(?m)^(pronk|curl|import) ", fence.content), (
                "an example must be fenced as sh or python"
            )


def flags_of(parser):
    flags = set()
    for action in parser._actions:
        flags.update(action.option_strings)
        if action.nargs == argparse.PARSER:
            flags.update(*map(flags_of, action.choices.values()))
    return flags


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


@each_page
def test_commands_in_the_text_have_their_flags(page):
    for span in spans_of(page, "code_inline"):
        if (found := re.match(r"pronk ([a-z]+)", span.content)) is not None:
            assert flags_in(span.content) <= flags_of(cli.parser_of(found[1])), span.content


def test_the_reference_has_every_command_and_flag_and_no_other():
    text = " ".join(span.content for span in spans_of(ROOT / "docs/cli.md", "code_inline"))
    assert [name for name in cli.COMMANDS if f"pronk {name}" not in text] == []
    flags = {"--version"}.union(*(flags_of(cli.parser_of(name)) for name in cli.COMMANDS))
    assert flags - flags_in(text) == set()
    assert {flag for flag in flags_in(text) - flags if flag.startswith("--")} == set()


@each_page
def test_links_lead_somewhere(page):
    for span in spans_of(page, "link_open", "image"):
        target, _, anchor = (link := span.attrs.get("href") or span.attrs["src"]).partition("#")
        if "://" not in link:
            path = page.parent / target if target else page
            assert path.exists(), link
            assert not anchor or anchor in anchors_of(path), link


def anchors_of(page):
    tokens = tokens_of(page)
    headings = (tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open")
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
