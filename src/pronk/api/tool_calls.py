"""The constraint that a request's tools and its `tool_choice` come to."""

import reprlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pronk.engine.constraints import Constraint, Grammar
from pronk.errors import OptionError
from pronk.text.call_grammars import call_grammar, prose_or_call_grammar
from pronk.text.chat import ChatTemplate, Objects
from pronk.text.messages import read_tools


def constrain_calls(
    template: ChatTemplate,
    prompt: Sequence[int],
    tools: Objects | None,
    choice: str | Mapping[str, Any],
    parallel: bool | None,
    answer: Constraint | None,
) -> Constraint | None:
    """`answer` binds a reply that calls no tool. None leaves the model free."""
    syntax, tokenizer, tools = template.tool_syntax, template.tokenizer, tools or []
    calls = partial(
        call_grammar, syntax, tokenizer, tools, parallel=bool(parallel), thinking=template.opens_thinking(prompt)
    )
    if choice != "auto":
        return Grammar(calls(name=None if choice == "required" else _named(choice)))
    if isinstance(answer, Constraint):
        return Grammar(f"start: calls | answer\nanswer: %lark {{\n{answer.to_lark()}\n}}\n{calls(start='calls')}")
    if answer is None and (parallel is False or any(tool["function"].get("strict") for tool in read_tools(tools))):
        return Grammar(prose_or_call_grammar(syntax, tokenizer, tools, parallel=parallel is not False))
    return answer


def _named(choice: object) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        cause = f'tool_choice must be auto, none, required or {{"name": ...}}, not {reprlib.repr(choice)}'
        raise OptionError(cause, "tool_choice")
    return name
