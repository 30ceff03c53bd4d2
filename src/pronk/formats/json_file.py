"""JSON objects in model files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from pronk.errors import ModelFileError


def read_object(path: Path) -> dict[str, Any]:
    try:
        return parse_object(path.read_bytes(), path)
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from None


def parse_object(data: bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path}: invalid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelFileError(f"{path}: expected a JSON object")
    return value
