import datetime
import enum
import json
import pickle
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from pronk.engine.constraints import JsonSchema
from pronk.errors import Error, OptionError
from tests.engine.constraints.walks import TOKENIZERS, walker
from tests.shared import data


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    colour: Colour | None


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12, alias="full name")
    born: datetime.date
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]] = pydantic.Field(min_length=1, max_length=3)
    friend: "Owner | None" = None


def test_the_suite_is_enforced_or_refused_by_name():
    w, counts = walker(), Counter()
    for path in sorted(data("json-schema-suite").glob("*.json")):
        for group in json.loads(path.read_text(encoding="utf-8")):
            constraint = JsonSchema(group["schema"])
            try:
                w.compiler.start(constraint)
            except OptionError as error:
                named = set(re.findall(r"[$\w]+", str(error))) & set(re.findall(r'"([$\w]+)":', constraint.text))
                assert named or "schema is false" in str(error) or "$dynamicAnchor" in str(error), error
                counts.update({"Schemas refused": 1, "Cases of refused schemas": len(group["tests"])})
                continue
            counts["Schemas enforced"] += 1
            for case in group["tests"]:
                accepted = w.accepts(constraint, json.dumps(case["data"], ensure_ascii=False))
                assert case["valid"] or not accepted, (group["description"], case["description"])
                assert accepted or not case["valid"] or path.name == "format.json", case["description"]
                outcome = "allowed" if accepted else "blocked"
                counts[f"{'Valid' if case['valid'] else 'Invalid'} cases {outcome}"] += 1
            for seed in range(0 if r"\p{" in constraint.text else 4):  # re has no Unicode properties
                if (text := w.walk(constraint, seed, limit=150)) is not None:
                    jsonschema.Draft202012Validator(group["schema"]).validate(json.loads(text))
                    counts["walks"] += 1
    assert counts.pop("walks") > 2 * counts["Schemas enforced"]
    manual = (Path(__file__).parents[3] / "docs" / "structured-output.md").read_text(encoding="utf-8")
    assert counts == {label: int(count) for label, count in re.findall(r"(?m)^\| ([\w ]+) \| (\d+) \|$", manual)}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_outputs_validate(name):
    schema = record(
        id={"type": "string", "pattern": "^[A-Z]{2}-\\d+$", "maxLength": 6},
        note={"type": ["string", "null"], "minLength": 2},
        score={"type": "number", "exclusiveMinimum": -1.5, "maximum": 20},
        tags={"type": "array", "items": {"enum": ["é", 'a"b', 3, None]}, "minItems": 1},
        at={"type": "string", "format": "ipv4"},
    )
    for text in walker(name).outputs(JsonSchema(schema), 12, favourites='"]},'):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_a_pydantic_class_gives_instances():
    constraint = pickle.loads(pickle.dumps(JsonSchema(Owner)))
    owners = [constraint.parse(text) for text in walker().outputs(constraint, 40)]
    assert {type(owner) for owner in owners} == {Owner}
    assert {type(pet) for owner in owners for pet in owner.pets} == {Cat, Dog}


def test_a_pydantic_class_gets_no_other_keys():
    assert walker().accepts(JsonSchema(Cat), '{"lives": 1}')
    assert not walker().accepts(JsonSchema(Cat), '{"lives": 1, "x": 2}')


def test_parse():
    assert JsonSchema({}).parse('{"a": [1]}') == {"a": [1]}
    with pytest.raises(Error, match="lives"):
        JsonSchema(Cat).parse('{"lives": 0}')


def test_properties_keep_their_order_through_the_cache():
    one = {"const": 1}
    assert walker().walk(JsonSchema(record(z=one, a=one)), 0) == '{"z": 1, "a": 1}'
    assert (
        walker().walk(JsonSchema(record(z=one, a=one) | {"properties": {"a": one, "z": one}}), 0) == '{"a": 1, "z": 1}'
    )


@pytest.mark.parametrize("layout", [{}, {"x-guidance": {"whitespace_pattern": r"[ \n]{1,8}"}}])
def test_an_object_closes_however_much_the_model_likes_whitespace(layout):
    texts = walker().outputs(JsonSchema(record(ok={"type": "boolean"}) | layout), 9, favourites="\n", limit=100)
    assert len(texts) == 9
    assert any("\n" in text for text in texts) == bool(layout)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (record(a={"not": {"type": "null"}}), '"not"'),
        ({"properties": {"a": {"type": "null"}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "oneOf"),
        (record(a={"type": "object", "minProperties": 2}), "minProperties"),
        ({"type": "string", "format": "colour"}, "format: colour"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"$ref": "urn:example:other"}, "urn:example:other.*nothing is fetched"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "lenient"),
        ({"$ref": "#"}, "no text can match"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "strung"}, "strung"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": {1}}, "not JSON"),
        ('{\n"type": "object",\n}', "line [23]"),
        ("[]", "JSON object"),
        (int, "JSON object"),
        (False, "false"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, cause):
    with pytest.raises(OptionError, match=cause) as caught:
        walker().compiler.start(JsonSchema(schema))
    assert caught.value.option == "constraint"
    assert "\n" not in str(caught.value)
