"""Text that users hand over in a file or through a pipe."""

import io
import sys
from pathlib import Path

from pronk.errors import OptionError
from pronk.formats.paths import local_path

_MOST_CHARACTERS = 1 << 28


def read_text(path: str | Path) -> str:
    """UTF-8, with or without a byte-order mark and with any line ends. "-" is standard input."""
    name = "standard input" if path == "-" else path
    try:
        stream = sys.stdin.buffer if path == "-" else local_path(path).open("rb")
        with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise OptionError(f"{name}: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise OptionError(f"{name} is not UTF-8 text; save it as UTF-8")
    if len(text) > _MOST_CHARACTERS:
        raise OptionError(f"{name} has more than the {_MOST_CHARACTERS:,} characters that a text may have")
    return text
