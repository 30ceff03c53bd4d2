"""The output: a row for each line, appended as it finishes.

A row's id holds its line's number and digest, so the file itself says what is done, and by which job.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pronk.errors import OptionError
from pronk.server.batch.lines import Line, Lines
from pronk.server.dialects.bodies import Json
from pronk.server.dialects.exchange import to_json

_ROW_START = b'{"id":"batch_req_'


class Rows:
    """Holds the file, locked against other runs, until it is closed."""

    def __init__(self, path: Path, lines: Lines, fingerprint: str) -> None:
        if path.name == "-" or (path.exists() and not path.is_file()):
            raise OptionError(f"{path} is not a regular file, which the output must be so that the job can resume")
        self.path, self._lines, self._done = path, lines, bytearray(len(lines.digests))
        self.count = self.n_failed = 0
        self._fingerprint, self.last_failure = fingerprint, ""
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise OptionError(f"{path}: {error.strerror}") from None
        try:
            self._file.seek(0)
            _lock(self._file, path)
            self._recover()
        except BaseException:
            self.close()
            raise

    def has(self, number: int) -> bool:
        return bool(self._done[number])

    def append(self, line: Line, status: int, body: Json) -> None:
        name = self._name(line.number)
        response = {"status_code": status, "request_id": name, "body": body}
        error = None if status == 200 else {**body["error"], "code": body["error"]["code"] or body["error"]["type"]}
        row = {"id": name, "custom_id": line.custom_id, "line": line.number, "response": response, "error": error}
        try:
            self._file.write(f"{to_json(row | {'fingerprint': self._fingerprint})}\n".encode())
            self._file.flush()
        except OSError as failure:
            raise OptionError(f"{self.path}: {failure.strerror}") from None
        self._count(line.number, error)
        if error:
            self.last_failure = f"line {line.number}: {error['message']}"

    def close(self) -> None:
        with suppress(OSError):  # each row was flushed, and a failure reported then
            self._file.close()

    def _name(self, number: int) -> str:
        return f"batch_req_{number}_{self._lines.digests[number]:016x}"

    def _count(self, number: int, error: object) -> None:
        self._done[number] = True
        self.count += 1
        self.n_failed += error is not None

    def _recover(self) -> None:
        """Note the rows that are there, and drop one that a kill cut short. Nothing changes unless all are ours."""
        for position, text in enumerate(self._file, 1):
            if text.isspace() and text.endswith(b"\n"):
                continue
            if not text.endswith(b"\n") and self._could_start_row(text):
                self._file.truncate(self._file.tell() - len(text))
            elif not self._accept(text):
                cause = f"line {position} of {self.path} is not a result of this input, model and flags"
                raise OptionError(f"{cause}; the file is unchanged: choose another, or delete that line")
        self._file.seek(0, os.SEEK_END)

    def _could_start_row(self, text: bytes) -> bool:
        if not _ROW_START.startswith(text[: len(_ROW_START)]):
            return False
        number, _, rest = text[len(_ROW_START) :].partition(b"_")
        if not rest:
            return True
        is_line = number.isdigit() and len(number) < 19 and int(number) < len(self._done)
        return is_line and self._name(int(number)).encode()[-16:].startswith(rest[:16])

    def _accept(self, text: bytes) -> bool:
        try:
            row = json.loads(text)
            number, error = row["line"], row["error"]
            if row["id"] != self._name(number) or self.has(number) or not text.endswith(b"\n"):
                return False
        except (ValueError, LookupError, TypeError, RecursionError):
            return False
        if row.get("fingerprint", self._fingerprint) != self._fingerprint:
            raise OptionError(f"the model's files have changed since {self.path} was written; choose another output")
        self._count(number, error)
        return True


def _lock(file: BinaryIO, path: Path) -> None:
    """The system drops the lock when the process ends, however it ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise OptionError(f"another job is writing to {path}") from None
    except OSError:  # some network file systems have no locks
        pass
