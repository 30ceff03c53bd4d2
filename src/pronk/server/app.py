"""The routes."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from pronk.errors import Error
from pronk.server import reference
from pronk.server.adapters import LoadAdapterBody, UnloadAdapterBody
from pronk.server.catalog import Catalog, Servable
from pronk.server.config import ServerConfig
from pronk.server.dialects.anthropic import CountBody, MessagesBody
from pronk.server.dialects.bodies import Json, Part
from pronk.server.dialects.chat import ChatBody
from pronk.server.dialects.completions import CompletionBody, FimBody
from pronk.server.dialects.editors import EditorBody, InfillBody
from pronk.server.dialects.embeddings import EmbeddingBody
from pronk.server.dialects.exchange import Exchange
from pronk.server.dialects.history import History
from pronk.server.dialects.responses import ResponsesBody
from pronk.server.dialects.tokens import DetokenizeBody, TokenizeBody, tokenizer_info
from pronk.server.guard import Guard
from pronk.server.monitor import Metrics, Monitor
from pronk.server.problems import Problem
from pronk.server.service import Endpoint, Queue
from pronk.server.wire import refusal

B = TypeVar("B", bound=Part)

_PAGE = Path(__file__).parent / "page"
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src {}; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def create_app(models: Sequence[Servable], config: ServerConfig | None = None) -> FastAPI:
    """An ASGI application that serves `models`. The first is the default."""
    config = config or ServerConfig()
    catalog, queue = Catalog(models, config.aliases), Queue(config.max_queue)
    metrics = Metrics(catalog, queue)
    faults: dict[int | str, Json] = {"4XX": {"description": "A mistake, in the dialect's own error shape"}}
    app = FastAPI(title="pronk", version="1", responses=faults, docs_url=None, redoc_url=None, openapi_url=None)
    bodies = _add_work(app, catalog, queue, config.adapter_dir and config.adapter_dir.resolve())
    _add_status(app, catalog, metrics)
    _add_pages(app, bodies)

    @app.exception_handler(Error)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return refusal(Problem.of(error), request.scope["path"])
        response = refusal(Problem(error.status_code, f"{error.detail}; /docs lists the routes"), request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    app.add_middleware(Guard, config)
    if origins := config.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Monitor, metrics)
    return app


class _Handover(Response):
    """Lets an endpoint read the body itself: FastAPI would parse and validate it on the event loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._endpoint(scope, receive, send)


def _add_work(app: FastAPI, catalog: Catalog, queue: Queue, adapter_dir: Path | None) -> list[type[Part]]:
    """Returns the kinds of body that the routes take."""
    bodies: list[type[Part]] = []
    history, find = History(), catalog.find
    # Work that waits for the engine or the disk has threads of its own, so that it holds up no other request.
    brief, lengthy = ThreadPoolExecutor(8, "pronk-request"), ThreadPoolExecutor(4, "pronk-wait")

    def post(
        path: str,
        summary: str,
        kind: type[B],
        answer: Callable[[B, Callable[[], bool]], Json | Exchange],
        threads: ThreadPoolExecutor = brief,
    ) -> None:
        endpoint = Endpoint(lambda fields, gone: answer(kind.read(fields), gone), queue, threads)

        async def route() -> Response:
            return _Handover(endpoint)

        app.post(path, summary=summary, openapi_extra=reference.operation(kind))(route)
        bodies.append(kind)

    def generate(body: ChatBody | CompletionBody | MessagesBody | EditorBody, _: object) -> Exchange:
        return body.exchange(find(body.model))

    def look_up(body: CountBody | TokenizeBody | DetokenizeBody, _: object) -> Json:
        return body.answer(find(body.model))

    def change_adapters(body: LoadAdapterBody | UnloadAdapterBody, _: object) -> Json:
        if not adapter_dir:
            raise Problem(403, "adapters can be changed only if the server was started with --adapter-dir")
        return body.answer(catalog, adapter_dir)

    post("/v1/chat/completions", "OpenAI: chat", ChatBody, generate)
    post("/v1/completions", "OpenAI: continue or score text", CompletionBody, generate)
    post("/v1/responses", "OpenAI: responses", ResponsesBody, lambda body, _: body.exchange(find(body.model), history))
    post(
        "/v1/embeddings",
        "OpenAI: embeddings",
        EmbeddingBody,
        lambda body, gone: body.answer(find(body.model), gone),
        lengthy,
    )
    post("/v1/messages", "Anthropic: messages", MessagesBody, generate)
    post("/v1/messages/count_tokens", "Anthropic: count a prompt's tokens", CountBody, look_up)
    post("/v1/fim/completions", "Continue: fill in the middle", FimBody, generate)
    post("/infill", "llama.cpp: fill in the middle", InfillBody, generate)
    post("/completion", "llama.cpp: continue text", EditorBody, generate)
    post("/tokenize", "Text to token ids", TokenizeBody, look_up)
    post("/detokenize", "Token ids to text", DetokenizeBody, look_up)
    post("/v1/load_lora_adapter", "Load an adapter", LoadAdapterBody, change_adapters, lengthy)
    post("/v1/unload_lora_adapter", "Unload an adapter", UnloadAdapterBody, change_adapters, lengthy)
    return bodies


def _add_status(app: FastAPI, catalog: Catalog, metrics: Metrics) -> None:
    @app.get("/v1/models", summary="The models and adapters")
    async def models() -> Json:
        return {"object": "list", "data": [target.card() for target in catalog]}

    @app.get("/v1/models/{name:path}", summary="One model or adapter")
    async def model(name: str) -> Json:
        return catalog.find(name).card()

    @app.get("/tokenizer_info", summary="Special tokens and the chat template")
    async def tokenizer(model: str = "") -> Json:
        return tokenizer_info(catalog.find(model))

    @app.get("/health", summary="Whether the server is up")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics", summary="Prometheus metrics")
    def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _add_pages(app: FastAPI, bodies: Sequence[type[Part]]) -> None:
    files = {path.relative_to(_PAGE).as_posix(): path for path in _PAGE.rglob("*") if path.suffix in _MEDIA_TYPES}

    def static(content: str | bytes, suffix: str, styles: str = "'self'") -> Response:
        headers = {"Content-Security-Policy": _POLICY.format(styles), "X-Content-Type-Options": "nosniff"}
        headers |= {"Referrer-Policy": "no-referrer", "Cache-Control": "no-cache"}
        return Response(content, headers=headers, media_type=_MEDIA_TYPES[suffix])

    @app.get("/page/{name:path}", include_in_schema=False)
    def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return static(files[name].read_bytes(), files[name].suffix)

    @app.get("/", include_in_schema=False)
    def chat_page() -> Response:
        return page_file("index.html")

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> dict[str, Any]:
        if not app.openapi_schema:
            described = get_openapi(title=app.title, version=app.version, routes=app.routes)
            described.setdefault("components", {}).setdefault("schemas", {}).update(reference.schemas(bodies))
            app.openapi_schema = described
        return app.openapi_schema

    @app.get("/docs", include_in_schema=False)
    def docs() -> Response:
        digest = base64.b64encode(hashlib.sha256(reference.STYLE.encode()).digest()).decode()
        return static(reference.page(openapi()), ".html", f"'sha256-{digest}'")
