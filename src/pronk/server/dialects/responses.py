"""OpenAI's Responses."""

from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import count
from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from pronk.api.chat import ChatOptions, Turn
from pronk.engine.results import Completion
from pronk.errors import OptionError
from pronk.server.catalog import Submitted, Target
from pronk.server.dialects.blocks import Block, Blocks, Entry, Step, as_messages
from pronk.server.dialects.bodies import Format, Generating, Items, Json, Part, StreamOptions, Values, effort_variables
from pronk.server.dialects.chat import TextPart, text_of
from pronk.server.dialects.exchange import Exchange, named_event, to_json
from pronk.server.dialects.history import History
from pronk.server.problems import Problem

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class Item(Part):
    harmless = frozenset({"id", "status", "phase", "parsed_arguments", "summary", "encrypted_content"})


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[TextPart]

    def append_to(self, entries: list[Entry]) -> None:
        if self.role == "assistant":
            entries.append(Block("text", text_of(self.content)))
        else:
            entries.append({"role": self.role, "content": text_of(self.content)})


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Items[TextPart] = Field([])

    def append_to(self, entries: list[Entry]) -> None:
        entries.append(Block("reasoning", text_of(self.content)))


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def append_to(self, entries: list[Entry]) -> None:
        entries.append(Block("call", self.arguments, self.call_id, self.name))


class CallOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[TextPart]

    def append_to(self, entries: list[Entry]) -> None:
        entries.append({"role": "tool", "tool_call_id": self.call_id, "content": text_of(self.output)})


class FunctionTool(Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class TextConfig(Part):
    format: Format | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningConfig(Part):
    harmless = frozenset({"summary", "generate_summary"})  # the reasoning itself is returned
    effort: str | None = None


class ResponsesBody(Generating):
    input: (
        str
        | Items[
            Annotated[
                Annotated[MessageItem, Tag("message")]
                | Annotated[ReasoningItem, Tag("reasoning")]
                | Annotated[CallItem, Tag("function_call")]
                | Annotated[CallOutputItem, Tag("function_call_output")],
                Discriminator(lambda item: str(item.get("type") or "message") if isinstance(item, dict) else "message"),
            ]
        ]
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    text: TextConfig | None = None
    tools: Items[FunctionTool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningConfig | None = None
    stream_options: StreamOptions | None = None
    include: Values[Literal["reasoning.encrypted_content"]] | None = None
    truncation: Literal["disabled"] | None = None
    background: Literal[False] | None = None
    top_logprobs: Literal[0] | None = None

    def exchange(self, target: Target, history: History | None = None) -> Exchange:
        return ResponsesExchange(self, target, history or History())


class ResponsesExchange(Exchange):
    def __init__(self, body: ResponsesBody, target: Target, history: History) -> None:
        self._body, self._history, self._numbers = body, history, count()
        self._entries = history.recall(body.previous_response_id) if body.previous_response_id else []
        for item in [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input:
            item.append_to(self._entries)
        self._settings = body.model_dump(include={"tools", "tool_choice", "instructions", "previous_response_id"})
        try:
            to_json(self._settings)  # the response repeats them
        except (ValueError, RecursionError) as error:
            raise OptionError(f"tools cannot be written as JSON: {error}", "tools") from None
        options: ChatOptions = {
            "tools": self._settings["tools"],
            "tool_choice": self._settings["tool_choice"],
            "parallel_tool_calls": body.parallel_tool_calls,
            "continue_final": False,
            "template_variables": effort_variables(body.reasoning.effort if body.reasoning else None),
            **body.options(target, body.max_output_tokens, body.text.format if body.text else None),
        }
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        self._turn = Turn(
            target.model.template, system + as_messages(self._entries), options, target.model.longest_sequence
        )
        super().__init__(target, [self._turn.request], body.stream, "resp_")

    def response(self, results: Sequence[Completion]) -> Json:
        return self._finished(results[0], Blocks.whole(self._turn.parser(), results[0]))

    async def events(self, handles: Sequence[Submitted]) -> AsyncIterator[str]:
        blocks, opened = Blocks(self._turn.parser()), self._response("in_progress")
        yield self._event("created", response=opened) + self._event("in_progress", response=opened)
        async for delta in handles[0]:
            for step, block, text in blocks.push(delta):
                yield "".join(self._step(step, block, text))
        # Even if it was cut off, which its status says: clients take any other last event for a failure.
        yield self._event("completed", response=self._finished((await self.collect(handles))[0], blocks.all))

    def failure(self, problem: Problem) -> str:
        error = {"code": "server_error", "message": problem.message}
        return self._event("failed", response=self._response("failed", error=error))

    def _step(self, step: Step, block: Block, text: str) -> Iterator[str]:
        is_call, stream = block.kind == "call", _STREAMS[block.kind]
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if step == "add":
            yield self._event(f"{stream}.delta", **place, delta=text, **scores)
        elif step == "open":
            item: Json = self._item(block) | {"status": "in_progress"} | ({} if is_call else {"content": []})
            yield self._event("output_item.added", output_index=block.index, item=item)
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block))
        else:
            whole = {"name": block.name, "arguments": block.text} if is_call else {"text": block.text}
            yield self._event(f"{stream}.done", **place, **whole, **scores)
            if not is_call:
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _event(self, name: str, /, **data: object) -> str:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **data)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}{self.id.removeprefix('resp')}{block.index}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "completed"}
        if block.kind == "call":
            return {
                **item,
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}

    def _finished(self, out: Completion, blocks: Sequence[Block]) -> Json:
        if self._body.store:
            self._history.keep(self.id, [*self._entries, *blocks])
        usage, tokenizer = self.usage([out]), self.target.model.tokenizer
        n_reasoning = sum(len(tokenizer.encode(block.text)) for block in blocks if block.kind == "reasoning")
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": min(n_reasoning, usage.generated)},
            "total_tokens": usage.prompt + usage.generated,
        }
        output = list(map(self._item, blocks))
        if out.finish_reason == "length":
            cause = {"reason": "max_output_tokens"}
            return self._response("incomplete", output=output, usage=counts, incomplete_details=cause)
        return self._response("completed", output=output, usage=counts)

    def _response(self, status: str, **content: object) -> Json:
        identity = {"id": self.id, "object": "response", "created_at": self.created, "model": self.target.name}
        settings = self._settings | {"parallel_tool_calls": self._body.parallel_tool_calls is not False}
        empty: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**identity, "status": status, **settings, **empty, **content}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
