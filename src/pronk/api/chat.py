"""Conversations: messages become a request, and its text becomes reasoning, an answer and tool calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

from pronk.api.jobs import read_stops
from pronk.engine.request import Options, Request
from pronk.engine.results import Completion, Delta
from pronk.errors import OptionError
from pronk.text import reply
from pronk.text.reply import ReplyParser, ToolCall
from pronk.text.tools import THINK_CLOSE

if TYPE_CHECKING:
    from pronk.engine.handle import Handle
    from pronk.text.chat import ChatTemplate

Objects: TypeAlias = Sequence[Mapping[str, Any]]

_OWN_VARIABLES = {"self", "messages", "tools", "continue_final", "token_limit"}


class ChatOptions(Options, total=False):
    tools: Objects | None  # as OpenAI's API describes them
    tool_choice: str | Mapping[str, Any] | None  # "auto", "none", "required", or {"name": ...}
    parallel_tool_calls: bool | None  # whether a required call may be followed by more
    continue_final: bool | None  # go on with the last message instead of answering it
    template_variables: Mapping[str, Any] | None  # such as enable_thinking


@dataclass
class Reply(Completion):
    """`text` is the answer alone, while `tokens` are all that the model wrote."""

    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the conversation's next message."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


class Turn:
    """One turn of a conversation: the request to submit, and the way to read each of its samples.

    Messages that are far longer than a context of `limit` tokens are refused without being encoded to their end.
    """

    def __init__(
        self, template: ChatTemplate | None, messages: str | Objects, options: ChatOptions, limit: int | None = None
    ) -> None:
        if template is None:
            cause = "the model has no chat template; load it with one: a file, llama2, chatml, gemma or alpaca"
            raise OptionError(cause, "messages")
        rest = options.copy()
        self._template, self._tools = template, rest.pop("tools", None)
        choice, parallel = rest.pop("tool_choice", None) or "auto", rest.pop("parallel_tool_calls", None)
        if choice == "none":
            self._tools = None
        variables = rest.pop("template_variables", None) or {}
        if not isinstance(variables, Mapping) or any(type(k) is not str or k in _OWN_VARIABLES for k in variables):
            cause = "template_variables must map names, other than messages and tools, to values"
            raise OptionError(cause, "template_variables")
        self._prompt = template.encode(
            [{"role": "user", "content": messages}] if isinstance(messages, str) else messages,
            tools=self._tools,
            continue_final=bool(rest.pop("continue_final", None)),
            token_limit=limit,
            **variables,
        )
        self._answer = rest.get("constraint")
        if self._answer is not None and template.opens_thinking(self._prompt):  # or it would bind the reasoning
            self._prompt += template.tokenizer.encode_parts(template.tokenizer.split(f"{THINK_CLOSE}\n\n"))
        if self._tools or choice not in ("auto", "none"):
            from pronk.api.tool_calls import constrain_calls

            rest["constraint"] = constrain_calls(template, self._prompt, self._tools, choice, parallel, self._answer)
        if template.stops:
            rest["stop"] = [*read_stops(rest.get("stop") or ()), *template.stops]
        self.request = Request(self._prompt, rest, show_special=self.parser().shown_ids(template.tokenizer))

    def parser(self) -> ReplyParser:
        return self._template.reply_parser(self._prompt, self._tools)

    def reply(self, completion: Completion, parser: ReplyParser | None = None) -> Reply:
        """Pass the `parser` that has read the whole text already, if one has, so that the calls keep their ids."""
        if parser is None:
            parse_delta(parser := self.parser(), completion)
        calls = parser.tool_calls
        values = {each.name: getattr(completion, each.name) for each in fields(completion)}
        values |= {"text": parser.content, "constraint": None if calls else self._answer}
        return Reply(**values, reasoning=parser.reasoning, tool_calls=calls)


def parse_delta(parser: ReplyParser, delta: Delta | Completion) -> list[reply.Delta]:
    parts = parser.push(delta.text)
    return parts + parser.flush() if delta.finish_reason else parts


class ChatStream:
    """Iterate it, with `for` or `async for`, for `Reasoning`, `Content`, `CallStart` and `CallArguments` pieces.

    Dropping it, or leaving its `with` block, cancels what is unfinished.
    """

    def __init__(self, turn: Turn, handle: Handle) -> None:
        self._turn, self._handle = turn, handle
        self._streamed: ReplyParser | None = None

    def __iter__(self) -> Iterator[reply.Delta]:
        parser = self._turn.parser()
        for delta in self._handle:
            yield from parse_delta(parser, delta)
        self._streamed = parser

    async def __aiter__(self) -> AsyncIterator[reply.Delta]:
        parser = self._turn.parser()
        async for delta in self._handle:
            for part in parse_delta(parser, delta):
                yield part
        self._streamed = parser

    def result(self) -> Reply:
        """The whole reply. Waits for it, if need be."""
        return self._turn.reply(self._handle.results()[0], self._streamed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._handle.cancel()


class ChatMethods(ABC):
    """The part of `Model` that converses."""

    template: ChatTemplate | None
    context: int

    @abstractmethod
    def submit(self, request: Request) -> Handle: ...

    def chat(self, messages: str | Objects, **options: Unpack[ChatOptions]) -> Reply:
        """Answer OpenAI-style messages, or one user message given as text."""
        with self.stream_chat(messages, **options) as stream:
            return stream.result()

    def stream_chat(self, messages: str | Objects, **options: Unpack[ChatOptions]) -> ChatStream:
        """`chat`, piece by piece."""
        turn = Turn(self.template, messages, options, self.context)
        return ChatStream(turn, self.submit(turn.request))

    async def achat(self, messages: str | Objects, **options: Unpack[ChatOptions]) -> Reply:
        """`chat`, without blocking the event loop."""
        with await self.astream_chat(messages, **options) as stream:
            async for _ in stream:
                pass
            return stream.result()

    async def astream_chat(self, messages: str | Objects, **options: Unpack[ChatOptions]) -> ChatStream:
        """`stream_chat`, with the template rendered and any grammar compiled off the event loop."""
        import asyncio

        return await asyncio.to_thread(self.stream_chat, messages, **options)
