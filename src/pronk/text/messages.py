"""OpenAI-style messages and tools, checked and put in the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pronk.errors import OptionError, UnsupportedError

Message = dict[str, Any]
Tool = dict[str, Any]


def read_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies in which content is a string, arguments are objects, and fields that are null are absent."""
    if not isinstance(messages, list | tuple) or not messages:
        raise OptionError("messages must be a list of at least one message", "messages")
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _read_message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise OptionError(f"{where} must be an object with a role", "messages")
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    message["content"] = _read_content(message.get("content", ""), where)
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise OptionError(f"{where}.tool_calls must be a list", "messages")
        message["tool_calls"] = [_read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    # Templates and clients know earlier reasoning by three names.
    if names := [name for name in ("reasoning_content", "thinking", "reasoning") if name in message]:
        message = {"thinking": message[names[0]], **message, "reasoning_content": message[names[0]]}
    return message


def _read_content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        raise OptionError(f"{where}.content must be text or a list of text parts", "messages")
    for part in content:
        if part.get("type", "text") != "text":
            raise UnsupportedError(f"{where}.content has a part of type {part['type']!r}: only text is supported")
        if not isinstance(part.get("text"), str):
            raise OptionError(f"{where}.content has a part without text", "messages")
    return "\n".join(part["text"] for part in content)


def _function(entry: object, where: str, option: str) -> Mapping[str, Any]:
    """The function in `{"type": "function", "function": {...}}`, or the same given bare."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise OptionError(f"{where} must be a function with a name", option)
    return function


def _read_call(call: Any, where: str) -> dict[str, Any]:
    function = _function(call, where, "messages")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # the model's own broken call must not end the conversation
            arguments = json.loads(arguments)
    arguments = _plain_json(arguments, f"the arguments of {where}", "messages")
    identity = {"id": str(call["id"])} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _plain_json(value: Any, what: str, option: str) -> Any:
    """A copy that any later step can write out."""
    try:
        return json.loads(json.dumps(value, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{what} must be JSON: {error}", option) from None


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def read_tools(tools: Sequence[Mapping[str, Any]] | None) -> list[Tool]:
    """Each tool as `{"type": "function", "function": {...}}`."""
    if not isinstance(tools, list | tuple | None):
        raise OptionError("tools must be a list", "tools")
    functions: dict[str, Tool] = {}
    for index, tool in enumerate(tools or ()):
        given = _function(tool, f"tools[{index}]", "tools")
        function = {key: value for key, value in given.items() if value is not None and key != "type"}
        function = _plain_json(function, f"tools[{index}]", "tools")
        if not isinstance(function.get("parameters", {}), Mapping):
            raise OptionError(f"tools[{index}].parameters must be a JSON schema", "tools")
        if functions.setdefault(function["name"], function) is not function:
            raise OptionError(f"two tools are named {function['name']!r}", "tools")
    return [{"type": "function", "function": function} for function in functions.values()]


def join_systems(messages: list[Message]) -> list[Message]:
    """For templates that know only an opening system message: it takes the text of them all."""
    content = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    return [{"role": "system", "content": content}, *(message for message in messages if message["role"] != "system")]


def merge_system(messages: list[Message]) -> list[Message]:
    """For templates that know no system role: the system prompt opens the first user message."""
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def with_string_arguments(messages: list[Message]) -> list[Message]:
    """For the few templates that paste arguments in rather than apply `tojson`."""

    def encoded(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    return [{**m, "tool_calls": list(map(encoded, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]
