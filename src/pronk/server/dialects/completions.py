"""OpenAI's text completions, and the variant that Continue uses to fill in the middle."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

from pydantic import Field

from pronk.api.infill import infill_request
from pronk.api.jobs import encode_prompt
from pronk.engine.request import Options, Prompt, Request
from pronk.engine.results import Completion
from pronk.errors import OptionError, UnsupportedError
from pronk.server.catalog import Servable, Submitted, Target
from pronk.server.dialects.bodies import (
    MAX_SEQUENCES,
    Format,
    Generating,
    Json,
    Samples,
    StreamOptions,
    TopCount,
    Values,
)
from pronk.server.dialects.exchange import Exchange, event
from pronk.server.dialects.logprobs import TextWriter
from pronk.text.tokenizer import Tokenizer

Prompts: TypeAlias = str | Values[int] | Values[str] | Values[Values[int]]


def each_prompt(given: Prompts, field: str) -> Sequence[Prompt]:
    if given == []:
        raise OptionError(f"{field} is an empty list", field)
    return cast(Sequence[Prompt], [given] if isinstance(given, str) or isinstance(given[0], int) else given)


def prompt_ids(tokenizer: Tokenizer, prompt: Prompt, limit: int | None) -> list[int]:
    try:
        return encode_prompt(tokenizer, prompt, limit) if isinstance(prompt, str) else list(prompt)
    except OptionError as error:
        raise type(error)(str(error), "prompt") from None


class CompletionBody(Generating):
    prompt: Prompts
    suffix: str | None = Field(None, description="Fill in the middle between the prompt and this")
    max_tokens: int | None = None
    n: Samples = 1
    best_of: int | None = Field(None, description="Must equal n")
    echo: bool = False
    logprobs: TopCount | None = None
    response_format: Format | None = None
    stream_options: StreamOptions | None = None

    def exchange(self, target: Target) -> Exchange:
        return CompletionExchange(self, target)


class CompletionExchange(Exchange):
    def __init__(self, body: CompletionBody, target: Target) -> None:
        self._body, given = body, each_prompt(body.prompt, "prompt")
        if body.best_of not in (None, body.n):
            raise OptionError("best_of is supported only where it equals n", "best_of")
        if len(given) * body.n > MAX_SEQUENCES:
            raise OptionError(f"the number of prompts times n must be at most {MAX_SEQUENCES}", "prompt")
        options = body.options(target, body.max_tokens, body.response_format)
        options |= {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
        requests = [replace(self._request(target.model, prompt, options), n=body.n) for prompt in given]
        super().__init__(target, requests, body.stream, "cmpl-")
        self._given = given

    def _request(self, model: Servable, prompt: Prompt, options: Options) -> Request:
        if (suffix := self._body.suffix) is not None:
            if self._body.echo or not isinstance(prompt, str):
                raise OptionError("suffix needs a prompt that is text, and no echo", "suffix")
            try:
                return infill_request(model.tokenizer, model.longest_sequence, prompt, suffix, options)
            except UnsupportedError as error:
                if suffix:  # with nothing after the gap, any model can fill it
                    raise OptionError(str(error), "suffix") from None
        return Request(prompt_ids(model.tokenizer, prompt, model.longest_sequence), options)

    def response(self, results: Sequence[Completion]) -> Json:
        choices = [
            self._choice(index, self._writer(index // self._body.n).write(out, out.prompt_logprobs), out.finish_reason)
            for index, out in enumerate(results)
        ]
        return self.envelope("text_completion", choices=choices, usage=self.usage(results).for_openai())

    async def events(self, handles: Sequence[Submitted]) -> AsyncIterator[str]:
        body = self._body
        for number, handle in enumerate(handles):
            if body.echo and body.logprobs is not None and body.n > 1:
                await handle.aresults()  # only the first sample is sure to come after the prompt's scores
            writers = [self._writer(number) for _ in range(body.n)]
            async for delta in handle:
                written = writers[delta.index].write(delta, handle.prompt_logprobs)
                if written["text"] or delta.finish_reason or delta.logprobs:
                    choice = self._choice(number * body.n + delta.index, written, delta.finish_reason)
                    yield event(self.envelope("text_completion", choices=[choice]))
        yield await self.last_events(handles, "text_completion", body.stream_options)

    def _writer(self, number: int) -> TextWriter:
        tokenizer, given, echo = self.target.model.tokenizer, self._given[number], None
        if self._body.echo:
            echo = given if isinstance(given, str) else tokenizer.decode(given, special=True)
        return TextWriter(tokenizer, cast(list[int], self.requests[number].prompt), echo)

    def _choice(self, index: int, written: Json, finish_reason: str | None) -> Json:
        return {"index": index, **written, "finish_reason": finish_reason}


class FimBody(CompletionBody):
    suffix: str = ""

    def exchange(self, target: Target) -> Exchange:
        return FimExchange(self, target)


class FimExchange(CompletionExchange):
    """Its choices are also shaped like a chat's."""

    def _choice(self, index: int, written: Json, finish_reason: str | None) -> Json:
        message = {"delta" if self.stream else "message": {"role": "assistant", "content": written["text"]}}
        return super()._choice(index, written | message, finish_reason)
