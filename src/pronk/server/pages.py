"""The chat page and the reference, which are the same for everyone and load nothing from another host."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pronk.server import reference
from pronk.server.wire import json_response

_PAGE = Path(__file__).parent / "page"
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src {}; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def page_routes(operations: Sequence[reference.Operation]) -> list[Route]:
    files = {path.relative_to(_PAGE).as_posix(): path for path in _PAGE.rglob("*") if path.suffix in _MEDIA_TYPES}
    described = cache(lambda: reference.openapi(operations))

    def page_file(request: Request) -> Response:
        if not (path := files.get(request.path_params.get("name", "index.html"))):
            raise HTTPException(404)
        return _static(path.read_bytes(), path.suffix)

    def openapi(_: Request) -> Response:
        return json_response(described())

    def docs(_: Request) -> Response:
        digest = base64.b64encode(hashlib.sha256(reference.STYLE.encode()).digest()).decode()
        return _static(reference.page(described()), ".html", f"'sha256-{digest}'")

    answers = {"/": page_file, "/page/{name:path}": page_file, "/openapi.json": openapi, "/docs": docs}
    return [Route(path, answer) for path, answer in answers.items()]


def _static(content: str | bytes, suffix: str, styles: str = "'self'") -> Response:
    headers = {"Content-Security-Policy": _POLICY.format(styles), "X-Content-Type-Options": "nosniff"}
    headers |= {"Referrer-Policy": "no-referrer", "Cache-Control": "no-cache"}
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[suffix])
