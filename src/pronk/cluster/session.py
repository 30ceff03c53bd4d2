"""Join a Ray cluster, or start one that no other machine can reach."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from urllib.parse import urlsplit

from pronk.errors import DeviceError, OptionError, UnsupportedError

LOCAL = "local"

_OBJECT_STORE_BYTES = 200 << 20  # it holds only activations in flight; Ray's default is 30% of the machine
_CONNECT_SECONDS = 5
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray remembers the first that it sees
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_IGNORE_UNHANDLED_ERRORS": "1"}
_IMPATIENT = {  # by default, Ray tries a wrong address for many minutes
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_GCS_SERVER_REQUEST_TIMEOUT_SECONDS": str(_CONNECT_SECONDS),
    "RAY_py_gcs_connect_timeout_s": str(_CONNECT_SECONDS),
}


class ClusterError(DeviceError):
    """The cluster is out of reach or too small, or it lost workers that it could not replace."""


@contextmanager
def connect(address: str) -> Iterator[None]:
    if not find_spec("ray"):
        raise UnsupportedError('a cluster needs the ray package: in a clone of pronk, run pip install ".[ray]"')
    for name, value in (_QUIET if address == LOCAL else _QUIET | _IMPATIENT).items():
        os.environ.setdefault(name, value)  # Ray reads them as it is imported
    import ray

    if ray.is_initialized():
        yield
        return
    with loopback_only() if address == LOCAL else nullcontext():
        try:
            _start() if address == LOCAL else _join(address)
            yield
        finally:
            ray.shutdown()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes that start inside this listen on loopback, and contact nothing else. `ray.init` has no such option."""
    from unittest.mock import patch

    token = os.environ.get("RAY_AUTH_TOKEN") or _TOKEN  # keeps out the machine's other users
    with (
        patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch.dict(os.environ, _QUIET, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),  # the same, for Ray's own processes
        # Even with the dashboard and usage statistics off, this process would query clouds' metadata services.
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _start() -> None:
    import ray

    from pronk.jit.cores import usable_cores

    try:
        ray.init(
            LOCAL,
            num_cpus=usable_cores(),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except Exception as error:  # Ray raises the bare class when a busy machine makes it time out
        raise ClusterError(f"cannot start a local Ray cluster: {_cause(error)}") from None


def _join(address: str) -> None:
    import ray

    try:
        if address != "auto":
            socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (OSError, RuntimeError) as error:
        cause = _cause(error)
        raise ClusterError(f"cannot join a Ray cluster at {address}: {cause}; run pronk on one of its nodes") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise OptionError(f"a Ray cluster's address is HOST:PORT, auto or local, not {address!r}", "address")
