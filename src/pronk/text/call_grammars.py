"""Lark grammars that hold a model's tool calls to their schemas."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pronk.errors import OptionError
from pronk.text.messages import Tool, read_tools
from pronk.text.tokenizer import Tokenizer
from pronk.text.tools import (
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    ToolSyntax,
    json_types,
)

_ANY_TEXT = "/(?s:.*)/"
# One fixed spacing, that of the templates' `tojson`: given the choice, a model can write white space for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_UNBINDING_KEYWORDS = {"type", "title", "description", "default", "examples", "$schema"}


def call_grammar(
    syntax: ToolSyntax,
    tokenizer: Tokenizer,
    tools: Sequence[Mapping[str, Any]],
    *,
    name: str | None = None,
    parallel: bool = False,
    thinking: bool = False,
    start: str = "start",
) -> str:
    """The rule `start`, for a reply that calls a tool, or the tool `name`, with arguments that fit its schema.

    `parallel` allows several calls. `thinking` says that the prompt has opened a think tag, which must close first.
    """
    functions = [tool["function"] for tool in read_tools(tools) if name in (None, tool["function"]["name"])]
    if not functions:
        lack = "there are no tools" if name is None else f"no tool is named {name!r}"
        raise OptionError(f"tool_choice requires a call, but {lack}", "tool_choice")

    def marker(spelling: str) -> str:
        token = tokenizer.specials.ids.get(spelling)
        return _text(spelling) if token is None else f"<[{token}]>"

    rules = {"call": " | ".join(f"call_{index}" for index in range(len(functions)))}
    for index, function in enumerate(functions):
        if syntax.tagged and (tagged := _tagged_rules(function, index)):
            rules |= tagged
            continue
        if syntax.name_end:
            if syntax.name_end[0] in function["name"] or function["name"][0].isspace():
                raise OptionError(f"this model's way of calling tools cannot spell {function['name']!r}", "tools")
            identity = f"{marker(syntax.id_opening)} /[a-zA-Z0-9]{{9}}/" if syntax.id_opening else ""
            rules[f"call_{index}"] = f"{_text(function['name'])} {identity} {marker(syntax.name_end)} arguments_{index}"
        else:
            head = f'{{"name": {_text(function["name"])}, "{syntax.arguments_key}": '
            rules[f"call_{index}"] = f'{_text(head)} arguments_{index} "}}"'
        schema = function.get("parameters") or {"additionalProperties": False}
        rules[f"arguments_{index}"] = _json({"type": "object", **schema})

    several, padding = parallel and syntax.parallel, _text(syntax.padding)
    if syntax.listed:
        more = '(", " call)*' if several else ""
        calls = f'{marker(syntax.opening)} " "? "[" call {more} "]"'
    else:
        opening = "" if syntax.bare else marker(syntax.opening)
        rules["block"] = f"{opening} {padding} call {padding} {marker(syntax.closing)}"
        calls = f"block ({padding} block)*" if several else "block"
    if thinking:
        calls = rf"thoughts /\n{{0,2}}/ {calls}"
        rules |= _text_up_to("thoughts", _ANY_TEXT, THINK_CLOSE, tokenizer)
    return _lark({start: calls, **rules})


def prose_or_call_grammar(
    syntax: ToolSyntax, tokenizer: Tokenizer, tools: Sequence[Mapping[str, Any]], *, parallel: bool
) -> str:
    """Any text, in which the marker that opens a call must be followed by a call that fits its schema."""
    special = tokenizer.specials.ids
    tags = " | ".join(f"<[{special[tag]}]>" for tag in (THINK_OPEN, THINK_CLOSE) if tag in special)
    thoughts = f"(TEXT ({tags}))*" if tags else ""
    calls = "opening calls (opening calls)* TEXT" if parallel and syntax.parallel else "opening calls"
    rules = {
        "start": f"{thoughts} (TEXT | {calls} {'| calls' if syntax.bare else ''})",
        "TEXT": r"/(\s*[^{\s](?s:.*))?/" if syntax.bare else _ANY_TEXT,
        **_text_up_to("opening", "TEXT", syntax.opening, tokenizer),
    }
    opened = replace(syntax, opening="")
    return _lark(rules) + call_grammar(opened, tokenizer, tools, parallel=syntax.listed and parallel, start="calls")


def _tagged_rules(function: Tool, index: int) -> dict[str, str] | None:
    """A call with each argument between tags. None if its schema needs the JSON form to be enforced."""
    schema = function.get("parameters", {})
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if (
        schema.keys() - _UNBINDING_KEYWORDS - {"properties", "required", "additionalProperties"}
        or not (isinstance(properties, dict) and isinstance(required, list))
        or not all(isinstance(key, str) and key in properties for key in required)
        or any(not name or ">" in name or "\n" in name for name in (function["name"], *properties))
        or '"$ref"' in json.dumps(schema)
    ):
        return None
    rules, arguments = {}, []
    for place, (key, part) in enumerate(properties.items()):
        rule, types, end = f"value_{index}_{place}", json_types(part), _text(f"\n{PARAMETER_CLOSE}")
        if types and "string" not in types:
            rules[rule], value = _json(part), f"{rule} {end}"
        elif _takes_any_text(part):
            rules["value[lazy]"], value = f"{_ANY_TEXT} {_text(PARAMETER_CLOSE)}", "value"
        elif types == {"string"} and part.keys() - _UNBINDING_KEYWORDS == {"enum"} and _are_words(part["enum"]):
            value = "(" + " | ".join(_text(f"{word}\n{PARAMETER_CLOSE}") for word in part["enum"]) + ")"
        else:
            return None
        head = _text(f"\n{PARAMETER_OPEN}{key}>\n")
        arguments.append(f"{head} {value}" if key in required else f"({head} {value})?")
    head, tail = _text(f"{FUNCTION_OPEN}{function['name']}>"), _text(f"\n{FUNCTION_CLOSE}")
    return {f"call_{index}": " ".join([head, *arguments, tail]), **rules}


def _takes_any_text(schema: Any) -> bool:
    """Whether the schema binds nothing but the type, which the parser sees to."""
    if not isinstance(schema, dict) or schema.keys() - _UNBINDING_KEYWORDS - {"anyOf"}:
        return False
    if "anyOf" not in schema:
        return True
    return "type" not in schema and isinstance(schema["anyOf"], list) and all(map(_takes_any_text, schema["anyOf"]))


def _are_words(values: Any) -> bool:
    return bool(values) and isinstance(values, list) and all(isinstance(v, str) and "</" not in v for v in values)


def _text_up_to(rule: str, text: str, marker: str, tokenizer: Tokenizer) -> dict[str, str]:
    token = tokenizer.specials.ids.get(marker)
    return {f"{rule}[lazy]": f"{text} {_text(marker)}"} if token is None else {rule: f"{text} <[{token}]>"}


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False).replace("\x7f", r"\u007f") if literal else ""


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def _lark(rules: Mapping[str, str]) -> str:
    return "".join(f"{rule}: {body}\n" for rule, body in rules.items())
