"""Constrained output. Grammars run on the largest vocabulary; extraction needs a trained model, so it has SmolLM2."""

import json
from collections import defaultdict
from functools import cache, partial
from itertools import count

import pronk
from benchmarks import documents
from benchmarks.models import model_file
from benchmarks.race import Race, each_attention, timed, timer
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
    unending = dict.fromkeys(model_of(rig, WIDE).tokenizer.end_ids, -100)
    return beside_plain(work, lambda _: {"constraint": make(), "ignore_eos": False, "logit_bias": unending}, rig)


def first_constraint(rig):
    run = partial(timer, command, "run", model_file(WIDE), PROMPT, "--max-tokens", 1, *rig.flags())
    ours = run("--json-schema", json.dumps(_ORDER))
    return Race("`pronk run` for one token of a schema", ours, bound="no schema", limit=run(), rounds=3)


@cache
def extractor(rig, flash):
    from benchmarks.extraction import Extractor

    peer = Extractor(model_file(TRAINED), rig.threads, model_of(rig, TRAINED))
    peer.prepare(flash, unified=True)
    return peer


def extraction(open_ours, n_documents, rounds, rig):
    """Each contestant counts its own turns, so all get the same documents in a round."""
    turns = defaultdict(lambda: count(100 * n_documents))

    def seconds(extract):
        conversations = [messages for messages, _ in documents.make_documents(n_documents, next(turns[extract]))]
        return timed(extract, conversations)

    ours = partial(seconds, open_ours(rig))
    theirs = each_attention(lambda flash: seconds(extractor(rig, flash)))
    work = f"JSON from {n_documents} documents" if n_documents > 1 else "JSON from one document"
    return Race(work, ours, "llama.cpp's batched API", theirs, rounds=rounds)


def through_api(rig):
    return documents.generate_many(model_of(rig, TRAINED, speculate=True))


def through_command(rig):
    return documents.batch_command(model_file(TRAINED), rig.threads)


def through_server(rig):
    port, grammar = serving.ours(rig, TRAINED, speculate=True), {"type": "json_schema", "value": documents.SCHEMA}
    body = {"grammar": grammar, "temperature": 0, "max_tokens": documents.MAX_TOKENS}
    ask = partial(serving.post, port, "/v1/chat/completions")
    return lambda conversations: serving.at_once(ask, [body | {"messages": each} for each in conversations])


GROUPS = [
    {
        **{f"constraint/api/{name}": partial(constrained, *case) for name, case in _CONSTRAINTS.items()},
        "constraint/cli/first": first_constraint,
        "constraint/api/extract": partial(extraction, through_api, 1, 5),
        "constraint/server/extract": partial(extraction, through_server, 3, 3),
        "constraint/cli/extract": partial(extraction, through_command, 11, 2),
    }
]
