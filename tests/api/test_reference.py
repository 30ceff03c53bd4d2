"""docs/api.md names everything public, and gives each signature as it is."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

import pronk
from pronk.api.chat import ChatOptions, ChatStream, Reply
from pronk.api.options import LoadOptions
from pronk.engine.handle import Handle
from pronk.engine.results import Delta, Stats, Timings, TokenLogprob
from pronk.text.tokenizer import Tokenizer
from tests.engine.fakes import FakeRunner, model_of, spec

SPANS = re.findall(r"`([^`]+)`", (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8"))
CALLS = {found[1]: found[2] for span in SPANS if (found := re.fullmatch(r"(\w+)\((.*)\)", span))}
CALLABLES = {
    **{name: getattr(pronk, name) for name in pronk.__all__ if name not in ("Error", "Model")},
    **{name: getattr(Tokenizer, name) for name in ("encode", "decode", "token_bytes", "token_id")},
    **{
        name: function
        for owner in (pronk.Model, Handle, ChatStream)
        for name, function in inspect.getmembers(owner, inspect.isfunction)
        if not name.startswith("_")
    },
    "from_file": pronk.Grammar.from_file,
}


def test_every_public_name_is_there():
    names = {*pronk.__all__, *LoadOptions.__optional_keys__, *ChatOptions.__optional_keys__}
    names.update(*map(dir, (pronk.errors, model_of(FakeRunner(spec())), Handle, ChatStream, Reply)))
    names.update(field.name for kind in (Reply, Delta, Stats, Timings, TokenLogprob) for field in fields(kind))
    assert {name for name in names if not name.startswith("_")} - set(re.findall(r"\w+", " ".join(SPANS))) == set()
    assert CALLS.keys() == CALLABLES.keys()


@pytest.mark.parametrize("name", CALLABLES)
def test_a_signature_is_as_stated(name):
    def spelled(parameter):
        if parameter.kind is parameter.VAR_KEYWORD:
            return "**options" if name == "load" else "..."
        default = repr(parameter.default).replace("'", '"').replace("<factory>", "{}")
        return parameter.name + (f"={default}" if parameter.default is not parameter.empty else "")

    parameters = inspect.signature(CALLABLES[name]).parameters.values()
    assert CALLS[name] == ", ".join(spelled(each) for each in parameters if each.name != "self")
