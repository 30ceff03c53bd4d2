"""What the operator chooses, and the server's fixed limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from pronk.errors import OptionError

MAX_BODY_BYTES = 8 << 20
BODY_SECONDS = 60  # for a body to arrive


@dataclass(frozen=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free one
    api_key: str | None = None
    no_auth: bool = False  # listen beyond loopback without a key
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    aliases: Sequence[str] = ()  # further names of the first model
    adapter_dir: Path | None = None
    max_queue: int = 256  # sequences, running or waiting
    drain_seconds: int = 60

    def __post_init__(self) -> None:
        if not 0 <= self.port < 1 << 16:
            raise OptionError(f"the port must be from 0 to 65535, not {self.port}", "port")
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.split() == [self.api_key]):
            raise OptionError("the API key must be ASCII text without spaces, and not empty", "api_key")
        if not (is_loopback(self.host) or self.api_key or self.no_auth):
            cause = f"other machines can reach {self.host!r}: give --api-key, or --no-auth to let anyone in"
            raise OptionError(cause, "host")
        if self.adapter_dir and not self.adapter_dir.is_dir():
            raise OptionError(f"{self.adapter_dir} is not a folder", "adapter_dir")


def is_loopback(host: str) -> bool:
    return host.lower() == "localhost" or (is_address(host) and ip_address(host).is_loopback)


def is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
