"""What every actor has in common."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray

from pronk.api.options import LoadOptions
from pronk.api.placement import Device, parse_device
from pronk.errors import ModelFileError


@dataclass(frozen=True)
class Location:
    host: str
    node: str  # Ray's id
    pid: int


class Worker:
    def locate(self) -> Location:
        return Location(socket.gethostname(), ray.get_runtime_context().get_node_id(), os.getpid())


def with_own_card(options: LoadOptions) -> LoadOptions:
    """Ray hides other workers' cards from CUDA, but WebGPU sees them all."""
    cards = ray.get_runtime_context().get_accelerator_ids()["GPU"]
    if parse_device(options["device"]) == Device("webgpu") and cards and cards[0].isdecimal():
        return options | {"device": f"webgpu:{cards[0]}"}
    return options


@contextmanager
def naming_node() -> Iterator[None]:
    """A file may be missing or damaged on one node alone."""
    try:
        yield
    except ModelFileError as error:
        if str(error).startswith("on node "):  # an earlier stage's
            raise
        raise ModelFileError(f"on node {socket.gethostname()}: {error}") from None
