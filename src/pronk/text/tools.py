"""How each family of models writes a tool call, and how its template must be shown calls and results."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from pronk.text.messages import Message, Tool

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"


@dataclass(frozen=True)
class ToolSyntax:
    """A call is `opening`, a JSON object with a name and arguments, and `closing`, unless a field says otherwise."""

    opening: str
    closing: str = ""
    padding: str = ""  # inside the two markers, and between calls
    arguments_key: str = "arguments"
    listed: bool = False  # one opening for a JSON list of calls
    bare: bool = False  # a reply may start with the object, without the opening
    name_end: str = ""  # the name stands before this marker, and only the arguments are JSON
    id_opening: str = ""  # an id stands between this marker and `name_end`
    tagged: bool = False  # the name and each argument may stand in tags instead, where text has no quotes
    short_ids: bool = False  # the template wants ids of nine letters and digits
    parallel: bool = True

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opening, self.closing, self.name_end, self.id_opening) if marker]


HERMES = ToolSyntax("<tool_call>", "</tool_call>", padding="\n")
LLAMA3 = ToolSyntax("<|python_tag|>", arguments_key="parameters", bare=True, parallel=False)
MISTRAL_LIST = ToolSyntax("[TOOL_CALLS]", listed=True, short_ids=True)
MISTRAL_IDS = ToolSyntax("[TOOL_CALLS]", name_end="[ARGS]", id_opening="[CALL_ID]", short_ids=True)
MISTRAL = ToolSyntax("[TOOL_CALLS]", name_end="[ARGS]", short_ids=True)
FUNCTIONARY = ToolSyntax(FUNCTION_OPEN, FUNCTION_CLOSE, name_end=">")
QWEN_CODER = replace(HERMES, tagged=True)

# The first row whose signs are all in the template decides. None: a syntax that only looks like a later one.
_SIGNS = (
    (("<tool_call>", FUNCTION_OPEN, PARAMETER_OPEN), QWEN_CODER),
    ((PARAMETER_OPEN,), None),
    (("<invoke name=",), None),
    (("<tool_calls>[",), None),
    (("<arg_key>",), None),
    (("<tool_call>",), HERMES),
    (("[TOOL_CALLS]", "[CALL_ID]"), MISTRAL_IDS),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL),
    (("[TOOL_CALLS]",), MISTRAL_LIST),
    ((FUNCTION_OPEN,), FUNCTIONARY),
    (("<|start_header_id|>", '"parameters": '), LLAMA3),
)

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, reply with its name and arguments as JSON between tool_call tags:
<tool_call>
{{"name": "function name", "arguments": {{"argument name": "value"}}}}
</tool_call>
If no function is needed, just answer."""


def detect_syntax(template: str) -> ToolSyntax | None:
    return next((syntax for signs, syntax in _SIGNS if all(sign in template for sign in signs)), None)


def json_types(schema: Any) -> set[str]:
    """The types that a schema allows. Empty if it does not plainly say."""
    if not isinstance(schema, dict):
        return set()
    if "type" in schema:
        return set(map(str, schema["type"] if isinstance(schema["type"], list) else [schema["type"]]))
    branches = schema.get("anyOf") or schema.get("oneOf")
    types = list(map(json_types, branches)) if isinstance(branches, list) else []
    return set().union(*types) if all(types) else set()


def describe_tools(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """For templates that know no tools: teach the Hermes syntax in the system prompt."""
    text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def inline_tool_history(messages: list[Message]) -> list[Message]:
    """For templates that cannot show calls: write them and their results into ordinary turns, in Hermes style."""
    turns: list[Message] = []
    after_result = False
    for message in messages:
        turn, is_result = dict(message), message["role"] == "tool"
        if is_result:
            turn = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.pop("tool_calls", ())]
        blocks = [turn["content"], *(f"{HERMES.opening}\n{call}\n{HERMES.closing}" for call in calls)]
        turn["content"] = "\n".join(filter(None, blocks))
        if after_result and turn["role"] == "user":  # many templates insist that roles alternate
            turns[-1]["content"] += "\n" + turn["content"]
        else:
            turns.append(turn)
        after_result = is_result
    return turns


def with_single_calls(messages: list[Message]) -> list[Message]:
    """For templates that refuse several calls in a turn: each call gets a turn, just before its result."""
    turns: list[Message] = []
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] != "tool":
            waiting = message.get("tool_calls", [])[:]
        elif waiting:
            identity = message.get("tool_call_id")
            call = waiting.pop(next((n for n, each in enumerate(waiting) if each.get("id") == identity), 0))
            if "tool_calls" in turns[-1]:
                turns[-1] = {**turns[-1], "tool_calls": [call]}
            else:
                turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
        turns.append(message)
    return turns


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Replace call ids that are not nine letters and digits, the same way in a call and in its result."""

    def shortened(entry: dict[str, Any], key: str) -> dict[str, Any]:
        given = str(entry.get(key, ""))
        if len(given) == 9 and given.isalnum():
            return entry
        return {**entry, key: hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}

    messages = [shortened(m, "tool_call_id") if m["role"] == "tool" else m for m in messages]
    return [
        {**m, "tool_calls": [shortened(call, "id") for call in m["tool_calls"]]} if "tool_calls" in m else m
        for m in messages
    ]
