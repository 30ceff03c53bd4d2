"""Files and folders that appear whole or not at all."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pronk.errors import ModelFileError


@contextmanager
def whole_or_nothing(path: Path) -> Iterator[Path]:
    """Gives a name to write under. What is written there becomes `path` if all goes well, and is removed if not."""
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    with writing(path):
        try:
            yield partial
            partial.replace(path)
        finally:
            if partial.is_dir():
                shutil.rmtree(partial)
            partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"{path}: cannot write it: {error.strerror}") from None
