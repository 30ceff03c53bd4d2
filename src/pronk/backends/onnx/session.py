"""ONNX Runtime sessions, with its failures turned into errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from pronk.errors import DeviceError, ModelFileError

_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4  # every error that it would log is also raised


@dataclass(frozen=True)
class Runtime:
    providers: list[str]
    threads: int

    @property
    def device(self) -> str:
        """Where a KV cache should live."""
        return "cuda" if self.providers[0] == "CUDAExecutionProvider" else "cpu"

    def options(self, *, takes_turns: bool = False) -> Any:
        """With `takes_turns`, its threads sleep after each run, which leaves the cores to the next session's."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry("session.force_spinning_stop", str(int(takes_turns)))
        return options

    def open(self, path: Path, options: Any, serialized: bytes | None = None) -> Any:
        with blaming(path):
            session = ort.InferenceSession(serialized or path, options, self.providers, enable_fallback=False)
        for provider in set(self.providers) - set(session.get_providers()):
            raise DeviceError(f"ONNX Runtime could not start {provider}; check that its libraries are installed")
        return session


def choose_providers(names: str | None) -> list[str]:
    """From a list such as "cuda,cpu", or of ONNX Runtime's full names."""
    available = {_short(name): name for name in ort.get_available_providers()}
    wanted = [name.strip() for name in (names or "").split(",") if name.strip()]
    for name in wanted:
        if _short(name) not in available:
            raise DeviceError(f"this ONNX Runtime has no execution provider {name!r}, only {', '.join(available)}")
    return list(dict.fromkeys(available[_short(name)] for name in wanted)) or [_CPU]


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no narrower base
        raise ModelFileError(f"{path}: ONNX Runtime failed: {' '.join(str(error).split())[:600]}") from None


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")
