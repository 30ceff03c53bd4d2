"""From one line to the status and body that the server would give for it."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack

from pronk.errors import NumericError, OptionError, UnsupportedError
from pronk.server.batch.lines import Line
from pronk.server.catalog import Catalog, Servable, Target
from pronk.server.dialects.bodies import Json, Part
from pronk.server.dialects.chat import ChatBody
from pronk.server.dialects.completions import CompletionBody
from pronk.server.dialects.embeddings import EmbeddingBody
from pronk.server.dialects.responses import ResponsesBody
from pronk.server.problems import Problem

_Body = ChatBody | CompletionBody | ResponsesBody | EmbeddingBody
_BODIES: dict[str, type[_Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/embeddings": EmbeddingBody,
}


class _Envelope(Part):
    method: str = "POST"
    url: str = ""
    body: Json


class Answerer:
    def __init__(self, model: Servable, defaults: Mapping[str, object]) -> None:
        self._model, self._defaults, self._catalog = model, defaults, Catalog([model])

    async def answer(self, line: Line) -> tuple[int, Json]:
        """A failure that is not the line's own is raised, so that it leaves no row and a rerun tries again."""
        fields: Json = {}
        try:
            if line.fault or line.fields is None:
                raise OptionError(str(line.fault))
            kind, fields = _unwrap(line.fields)
            return 200, await self._respond(kind.read(self._completed(kind, fields)))
        except (OptionError, UnsupportedError, NumericError) as error:
            problem = Problem.of(error, fields)
            return problem.status, problem.for_openai()

    def _completed(self, kind: type[_Body], fields: Json) -> Json:
        given = {name: value for name, value in fields.items() if value is not None}
        defaults = {} if kind is EmbeddingBody else dict(self._defaults)
        if "response_format" in given or (isinstance(text := given.get("text"), dict) and text.get("format")):
            defaults.pop("grammar", None)
        if given.get("model"):  # it chooses the adapter, or none
            defaults.pop("adapter", None)
        if kind is ResponsesBody:
            defaults["max_output_tokens"] = defaults.pop("max_tokens", None)
        return defaults | given

    async def _respond(self, body: _Body) -> Json:
        target = self._target(body.model)
        if isinstance(body, EmbeddingBody):
            return await asyncio.to_thread(body.answer, target)
        exchange = body.exchange(target)
        with ExitStack() as stack:
            handles = []
            for request in exchange.requests:
                handles.append(self._model.submit(request))
                stack.callback(handles[-1].cancel)
            return exchange.response(await exchange.collect(handles))

    def _target(self, name: str | None) -> Target:
        """Files made for another service name its models. With adapters, though, a wrong name may be a misspelling."""
        if name and self._model.adapters:
            return self._catalog.find(name)
        return Target(self._model.name, self._model)


def _unwrap(fields: Json) -> tuple[type[_Body], Json]:
    """A line is OpenAI's envelope around a body, or a body alone."""
    if fields.keys() & {"body", "url"}:
        envelope = _Envelope.read(fields)
        if envelope.method.upper() != "POST":
            raise OptionError("method must be POST", "method")
        if envelope.url and envelope.url not in _BODIES:
            raise OptionError(f"url must be one of {', '.join(_BODIES)}", "url")
        if envelope.url:
            return _BODIES[envelope.url], envelope.body
        fields = envelope.body
    if not fields.keys() & {"messages", "prompt"}:
        raise OptionError("the line needs messages, a prompt, or a url and a body")
    return ChatBody if "messages" in fields else CompletionBody, fields
