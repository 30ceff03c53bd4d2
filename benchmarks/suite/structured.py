"""Constrained output. Grammars run on the largest vocabulary; extraction needs a trained model, so it has SmolLM2."""

import json
from functools import cache, partial
from itertools import count

import pronk
from benchmarks.models import model_file
from benchmarks.race import Race, timed, timer
from benchmarks.rig import command
from benchmarks.suite import serving
from benchmarks.suite.features import WIDE, beside_plain, model_of
from benchmarks.suite.starting import PROMPT
from tests.shared import data

TRAINED = "135m-q8_0"
_ORDER = {
    "type": "array",
    "minItems": 9,
    "items": {
        "type": "object",
        "properties": {"item": {"type": "string", "maxLength": 23}, "due": {"type": "string", "format": "date"}},
        "required": ["item", "due"],
    },
}
_TABLE = """\
start: row~40
row: "|" (CELL "|")~3 "\\n"
CELL: /[A-Za-z0-9 ]{1,17}/
"""
_CONSTRAINTS = {
    "regex": ("Addresses, one to a line", lambda: pronk.Regex(r"([a-z.]{3,19}@[a-z]{3,11}\.(com|org)\n){40}")),
    "schema": ("An array of records", lambda: pronk.JsonSchema(_ORDER)),
    "lark": ("A table", lambda: pronk.Grammar(_TABLE, syntax="lark")),
    "gbnf": ("llama.cpp's `c.gbnf`", lambda: pronk.Grammar.from_file(data("grammars/gbnf/c.gbnf"))),
    "yacc": ("AICI's `c.y`", lambda: pronk.Grammar.from_file(data("grammars/yacc/c.y"))),
}


def constrained(work, make, rig):
    return beside_plain(work, lambda _: {"constraint": make(), "ignore_eos": False}, rig)


def first_constraint(rig):
    run = partial(timer, command, "run", model_file(WIDE), PROMPT, "--max-tokens", 1, *rig.flags())
    ours = run("--json-schema", json.dumps(_ORDER))
    return Race("`pronk run` for one token of a schema", ours, bound="no schema", limit=run(), rounds=3)


@cache
def extractor(rig):
    from benchmarks.extraction import Extractor

    peer = Extractor(model_file(TRAINED), rig.threads, model_of(rig, TRAINED))
    peer.prepare(flash_attention=True, unified=True)
    return peer


def extraction(open_ours, n_documents, rounds, rig):
    """Both get the same documents in each round."""
    from benchmarks import extraction

    def on_documents(extract, seeds):
        return timed(extract, [messages for messages, _ in extraction.make_documents(n_documents, next(seeds))])

    ours = partial(on_documents, open_ours(extraction, rig), count(100 * n_documents))
    theirs = {"": partial(on_documents, extractor(rig), count(100 * n_documents))}
    work = f"JSON from {n_documents} documents" if n_documents > 1 else "JSON from one document"
    return Race(work, ours, "llama.cpp's batched API", theirs, rounds=rounds)


def through_api(extraction, rig):
    return extraction.generate_many(model_of(rig, TRAINED, speculate=True))


def through_command(extraction, rig):
    return extraction.batch_command(model_file(TRAINED), rig.threads)


def through_server(extraction, rig):
    port, grammar = serving.ours(rig, TRAINED), {"type": "json_schema", "value": extraction.SCHEMA}
    body = {"grammar": grammar, "temperature": 0, "max_tokens": extraction.MAX_TOKENS}
    ask = partial(serving.post, port, "/v1/chat/completions")
    return lambda conversations: serving.at_once(ask, [body | {"messages": each} for each in conversations])


GROUPS = [
    {
        **{f"constraint/api/{name}": partial(constrained, *case) for name, case in _CONSTRAINTS.items()},
        "constraint/cli/first": first_constraint,
        "constraint/api/extract": partial(extraction, through_api, 1, 5),
        "constraint/server/extract": partial(extraction, through_server, 5, 3),
        "constraint/cli/extract": partial(extraction, through_command, 19, 1),
    }
]
