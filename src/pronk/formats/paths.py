"""Paths as users type them, or as their files state them."""

import os
from pathlib import Path

from pronk.errors import ModelFileError


def local_path(name: str | Path) -> Path:
    """With any ~ expanded. It need not exist, but is one that the system can be asked about."""
    try:
        path = Path(os.path.expanduser(name))  # noqa: PTH111, since Path's raises on "~models", which names no user
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise ModelFileError(f"{name}: {error.strerror}") from None
    except ValueError:
        raise ModelFileError(f"{os.fspath(name)!r} cannot be the name of a file") from None
    return path


def existing_path(name: str | Path) -> Path:
    if not (path := local_path(name)).exists():
        raise ModelFileError(f"{path}: no such file or folder")
    return path
