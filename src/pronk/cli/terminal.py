"""Messages from a keyboard or a pipe, and text to a screen or a pipe."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import TextIO

from pronk.errors import OptionError

FENCE = '"""'  # opens and closes a message of several lines
# A model's text must not drive the terminal, so control characters are shown as their pictures.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"} | dict.fromkeys(range(127, 160), "�")


def is_typed() -> bool:
    return bool(sys.stdin) and not sys.stdin.closed and sys.stdin.isatty()


def is_piped() -> bool:
    """Whether a shell's `|` or `<` feeds standard input, and it has not been read to its end and closed."""
    with suppress(OSError, ValueError):
        return bool(sys.stdin) and stat.S_IFMT(os.fstat(sys.stdin.fileno()).st_mode) in (stat.S_IFIFO, stat.S_IFREG)
    return False


def read_messages() -> Iterator[str]:
    return _typed_messages() if is_typed() else _joined(_piped_lines())


def _joined(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        yield "\n".join(takewhile(lambda each: each.strip() != FENCE, lines)) if line.strip() == FENCE else line


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.closed:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
        try:
            yield from (line.removesuffix("\n") for line in sys.stdin)
        except UnicodeError:
            raise OptionError("standard input is not UTF-8 text") from None


def _typed_messages() -> Iterator[str]:
    with suppress(ImportError):  # Windows has none, and its console edits lines itself
        import readline

        if "libedit" not in str(readline.__doc__):  # so that a paste of several lines is one message
            readline.parse_and_bind("set enable-bracketed-paste on")
            readline.parse_and_bind(r'"\e[200~": bracketed-paste-begin')
    while True:
        try:
            yield from _joined(_typed_lines())
        except KeyboardInterrupt:
            print(file=sys.stderr)
            notice("Ctrl-D or /exit leaves")
        except EOFError:
            print(file=sys.stderr)
            return


def _typed_lines() -> Iterator[str]:
    is_fenced = False
    while True:
        prompt = "... " if is_fenced else ">>> "
        if not sys.stdout.isatty():  # `input` would put its prompt among the replies
            write(prompt, sys.stderr)
        line = input(prompt if sys.stdout.isatty() else "")
        is_fenced ^= line.strip() == FENCE
        yield line


def notice(text: str) -> None:
    write(f"[{text}]\n", sys.stderr, dim=True)


def write(text: str, stream: TextIO, dim: bool = False) -> None:
    if text and stream.isatty():
        text = text.replace("\r", "").translate(_VISIBLE)
        if dim and "NO_COLOR" not in os.environ and sys.platform != "win32":
            text = f"\x1b[2m{text}\x1b[0m"
    print(text, end="", file=stream, flush=True)
