"""The input: one request on each line. All that stays in memory of a line is a hash or two."""

import json
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from hashlib import blake2b
from pathlib import Path

import numpy as np

from pronk.errors import OptionError
from pronk.server.dialects.bodies import Json

MAX_LINE_CHARACTERS = 1 << 24


@dataclass(frozen=True)
class Line:
    number: int  # from 1, as editors count
    digest: int  # of the job and the line's text
    custom_id: str | int | None = None
    fields: Json | None = None  # without the id
    fault: str | None = None  # why it cannot be answered


class Lines:
    """Reads the file once when made, to count and hash its lines, and again for each `read`."""

    def __init__(self, path: Path, salt: str) -> None:
        if path.name == "-" or (path.exists() and not path.is_file()):
            raise OptionError(f"{path} is not a regular file, which the input must be so that the job can resume")
        self.path, self._key = path, blake2b(salt.encode(errors="backslashreplace")).digest()
        self.count, self.digests = 0, array("Q")  # by line number; 0 for a blank line
        numbers, ids, has_object = array("Q"), array("Q"), False
        for line in (self._parse(*numbered) for numbered in self._texts()):
            self.digests.extend([0] * (line.number - len(self.digests)) + [line.digest])
            self.count += 1
            has_object |= line.fields is not None
            if line.custom_id is not None:
                numbers.append(line.number)
                ids.append(self._hash(repr(line.custom_id)))
        if self.count and not has_object:
            raise OptionError(f"no line of {path} is a JSON object; save it as UTF-8, with one request on each line")
        self._repeats_id = np.zeros(len(self.digests), bool)
        self._repeats_id[np.delete(numbers, np.unique(ids, return_index=True)[1])] = True

    def read(self, skip: Callable[[int], bool]) -> Iterator[Line]:
        """Each line but those whose numbers it should `skip`. Lines added since the first reading wait for a rerun."""
        n_read = 0
        for number, text in self._texts():
            if number >= len(self.digests) or self.digests[number] != self._hash(text):
                break
            n_read += 1
            if skip(number):
                continue
            line = self._parse(number, text)
            if self._repeats_id[number]:  # its row goes without the id, which must stay unique
                line = replace(line, custom_id=None, fault=f"an earlier line has the id {line.custom_id!r:.200}")
            yield line
        if n_read < self.count:
            raise OptionError(f"{self.path} changed while the job was running")

    def _texts(self) -> Iterator[tuple[int, str]]:
        try:
            with self.path.open(encoding="utf-8", errors="surrogateescape") as file:
                for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                    rest = text
                    while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
                        rest = file.readline(MAX_LINE_CHARACTERS + 1)
                    if rest is text:  # one that is too long stays so
                        text = text.lstrip("\ufeff").strip()  # files joined by `cat` have a mark on later lines too
                    if text:
                        yield number, text
        except OSError as error:
            raise OptionError(f"{self.path}: {error.strerror}") from None

    def _parse(self, number: int, text: str) -> Line:
        line = Line(number, self._hash(text))
        if len(text) > MAX_LINE_CHARACTERS:
            return replace(line, fault=f"the line has more than {MAX_LINE_CHARACTERS:,} characters")
        try:
            fields = json.loads(text.encode())
        except UnicodeError:
            return replace(line, fault="the line is not UTF-8 text")
        except json.JSONDecodeError as error:
            return replace(line, fault=f"the line is not JSON: {error.msg} (column {error.colno})")
        except (ValueError, RecursionError):
            return replace(line, fault="the line is nested too deeply, or holds too long a number")
        if not isinstance(fields, dict):
            return replace(line, fault="the line is not a JSON object")
        custom_id = fields.pop("custom_id" if "custom_id" in fields else "id", None)
        if custom_id is not None and type(custom_id) not in (str, int):
            return replace(line, fields=fields, fault="custom_id must be text or a whole number")
        return replace(line, fields=fields, custom_id=custom_id)

    def _hash(self, text: str) -> int:
        return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=8, key=self._key).digest())
