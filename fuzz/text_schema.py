"""A JSON schema: whatever it lets a model write must be valid under it."""

import json

from jsonschema import Draft202012Validator
from referencing import Registry

from fuzz.common.mutate import mutate_json
from fuzz.common.text import follow
from pronk.engine.constraints import JsonSchema

_WORDS = ["type", "enum", "const", "anyOf", "allOf", "oneOf", "$ref", "required", "items", "prefixItems", "pattern"]
_WORDS += [bound + kind for bound in ("min", "max") for kind in ("imum", "Items", "Length", "Properties")]
_WORDS += ["exclusiveMinimum", "multipleOf", "additionalProperties", "patternProperties", "x-guidance", "#", "^a"]
_WORDS += ["string", "number", "integer", "array", "object", "null"]


def seeds():
    number = {"type": "number", "minimum": -1.5, "exclusiveMaximum": 20, "multipleOf": 0.5}
    text = {"type": "string", "pattern": "^[ab]+$", "maxLength": 3}
    listed = {"type": "array", "prefixItems": [{"enum": [1, "a"]}], "items": {"$ref": "#/$defs/a"}, "maxItems": 2}
    record = {"type": "object", "properties": {"a": listed, "b": text}, "required": ["a"], "$defs": {"a": number}}
    for schema in (number, record, {"oneOf": [text, {"const": None}]}, {"allOf": [text, {"minLength": 2}]}):
        yield json.dumps(schema).encode()


def mutate(data, random):
    return mutate_json(data, random, _WORDS)


def run(data, folder):
    constraint = JsonSchema(data.decode(errors="replace"))
    if (output := follow(constraint)) is not None:
        schema, value = json.loads(constraint.text), constraint.parse(output)
        if Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema):
            faults = Draft202012Validator(schema, registry=Registry()).iter_errors(value)
            assert all(fault.validator == "multipleOf" for fault in faults), output  # which it works out in floats
