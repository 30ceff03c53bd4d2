"""A conversation with tools, as a JSON object: its prompt in each syntax, and the call that is forced."""

import json

from jsonschema import Draft202012Validator
from referencing import Registry

from fuzz.common.mutate import mutate_json
from fuzz.common.text import follow, small_tokenizer
from pronk.api.chat import Turn
from pronk.text.chat import ChatTemplate

_SIGNS = ["", "<tool_call>", "[TOOL_CALLS][CALL_ID]", '<|start_header_id|>"parameters": ', "<function="]
_SIGNS.append("<tool_call><function=<parameter=")
_SHOWN = "{{ tools|tojson }}{% for m in messages %}{{ m.role + m.content }}{{ m.tool_calls }}{% endfor %}"
_TEMPLATES = [
    ChatTemplate(small_tokenizer(), sign + _SHOWN) if sign else ChatTemplate.resolve(small_tokenizer(), "gemma")
    for sign in _SIGNS
]
_WORDS = ["system", "tool", "assistant", "reasoning", "strict", "auto", "string", "null", "anyOf", "enum", "\x7f", ">"]
_WORDS += ["continue_final", "parallel_tool_calls", "template_variables", "<|im_end|>", "maxLength", "</parameter>"]


def seeds():
    properties = {"a": {"type": "string", "enum": ["x"]}, "b": {"type": "array", "maxItems": 1}}
    tool = {"name": "f", "parameters": {"type": "object", "properties": properties, "required": ["a"]}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "b"},
    ]
    request = {"messages": messages, "tools": [{"function": tool}], "tool_choice": "required"}
    yield from (bytes([number]) + json.dumps(request).encode() for number in range(len(_TEMPLATES)))


def mutate(data, random):
    return data[:1] + mutate_json(data[1:], random, _WORDS)


def run(data, folder):
    try:
        options = dict(json.loads(data[1:]))
    except (ValueError, TypeError, RecursionError):
        return
    turn = Turn(_TEMPLATES[data[0] % len(_TEMPLATES)], options.pop("messages", None), options)
    constraint = turn.request.options.get("constraint")
    if options.get("tool_choice") == "required" and (text := follow(constraint)) is not None:
        (parser := turn.parser()).push(text)
        parser.flush()
        assert parser.tool_calls and not parser.content
        for call in parser.tool_calls:
            functions = (tool.get("function", tool) for tool in options["tools"])
            schema = next(function for function in functions if function["name"] == call.name).get("parameters") or {}
            if Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema):
                Draft202012Validator(schema, registry=Registry()).validate(json.loads(call.arguments))
