"""OpenAI's chat completions."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import ConfigDict, Field

from pronk.api.chat import ChatOptions, Turn, parse_delta
from pronk.engine.results import Completion, Delta
from pronk.errors import OptionError
from pronk.server.catalog import Submitted, Target
from pronk.server.dialects.bodies import (
    Format,
    Items,
    Json,
    Part,
    Samples,
    StreamOptions,
    TopCount,
    Values,
    effort_variables,
)
from pronk.server.dialects.exchange import Exchange, event
from pronk.server.dialects.llama_cpp import LlamaCppSampling
from pronk.server.dialects.logprobs import chat_logprobs
from pronk.text import reply


class TextPart(Part):
    harmless = frozenset({"cache_control", "citations", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


def text_of(content: str | Sequence[TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class Message(Part):
    """Other fields, such as `tool_calls` and `reasoning_content`, go to the chat template."""

    model_config = ConfigDict(extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] = ""
    audio: None = None
    function_call: None = None


class Tool(Part):
    harmless = frozenset({"cache_control"})
    type: Literal["function"] = "function"
    function: Json


class ChatBody(LlamaCppSampling):
    harmless = LlamaCppSampling.harmless | {"store", "prediction", "response_fields"}
    messages: Items[Message] = Field(min_length=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: Samples = 1
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    response_format: Format | None = None
    tools: Items[Tool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool | None = None
    stream_options: StreamOptions | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field({}, description="Variables for the chat template, such as enable_thinking")
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: Values[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None

    def exchange(self, target: Target) -> Exchange:
        return ChatExchange(self, target)


class ChatExchange(Exchange):
    def __init__(self, body: ChatBody, target: Target) -> None:
        if body.top_logprobs and not body.logprobs:
            raise OptionError("top_logprobs needs logprobs to be true", "top_logprobs")
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        opening = {} if body.add_generation_prompt is None else {"add_generation_prompt": body.add_generation_prompt}
        options: ChatOptions = {
            "tools": [tool.function for tool in body.tools],
            "tool_choice": body.tool_choice if isinstance(body.tool_choice, str) else body.tool_choice.function,
            "parallel_tool_calls": body.parallel_tool_calls,
            "continue_final": body.continue_final_message,
            "template_variables": effort_variables(body.reasoning_effort) | opening | body.chat_template_kwargs,
            **body.options(target, max_tokens, body.response_format),
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
        }
        messages = [{**dict(message), "content": text_of(message.content)} for message in body.messages]
        self._turn = Turn(target.model.template, messages, options, target.model.longest_sequence)
        self._stream_options = body.stream_options
        super().__init__(target, [replace(self._turn.request, n=body.n)], body.stream, "chatcmpl-")

    def response(self, results: Sequence[Completion]) -> Json:
        choices = []
        for index, out in enumerate(map(self._turn.reply, results)):
            message = {**out.message, "content": out.text or (None if out.tool_calls else ""), "refusal": None}
            choices.append({"index": index, "message": message, **self._ending(out, bool(out.tool_calls))})
        return self.envelope("chat.completion", choices=choices, usage=self.usage(results).for_openai())

    async def events(self, handles: Sequence[Submitted]) -> AsyncIterator[str]:
        def chunk(index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> str:
            choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
            return event(self.envelope("chat.completion.chunk", choices=[choice]))

        parsers, started = [self._turn.parser() for _ in range(self.requests[0].n)], set()
        async for delta in handles[0]:
            index, parser = delta.index, parsers[delta.index]
            if index not in started:
                started.add(index)
                yield chunk(index, {"role": "assistant"})
            for part in parse_delta(parser, delta):
                yield chunk(index, _as_delta(part))
            if delta.finish_reason or delta.logprobs:
                yield chunk(index, {}, **self._ending(delta, bool(delta.finish_reason and parser.tool_calls)))
        yield await self.last_events(handles, "chat.completion.chunk", self._stream_options)

    def _ending(self, out: Completion | Delta, has_calls: bool) -> Json:
        scores = out.logprobs and out.logprobs[: len(out.tokens)]  # without the token that ended the reply
        return {
            "logprobs": None if scores is None else chat_logprobs(self.target.model.tokenizer, scores),
            "finish_reason": "tool_calls" if has_calls and out.finish_reason == "stop" else out.finish_reason,
        }


def _as_delta(part: reply.Delta) -> Json:
    match part:
        case reply.Content(text):
            return {"content": text}
        case reply.Reasoning(text):
            return {"reasoning_content": text}
        case reply.CallStart(index, id_, name):
            function = {"name": name, "arguments": ""}
            return {"tool_calls": [{"index": index, "id": id_, "type": "function", "function": function}]}
        case reply.CallArguments(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
