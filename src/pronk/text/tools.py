"""How each family of models writes a tool call, and a grammar that forces one."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pronk.errors import OptionError
from pronk.text.messages import Message, Tool, read_tools
from pronk.text.tokenizer import Tokenizer

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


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
FUNCTIONARY = ToolSyntax("<function=", "</function>", name_end=">")

# The first row whose signs are all in the template decides. None: arguments that are not JSON.
_SIGNS = (
    (("<parameter=",), None),
    (("<arg_key>",), None),
    (("<tool_call>",), HERMES),
    (("[TOOL_CALLS]", "[CALL_ID]"), MISTRAL_IDS),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL),
    (("[TOOL_CALLS]",), MISTRAL_LIST),
    (("<function=",), FUNCTIONARY),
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


def call_grammar(
    syntax: ToolSyntax,
    tokenizer: Tokenizer,
    tools: Sequence[Mapping[str, Any]],
    *,
    name: str | None = None,
    parallel: bool = False,
    thinking: bool = False,
) -> str:
    """A Lark grammar for a reply that calls a tool, or the tool `name`, with arguments that fit its schema.

    `parallel` allows several calls. `thinking` says that the prompt has opened a think tag, which must close first.
    """
    functions = [tool["function"] for tool in read_tools(tools) if name in (None, tool["function"]["name"])]
    if not functions:
        lack = "there are no tools" if name is None else f"no tool is named {name!r}"
        raise OptionError(f"tool_choice requires a call, but {lack}", "tool_choice")

    def text(literal: str) -> str:
        return json.dumps(literal, ensure_ascii=False) if literal else ""

    def marker(spelling: str) -> str:
        token = tokenizer.specials.ids.get(spelling)
        return text(spelling) if token is None else f"<[{token}]>"

    rules = {"call": " | ".join(f"call_{index}" for index in range(len(functions)))}
    for index, function in enumerate(functions):
        if syntax.name_end:
            identity = f"{marker(syntax.id_opening)} /[a-zA-Z0-9]{{9}}/" if syntax.id_opening else ""
            rules[f"call_{index}"] = f"{text(function['name'])} {identity} {marker(syntax.name_end)} arguments_{index}"
        else:
            head = f'{{"name": {text(function["name"])}, "{syntax.arguments_key}": '
            rules[f"call_{index}"] = f'{text(head)} arguments_{index} "}}"'
        rules[f"arguments_{index}"] = f"%json {json.dumps(_arguments_schema(function))}"

    several, padding = parallel and syntax.parallel, text(syntax.padding)
    if syntax.listed:
        more = '(", " call)*' if several else ""
        calls = f'{marker(syntax.opening)} " "? "[" call {more} "]"'
    else:
        opening = "" if syntax.bare else marker(syntax.opening)
        rules["block"] = f"{opening} {padding} call {padding} {marker(syntax.closing)}"
        calls = f"block ({padding} block)*" if several else "block"
    if thinking:
        calls = rf"thoughts /\n{{0,2}}/ {calls}"
        if THINK_CLOSE in tokenizer.specials.ids:
            rules["thoughts"] = f"/(?s:.*)/ {marker(THINK_CLOSE)}"
        else:
            rules["thoughts[lazy]"] = f"/(?s:.*)/ {text(THINK_CLOSE)}"
    return "".join(f"{rule}: {body}\n" for rule, body in {"start": calls, **rules}.items())


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = function.get("parameters") or {"additionalProperties": False}
    # One fixed spacing, that of the templates' `tojson`: given the choice, a model can write white space for ever.
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return {"type": "object", **schema, "x-guidance": spacing}
