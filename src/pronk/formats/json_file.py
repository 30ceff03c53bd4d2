"""JSON objects in model files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from pronk.errors import ModelFileError
from pronk.formats.paths import local_path

MAX_JSON_BYTES = 100_000_000  # as in a safetensors header


def read_object(path: Path) -> dict[str, Any]:
    try:
        with local_path(path).open("rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_JSON_BYTES:
        raise ModelFileError(f"{path}: has more than the {MAX_JSON_BYTES:,} bytes that a JSON file may have")
    return parse_object(data, path)


def parse_object(data: bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path}: invalid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelFileError(f"{path}: expected a JSON object")
    return value
