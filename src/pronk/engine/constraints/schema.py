"""JSON schemas on their way to llguidance: the output's layout, and the gaps through which a keyword would slip."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pronk.engine.constraints.text import refusal

# One layout, that of json.dumps: whitespace cannot run away, and all the text between two values is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LAYOUT_OPTIONS = {*_LAYOUT, "whitespace_pattern"}
_LAX_OPTIONS = ("lenient", "coerce_one_of")

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")


def as_text(source: Any) -> str:
    """The JSON text of a schema, with its keys in their order: properties are generated in that order."""
    if isinstance(source, type) and hasattr(source, "model_json_schema"):
        source = _from_pydantic(source)
    try:
        value = json.loads(source.removeprefix("\ufeff")) if isinstance(source, str) else source
        if isinstance(value, Mapping | bool):
            return json.dumps({} if value is True else value and dict(value), ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise refusal("the schema is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise refusal(f"line {error.lineno} of the schema is not JSON: {error.msg}") from error
    except (TypeError, ValueError) as error:
        raise refusal(f"the schema is not JSON: {error}") from error
    raise refusal(f"a schema is a JSON object or a Pydantic class, not {value!r:.40}")


def prepare(schema: dict[str, Any]) -> None:
    """Set the layout of a schema that has none, and refuse what llguidance would not wholly enforce."""
    options = schema.setdefault("x-guidance", {})
    if not isinstance(options, dict):
        raise refusal("x-guidance must be an object")
    for option in _LAX_OPTIONS:
        if options.get(option):
            raise refusal(f"x-guidance.{option} is not supported: it would leave keywords unenforced")
    if not options.keys() & _LAYOUT_OPTIONS:
        options |= _LAYOUT

    for part in subschemas(schema):
        for keyword in _COUNTS:
            if isinstance(count := part.get(keyword), float) and count.is_integer():
                part[keyword] = int(count)
        # A grammar cannot keep keys that it does not know from repeating, so these count as one at most.
        least, required = part.get("minProperties"), part.get("required", [])
        if isinstance(least, int) and isinstance(required, list) and least > len(required) + 1:
            raise refusal("minProperties can be enforced only up to one more than the number of required properties")


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all those within it, but no data such as that of `const` or `default`."""
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            pending += [part[keyword] for keyword in _SCHEMAS if keyword in part]
            pending += [
                [*named.values()] for keyword in _SCHEMAS_BY_NAME if isinstance(named := part.get(keyword), dict)
            ]


def _from_pydantic(model: Any) -> Any:
    from pydantic import PydanticUserError

    try:
        schema = model.model_json_schema()
    except PydanticUserError as error:
        raise refusal(f"{model.__name__} has no JSON schema: {error.message.splitlines()[0]}") from error
    for part in subschemas(schema):
        if "properties" in part:
            part.setdefault("additionalProperties", False)  # the class would only throw other keys away
        if "discriminator" in part and "oneOf" in part:
            # Pydantic picks the branch by its tag, so one matches at most. It needs even a tag that has a default.
            part["anyOf"] = part.pop("oneOf")
            tag = part["discriminator"]["propertyName"]
            for branch in part["anyOf"]:
                target = schema["$defs"][branch["$ref"].rpartition("/")[2]] if "$ref" in branch else branch
                if tag in target.get("properties", ()) and tag not in target.setdefault("required", []):
                    target["required"].append(tag)
    return schema
