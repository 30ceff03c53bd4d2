"""The routes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from pronk.errors import Error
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
from pronk.server.pages import page_routes
from pronk.server.problems import Problem
from pronk.server.reference import Operation
from pronk.server.service import Endpoint, Queue
from pronk.server.wire import json_response, refusal

B = TypeVar("B", bound=Part)

_BULKY_BYTES = 1 << 20


def create_app(models: Sequence[Servable], config: ServerConfig | None = None) -> Starlette:
    """An ASGI application that serves `models`. The first is the default."""
    config = config or ServerConfig()
    catalog, queue = Catalog(models, config.aliases), Queue(config.max_queue)
    metrics = Metrics(catalog, queue)
    operations = _work(catalog, queue, config.adapter_dir and config.adapter_dir.resolve()) + _status(catalog, metrics)
    handlers = {Error: _refuse, HTTPException: _refuse}
    app = Starlette(routes=[*operations, *page_routes(operations)], exception_handlers=handlers)
    app.add_middleware(Guard, config)
    if origins := config.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Monitor, metrics)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return refusal(Problem.of(error), request.scope["path"])
    response = refusal(Problem(error.status_code, f"{error.detail}; /docs lists the routes"), request.scope["path"])
    response.headers.update(error.headers or {})
    return response


def _work(catalog: Catalog, queue: Queue, adapter_dir: Path | None) -> list[Operation]:
    operations: list[Operation] = []
    history, find = History(), catalog.find
    # Work that waits for the engine or the disk has threads of its own, so that it holds up no other request.
    brief, lengthy = ThreadPoolExecutor(8, "pronk-request"), ThreadPoolExecutor(4, "pronk-wait")
    bulky = ThreadPoolExecutor(1, "pronk-bulk")  # tokenizing a text with no breaks takes a hundred times its size

    def by_size(n_bytes: int) -> ThreadPoolExecutor:
        return bulky if n_bytes > _BULKY_BYTES else brief

    def post(
        path: str,
        summary: str,
        kind: type[B],
        answer: Callable[[B, Callable[[], bool]], Json | Exchange],
        waits: bool = False,
    ) -> None:
        endpoint = Endpoint(
            lambda fields, gone: answer(kind.read(fields), gone), queue, (lambda _: lengthy) if waits else by_size
        )
        operations.append(Operation(path, summary, endpoint, kind))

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
        waits=True,
    )
    post("/v1/messages", "Anthropic: messages", MessagesBody, generate)
    post("/v1/messages/count_tokens", "Anthropic: count a prompt's tokens", CountBody, look_up)
    post("/v1/fim/completions", "Continue: fill in the middle", FimBody, generate)
    post("/infill", "llama.cpp: fill in the middle", InfillBody, generate)
    post("/completion", "llama.cpp: continue text", EditorBody, generate)
    post("/tokenize", "Text to token ids", TokenizeBody, look_up)
    post("/detokenize", "Token ids to text", DetokenizeBody, look_up)
    post("/v1/load_lora_adapter", "Load an adapter", LoadAdapterBody, change_adapters, waits=True)
    post("/v1/unload_lora_adapter", "Unload an adapter", UnloadAdapterBody, change_adapters, waits=True)
    return operations


def _status(catalog: Catalog, metrics: Metrics) -> list[Operation]:
    def get(path: str, summary: str, answer: Callable[[Request], Json], *query: str) -> Operation:
        async def respond(request: Request) -> Response:
            return json_response(answer(request))

        return Operation(path, summary, respond, query=query)

    def models(_: Request) -> Json:
        return {"object": "list", "data": [target.card() for target in catalog]}

    def model(request: Request) -> Json:
        return catalog.find(request.path_params["name"]).card()

    def tokenizer(request: Request) -> Json:
        return tokenizer_info(catalog.find(request.query_params.get("model")))

    def prometheus(_: Request) -> Response:  # not async, so it runs in a thread: a cluster's figures are slow to come
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return [
        get("/v1/models", "The models and adapters", models),
        get("/v1/models/{name:path}", "One model or adapter", model),
        get("/tokenizer_info", "Special tokens and the chat template", tokenizer, "model"),
        get("/health", "Whether the server is up", lambda _: {"status": "ok"}),
        Operation("/metrics", "Prometheus metrics", prometheus),
    ]
