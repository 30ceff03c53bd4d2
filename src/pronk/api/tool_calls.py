"""The constraint that a request's tools and its `tool_choice` come to."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pronk.engine.constraints import Constraint, Grammar
from pronk.errors import OptionError
from pronk.text.chat import ChatTemplate, Objects
from pronk.text.messages import read_tools
from pronk.text.tools import THINK_CLOSE, THINK_OPEN, call_grammar


def constrain_calls(
    template: ChatTemplate,
    prompt: Sequence[int],
    tools: Objects | None,
    choice: str | Mapping[str, Any],
    parallel: bool | None,
    answer: Constraint | None,
) -> Constraint | None:
    """`answer` binds a reply that calls no tool. None leaves the model free."""
    tools = tools or []
    if choice != "auto":
        name = None if choice == "required" else _named(choice)
        return Grammar(template.call_grammar(prompt, tools, name=name, parallel=bool(parallel)))
    if isinstance(answer, Constraint):
        calls = template.call_grammar(prompt, tools, parallel=bool(parallel))
        return Grammar(f"start: calls | answer\nanswer: %lark {{\n{answer.to_lark()}\n}}\n{_renamed(calls)}")
    if answer is None and (parallel is False or any(tool["function"].get("strict") for tool in read_tools(tools))):
        return Grammar(_prose_or_calls(template, tools, parallel is not False))
    return answer


def _named(choice: object) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        cause = f'tool_choice must be auto, none, required or {{"name": ...}}, not {reprlib.repr(choice)}'
        raise OptionError(cause, "tool_choice")
    return name


def _renamed(grammar: str) -> str:
    return "calls" + grammar.removeprefix("start")


def _prose_or_calls(template: ChatTemplate, tools: Objects, parallel: bool) -> str:
    """Any text, in which the marker that opens a call must be followed by a call that fits its schema."""
    syntax, special = template.tool_syntax, template.tokenizer.specials.ids
    calls = _renamed(
        call_grammar(replace(syntax, opening=""), template.tokenizer, tools, parallel=syntax.listed and parallel)
    )
    tags = " | ".join(f"<[{special[tag]}]>" for tag in (THINK_OPEN, THINK_CLOSE) if tag in special)
    start = "opening calls (opening calls)* TEXT" if parallel and syntax.parallel else "opening calls"
    if syntax.opening in special:
        opening = f"opening: TEXT <[{special[syntax.opening]}]>"
    else:
        opening = f"opening[lazy]: TEXT {json.dumps(syntax.opening)}"
    thoughts = f"(TEXT ({tags}))*" if tags else ""
    bare = "| calls" if syntax.bare else ""
    text = r"/(\s*[^{\s](?s:.*))?/" if syntax.bare else "/(?s:.*)/"
    return f"start: {thoughts} (TEXT | {start} {bare})\nTEXT: {text}\n{opening}\n{calls}"
