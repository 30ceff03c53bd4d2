"""Listen, serve, and drain on a signal."""

import logging
import signal
import socket
from collections.abc import Sequence

import uvicorn

from pronk.errors import OptionError
from pronk.server.app import create_app
from pronk.server.catalog import Servable
from pronk.server.config import ServerConfig
from pronk.server.wire import log


def listen(config: ServerConfig) -> socket.socket:
    """Call it before loading models, so that a port in use is found at once. Early clients wait."""
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise OptionError(f"cannot listen on {config.host} port {config.port}: {cause}", "port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def serve(models: Sequence[Servable], config: ServerConfig, listener: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in progress have ended. For the main thread only."""
    settings = uvicorn.Config(
        create_app(models, config),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than clients keep a connection, so that none is closed under a request
        timeout_graceful_shutdown=config.drain_seconds,
    )
    server = uvicorn.Server(settings)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again after it has drained
        signal.signal(number, server.handle_exit)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.INFO)
    host = f"[{config.host}]" if ":" in config.host else config.host
    log.info(f"serving {', '.join(model.name for model in models)} at http://{host}:{listener.getsockname()[1]}")
    server.run([listener])
