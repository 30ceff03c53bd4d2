"""Constraints through the whole engine."""

import json
import re
import struct

import jsonschema
import numpy as np
import pytest

import pronk
from tests.engine.constraints.test_schema import Cat, record
from tests.engine.constraints.test_yacc import checker
from tests.shared import data, smollm2

SCHEMA = record(
    name={"type": "string", "maxLength": 12},
    age={"type": "integer", "minimum": 0, "maximum": 120},
    likes={"type": "array", "items": {"enum": ["tea", "thé"]}, "maxItems": 2},
)
PATTERN = r" ?[A-Z][a-zé ]{3,20}\. \d{2}"
YACC = "%start s\n%%\nSKIP : '/ /' ;\ns : 'let' name '=' name ';' ;\nname : '/[a-z]{1,4}/' ;"
CHECKED = {
    "schema": (
        pronk.JsonSchema(SCHEMA),
        lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text)),
    ),
    "regex": (pronk.Regex(PATTERN), lambda text: re.fullmatch(PATTERN, text)),
    "choice": (pronk.Choice([" yes", " no", "</s>"]), lambda text: text in (" yes", " no", "</s>")),
    "gbnf": (pronk.Grammar('root ::= "(" root ")" | [0-9]', "gbnf"), lambda text: text.count("(") == text.count(")")),
    "yacc": (pronk.Grammar(YACC, "yacc"), lambda text: checker(YACC)(text)),
}
PROMPTS = ["Once upon a time", "Lily is 7 and likes tea. Lily is 7 and likes tea. As JSON:", "Tom said,"]


@pytest.fixture(scope="module", params=["stories260K", "random", "smollm2"])
def load(request, tmp_path_factory):
    if request.param == "smollm2":
        return lambda **options: pronk.load(smollm2(), **options)
    path = data("stories260K/stories260K.bin")
    if request.param == "random":
        original, header = path.read_bytes(), struct.calcsize("7i")
        weights = np.random.default_rng(0).normal(0, 0.3, (len(original) - header) // 4).astype(np.float32)
        (path := tmp_path_factory.mktemp("random") / "model.bin").write_bytes(original[:header] + weights.tobytes())
    return lambda **options: pronk.load(path, tokenizer=data("stories260K/tok512.bin"), **options)


@pytest.fixture(scope="module")
def model(load):
    return load(speculate=True)


@pytest.fixture(scope="module")
def plain_model(load):
    return load(speculate=False)


@pytest.mark.parametrize("kind", CHECKED)
def test_outputs_obey_whether_batched_or_speculated(model, plain_model, kind):
    constraint, is_valid = CHECKED[kind]
    options = {"constraint": constraint, "temperature": 1.0, "seed": 3, "max_tokens": 100}
    if kind == "yacc":  # SKIP allows any number of spaces, which a model prefers to an unlikely "="
        options["frequency_penalty"] = 5
    batched = model.generate_many(PROMPTS, **options)
    assert [out.tokens for out in batched] == [plain_model.generate(prompt, **options).tokens for prompt in PROMPTS]
    complete = [out.text for out in batched if out.finish_reason == "stop"]
    assert complete
    assert [text for text in complete if not is_valid(text)] == []


def test_parsed_is_there_only_when_the_output_is_complete(model):
    options = {"constraint": pronk.JsonSchema(Cat), "temperature": 0}
    assert isinstance(model.generate("A cat:", max_tokens=60, **options).parsed, Cat)
    cut = model.generate("A cat:", max_tokens=2, **options)
    assert (cut.finish_reason, cut.parsed) == ("length", None)
