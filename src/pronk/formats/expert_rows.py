"""Prompts, each with the number of the expert that should answer it, from CSV or JSON."""

import csv
import io
import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pronk.errors import OptionError
from pronk.formats.text_file import read_text

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 20  # a title, notes, or Excel's "sep=;"
_WHOLE_NUMBER = re.compile(r"\s*\+?(\d{1,9})(?:[.,]0{1,2})?(?:[eE]\+?0+)?\s*")


class ExpertRow(NamedTuple):
    place: str  # for messages: the file, and its line or row
    prompt: str
    expert: int


def read_expert_rows(path: Path, n_experts: int) -> list[ExpertRow]:
    text, rows = read_text(path), []
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    for place, prompt, expert in (_json_rows if is_json else _csv_rows)(text, path):
        if not isinstance(prompt, str) or not prompt.strip():
            raise OptionError(f"{place}: the prompt is missing, or is not text")
        if not (number := _WHOLE_NUMBER.fullmatch(str(expert))) or int(number[1]) >= n_experts:
            raise OptionError(f"{place}: the expert is {reprlib.repr(expert)}, but should be from 0 to {n_experts - 1}")
        rows.append(ExpertRow(place, prompt.strip(), int(number[1])))
    if not rows:
        raise OptionError(f"{path}: holds no rows")
    return rows


def _json_rows(text: str, path: Path) -> Iterator[tuple[str, object, object]]:
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path}: invalid JSON: {error}") from None
    if not isinstance(rows := whole.get("rows") if isinstance(whole, dict) else whole, list):
        raise OptionError(f'{path}: expected {{"rows": [{{"prompt": ..., "expert": ...}}]}}')
    for number, row in enumerate(rows, 1):
        place = f"{path}, row {number}"
        if not isinstance(row, dict):
            raise OptionError(f"{place}: expected an object with prompt and expert")
        if row.get("image_urls"):
            raise OptionError(f"{place}: image_urls is not supported")
        yield place, row.get("prompt"), row.get("expert")


def _csv_rows(text: str, path: Path) -> Iterator[tuple[str, object, object]]:
    lines = io.StringIO(text).readlines()
    top, delimiter, names = _find_header(lines, path)
    n_columns = max(n for n, name in enumerate(names, 1) if name)
    reader, line = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True, strict=True), top + 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", top + reader.line_num + 1
            if any(cell.strip() for cell in cells[n_columns:]):
                raise OptionError(f"{place}: more cells than the header has; quote a prompt that holds {delimiter!r}")
            if any(map(str.strip, cells)) and _names(cells) != names:
                row = dict(zip(names, cells, strict=False))
                yield place, row.get("prompt"), row.get("expert", "")
    except csv.Error as error:
        raise OptionError(f"{path}, line {line}: invalid CSV: {error}") from None


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        for delimiter in _DELIMITERS:
            names = _names(line.split(delimiter))
            if names.count("prompt") == names.count("expert") == 1:
                return number, delimiter, names
    raise OptionError(f"{path}: found no header with one column named prompt and one named expert")


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"').strip().lower() for cell in cells]
