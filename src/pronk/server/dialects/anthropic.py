"""Anthropic's messages, and their token count."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from pronk.api.chat import ChatOptions, Turn
from pronk.api.jobs import read_stops
from pronk.engine.results import Completion
from pronk.server.catalog import Submitted, Target
from pronk.server.dialects.blocks import Block, Blocks, Entry, as_messages
from pronk.server.dialects.bodies import Format, Generating, Items, Json, Part, Values, effort_variables
from pronk.server.dialects.chat import TextPart, text_of
from pronk.server.dialects.exchange import Exchange, Usage, named_event, to_json
from pronk.server.problems import Problem

T = TypeVar("T")


class ThinkingBlock(Part):
    harmless = frozenset({"signature"})
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Part):
    harmless = frozenset({"cache_control", "caller"})
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Part):
    harmless = frozenset({"cache_control"})
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[TextPart] = ""
    is_error: bool = False


class AssistantMessage(Part):
    role: Literal["assistant"]
    content: str | Items[Annotated[TextPart | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]]

    def append_to(self, entries: list[Entry]) -> None:
        for block in _blocks(self.content):
            if isinstance(block, ToolUseBlock):
                entries.append(Block("call", json.dumps(block.input), block.id, block.name))
            elif isinstance(block, ThinkingBlock):
                entries.append(Block("reasoning", block.thinking))
            else:
                entries.append(Block("text", block.text))


class UserMessage(Part):
    role: Literal["user", "system"]
    content: str | Items[Annotated[TextPart | ToolResultBlock, Field(discriminator="type")]]

    def append_to(self, entries: list[Entry]) -> None:
        for block in _blocks(self.content):
            if isinstance(block, ToolResultBlock):
                content = "Error: " * block.is_error + text_of(block.content)
                entries.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
            elif entries and isinstance(last := entries[-1], dict) and last["role"] == self.role:
                last["content"].append({"text": block.text})
            else:
                entries.append({"role": self.role, "content": [{"text": block.text}]})


def _blocks(content: str | list[T]) -> Sequence[T | TextPart]:
    return [TextPart(type="text", text=content)] if isinstance(content, str) else content


class AnthropicTool(Part):
    harmless = frozenset({"cache_control", "eager_input_streaming"})
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json = Field(serialization_alias="parameters")
    input_examples: Items[Json] | None = None
    strict: bool | None = None


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, description="Given to the chat template as thinking_budget")
    display: Literal["summarized", "omitted"] | None = None


class OutputConfig(Part):
    effort: str | None = None
    format: Format | None = None


class KeepThinking(Part):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Part):
    """Only edits that change nothing."""

    edits: Items[KeepThinking] = Field([])


class CountBody(Generating):
    harmless = Generating.harmless | {"inference_geo", "speed"}
    messages: Items[Annotated[UserMessage | AssistantMessage, Field(discriminator="role")]] = Field(min_length=1)
    system: str | Items[TextPart] = ""
    stop_sequences: Values[str] | None = None
    tools: Items[AnthropicTool] = Field([])
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    context_management: ContextManagement | None = None

    def answer(self, target: Target) -> Json:
        return {"input_tokens": len(self.turn(target).request.prompt)}

    def turn(self, target: Target, max_tokens: int | None = None, limit: int | None = None) -> Turn:
        entries: list[Entry] = []
        if self.system:
            UserMessage(role="system", content=text_of(self.system)).append_to(entries)
        for message in self.messages:
            message.append_to(entries)
        choice, output = self.tool_choice or ToolChoice(), self.output_config or OutputConfig()
        variables = effort_variables(output.effort)
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
            variables |= {"thinking_budget": self.thinking.budget_tokens} if self.thinking.budget_tokens else {}
        options: ChatOptions = {
            "tools": [tool.model_dump(by_alias=True) for tool in self.tools],
            "tool_choice": {"name": choice.name} if choice.type == "tool" else choice.type.replace("any", "required"),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
            "continue_final": bool(entries) and isinstance(entries[-1], Block),
            "template_variables": variables,
            **self.options(target, max_tokens, output.format),
            "stop": [*(self.stop_sequences or ()), *read_stops(self.stop or ())],
        }
        return Turn(target.model.template, as_messages(entries), options, limit)


class MessagesBody(CountBody):
    max_tokens: int
    thread: Json | None = Field(None, description="Refused")

    def exchange(self, target: Target) -> Exchange:
        if self.thread is not None:  # at this code, the client's tool runner goes on without threads
            cause = "thread is not supported; send the whole conversation"
            raise Problem(400, cause, "thread", "thread_unsupported_request")
        return MessagesExchange(self, target)


class MessagesExchange(Exchange):
    def __init__(self, body: MessagesBody, target: Target) -> None:
        self._turn = body.turn(target, body.max_tokens, target.model.longest_sequence)
        self._stops = body.stop_sequences or ()
        self._shows_thinking = not (body.thinking and body.thinking.display == "omitted")
        super().__init__(target, [self._turn.request], body.stream, "msg_")

    def response(self, results: Sequence[Completion]) -> Json:
        blocks = Blocks.whole(self._turn.parser(), results[0])
        content = [self._content(block, block.text) for block in blocks]
        return self._message(content, self.usage(results)) | self._ending(results[0], blocks)

    async def events(self, handles: Sequence[Submitted]) -> AsyncIterator[str]:
        handle, blocks, started = handles[0], Blocks(self._turn.parser()), False
        async for delta in handle:
            if not started:
                started, usage = True, Usage(len(handle.prompt), handle.n_cached_tokens, 0)
                yield named_event("message_start", message=self._message([], usage))
            for step, block, text in blocks.push(delta):
                if step == "open":
                    yield named_event("content_block_start", index=block.index, content_block=self._content(block, ""))
                elif change := self._change(block, text, closing=step == "close"):
                    yield named_event("content_block_delta", index=block.index, delta=change)
                if step == "close":
                    yield named_event("content_block_stop", index=block.index)
        results = await self.collect(handles)
        usage = self.usage(results)
        yield named_event("message_delta", delta=self._ending(results[0], blocks.all), usage=_counts(usage))
        yield named_event("message_stop")

    def failure(self, problem: Problem) -> str:
        return named_event("error", **problem.for_anthropic())

    def _message(self, content: list[Json], usage: Usage) -> Json:
        identity = {"id": self.id, "type": "message", "role": "assistant", "model": self.target.name}
        return {**identity, "content": content, "stop_reason": None, "stop_sequence": None, "usage": _counts(usage)}

    def _content(self, block: Block, text: str) -> Json:
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _as_object(text)}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": text * self._shows_thinking, "signature": ""}
        return {"type": "text", "text": text}

    def _change(self, block: Block, text: str, closing: bool) -> Json | None:
        if block.kind == "call":  # sent whole, because the client raises on JSON that a model got wrong
            return {"type": "input_json_delta", "partial_json": to_json(_as_object(block.text))} if closing else None
        if block.kind == "reasoning":
            return {"type": "thinking_delta", "thinking": text} if text and self._shows_thinking else None
        return {"type": "text_delta", "text": text} if text else None

    def _ending(self, out: Completion, blocks: Sequence[Block]) -> Json:
        if out.stop in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": out.stop}
        reason = "tool_use" if any(block.kind == "call" for block in blocks) else "end_turn"
        return {"stop_reason": "max_tokens" if out.finish_reason == "length" else reason, "stop_sequence": None}


def _counts(usage: Usage) -> Json:
    cache = {"cache_read_input_tokens": usage.cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": usage.prompt - usage.cached, "output_tokens": usage.generated, **cache}


def _as_object(arguments: str) -> Json:
    """Empty if the model wrote no JSON object, as this dialect has no way to pass that on."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(arguments), dict) and to_json(value):  # which refuses NaN
            return value
    return {}
