"""Who may use the server."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pronk.server.config import ServerConfig, is_address, is_loopback
from pronk.server.problems import Problem
from pronk.server.wire import refusal

_PUBLIC = re.compile(r"/|/page/.*|/health|/docs|/openapi\.json")  # the same for everyone, and they cost nothing


class Guard:
    """A web page can make a browser call us, but it cannot hide its Origin, nor the Host that it rebound to us."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config
        self._hosts = {host.lower() for host in (config.host, *config.allowed_hosts)}
        self._is_local = is_loopback(config.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = scope["problem"] = self.objection(scope) if scope["type"] == "http" else None
        await (refusal(problem, scope["path"]) if problem else self._app)(scope, receive, send)

    def objection(self, scope: Scope) -> Problem | None:
        headers, config = Headers(scope=scope), self._config
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if not self._answers_to(re.sub(r":\d+$", "", host).strip("[]")):
            return Problem(403, f"the Host {host[:100]!r} is not this server's; --allow-host admits it", "Host")
        own = (f"http://{host}", f"https://{host}")
        if origin and origin not in (*own, *config.allowed_origins) and "*" not in config.allowed_origins:
            return Problem(403, f"the Origin {origin[:100]!r} is another site; --allow-origin admits it", "Origin")
        if config.api_key and not _PUBLIC.fullmatch(scope["path"]):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            keys = (token.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(key.encode(), config.api_key.encode()) for key in keys):
                return Problem(401, "the API key is missing or wrong", code="invalid_api_key")
        return None

    def _answers_to(self, name: str) -> bool:
        if name in self._hosts or is_loopback(name):
            return True
        # On a network it may have any address, and with a key any name, since a page does not know the key.
        return not self._is_local and (is_address(name) or bool(self._config.api_key))
