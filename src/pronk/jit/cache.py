"""Compiled kernels on disk. Losing, damaging or sharing the cache costs only a compilation."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def cache_directory() -> Path:
    return Path(os.environ.get("PRONK_CACHE") or platformdirs.user_cache_dir("pronk", appauthor=False))


def read_object(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _digest(key, code) else None


def write_object(key: str, code: bytes) -> None:
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as file:
            file.write(_digest(key, code) + code)
        Path(file.name).replace(path)


def _path(key: str) -> Path:
    return cache_directory() / "kernels" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
