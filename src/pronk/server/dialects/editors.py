"""llama.cpp's /completion and /infill, as Continue and llama.vim call them."""

import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import reduce

from pydantic import Field

from pronk.api.infill import infill_request
from pronk.engine.request import Options, Request
from pronk.engine.results import Completion, Timings
from pronk.server.catalog import Servable, Submitted, Target
from pronk.server.dialects.bodies import Format, Items, Json, Part, Values
from pronk.server.dialects.exchange import Exchange, event
from pronk.server.dialects.llama_cpp import LlamaCppSampling

_USUAL_MIDDLE_TOKENS = 256


class EditorBody(LlamaCppSampling):
    prompt: str | Values[int]
    n_indent: int = Field(0, ge=0, le=10_000, description="End before a line that is indented less")
    t_max_predict_ms: float = Field(0, description="After this long, end at the next newline; 0 sets no limit")
    json_schema: Json | None = None
    response_fields: Values[str] | None = Field(None, max_length=100)

    def exchange(self, target: Target) -> Exchange:
        shape = None if self.json_schema is None else Format(type="json_schema", schema=self.json_schema)
        options = self.options(target, None, shape)
        if self.seed == -1:
            del options["seed"]
        return EditorExchange(self, target, *self._request(target.model, options))

    def _request(self, model: Servable, options: Options) -> tuple[Request, bool]:
        """The request, and whether text was left out of it."""
        return Request(self.prompt, options), False


class Chunk(Part):
    harmless = frozenset({"time"})
    filename: str = "tmp"
    text: str


class InfillBody(EditorBody):
    prompt: str = Field("", description="The line up to the cursor")
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Items[Chunk] = Field([])

    def _request(self, model: Servable, options: Options) -> tuple[Request, bool]:
        files = [(chunk.filename, chunk.text) for chunk in self.input_extra]
        arguments = model.tokenizer, model.longest_sequence, self.input_prefix, self.input_suffix, options
        # A warm-up generates nothing, yet must keep the same chunks as the requests that it prepares for.
        room = min(max(self.n_predict, _USUAL_MIDDLE_TOKENS), model.longest_sequence // 2)
        whole = infill_request(*arguments, middle=self.prompt, files=files)
        if len(whole.prompt) + room <= model.longest_sequence:
            return whole, False
        return infill_request(*arguments, middle=self.prompt, files=files, leave=room), True


class EditorExchange(Exchange):
    """Its two limits, on indentation and on time, are applied here, by cancelling."""

    def __init__(self, body: EditorBody, target: Target, request: Request, truncated: bool) -> None:
        self._body, self._truncated = body, truncated
        super().__init__(target, [request], body.stream, "")

    def response(self, results: Sequence[Completion]) -> Json:
        return self._summary(results[0], results[0].text)

    async def answer(self, handles: Sequence[Submitted]) -> Json:
        async for _ in self._pieces(handles[0]):
            pass
        return self.response(self.results)

    async def events(self, handles: Sequence[Submitted]) -> AsyncIterator[str]:
        async for piece in self._pieces(handles[0]):
            if piece:
                yield event({"content": piece, "stop": False})
        yield event(self._summary(self.results[0], ""))

    async def _pieces(self, handle: Submitted) -> AsyncIterator[str]:
        body, text, tokens = self._body, "", list[int]()
        outdented = re.compile(rf"\n[ \t]{{0,{body.n_indent - 1}}}(?=\S)") if body.n_indent else None
        started, first_at = time.perf_counter(), 0.0
        async for delta in handle:
            now, n_sent = time.perf_counter(), len(text)
            first_at, text = first_at or now, text + delta.text
            tokens += delta.tokens
            end = outdented.search(text, max(0, n_sent - body.n_indent)) if outdented else None
            if not end and 0 < body.t_max_predict_ms < 1000 * (now - first_at):
                end = re.compile("\n").search(text, n_sent)
            yield text[n_sent : end.end() if end else None]
            if end:
                handle.cancel()
                counts = len(handle.prompt), handle.n_cached_tokens
                timings = Timings(0, first_at - started, now - first_at)
                self.results = [Completion(text[: end.end()], tokens, "length", None, *counts, timings)]
                return
        await self.collect([handle])

    def _summary(self, out: Completion, content: str) -> Json:
        word = out.stop if isinstance(out.stop, str) else ""
        summary: Json = {
            "content": content,
            "stop": True,
            "model": self.target.name,
            "stop_type": "limit" if out.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word,
            "truncated": self._truncated,
            "tokens_evaluated": out.n_prompt_tokens,
            "tokens_cached": out.n_cached_tokens,
            "tokens_predicted": len(out.tokens),
            "timings": _rates("prompt", out.n_prompt_tokens - out.n_cached_tokens, out.timings.prompt_seconds)
            | _rates("predicted", len(out.tokens), out.timings.generate_seconds),
        }
        if not self._body.response_fields:
            return summary
        chosen = {}
        for path in self._body.response_fields:
            with suppress(KeyError, TypeError):
                chosen[path] = reduce(lambda value, key: value[key], path.split("/"), summary)
        return chosen


def _rates(name: str, n_tokens: int, seconds: float) -> Json:
    rate = n_tokens / seconds if seconds > 0 else 0.0
    return {f"{name}_n": n_tokens, f"{name}_ms": 1000 * seconds, f"{name}_per_second": rate}
