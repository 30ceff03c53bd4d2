"""What a user can ask the output to obey. Each kind is plain data that can state itself as a Lark grammar."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pronk.engine.constraints import gbnf, schema, yacc
from pronk.engine.constraints.text import checked, lark_regex, lark_string, refusal
from pronk.errors import Error

Syntax = Literal["lark", "gbnf", "yacc"]
_SUFFIXES: dict[str, Syntax] = {".lark": "lark", ".gbnf": "gbnf", ".y": "yacc", ".yacc": "yacc"}


class Constraint(ABC):
    """A set of texts, one of which the output has to be."""

    @property
    @abstractmethod
    def key(self) -> tuple[str, ...]:
        """The kind's name as messages give it, then all that decides the set."""

    @abstractmethod
    def to_lark(self) -> str:
        """The same set as a grammar in llguidance's dialect of Lark."""

    def parse(self, text: str) -> Any:
        """The value that a complete output stands for, if this kind has one."""
        return None


class Regex(Constraint):
    r"""The whole output matches `pattern`. The syntax is that of Rust's regex crate, with ASCII \d, \w and \s."""

    def __init__(self, pattern: str) -> None:
        self.pattern = checked(pattern, "the regex")

    @property
    def key(self) -> tuple[str, ...]:
        return "regex", self.pattern

    def to_lark(self) -> str:
        return f"start: {lark_regex(self.pattern)}"


class Choice(Constraint):
    """The output is one of `strings`."""

    def __init__(self, strings: Iterable[str]) -> None:
        if isinstance(strings, str | bytes) or not isinstance(strings, Iterable):
            raise refusal(f"the choices must be a list of strings, not {type(strings).__name__}")
        self.strings = tuple(checked(string, "each choice") for string in strings)
        if not self.strings:
            raise refusal("the list of choices is empty")

    @property
    def key(self) -> tuple[str, ...]:
        return "choice", *self.strings

    def to_lark(self) -> str:
        return "start: CHOICE\nCHOICE: " + " | ".join(map(lark_string, self.strings))


class JsonSchema(Constraint):
    """The output is JSON that is valid under `source`: a schema as a dict or as JSON text, or a Pydantic class."""

    def __init__(self, source: Mapping[str, Any] | bool | str | type) -> None:
        self.model: Any = source if isinstance(source, type) else None
        self.text = checked(schema.as_text(source), "the schema")

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """Read a schema from a JSON file."""
        return cls(_read(path))

    @property
    def key(self) -> tuple[str, ...]:
        return "schema", self.text

    def to_lark(self) -> str:
        return f"start: %json {self.text}"

    def parse(self, text: str) -> Any:
        """The Pydantic instance, or else the JSON value."""
        try:
            return self.model.model_validate_json(text) if self.model else json.loads(text)
        except (ValueError, RecursionError) as error:  # a class's own validators are not in its schema
            raise Error(f"the output obeys the schema but cannot be parsed: {' '.join(str(error).split())}") from error


class Grammar(Constraint):
    """The output is a sentence of a context-free grammar, in llguidance's Lark, llama.cpp's GBNF or AICI's yacc."""

    def __init__(self, text: str, syntax: Syntax = "lark") -> None:
        if syntax not in get_args(Syntax):
            raise refusal(f"a grammar's syntax is lark, gbnf or yacc, not {syntax!r}")
        self.text = re.sub(r"\r\n?", "\n", checked(text, "the grammar").removeprefix("\ufeff"))
        self.syntax = syntax

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """Read a grammar whose syntax is told by its suffix (.lark, .gbnf, .y) or, failing that, by its content."""
        text = _read(path)
        if syntax := _SUFFIXES.get(Path(path).suffix.lower()):
            return cls(text, syntax)
        if re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", text):
            return cls(text, "gbnf")
        return cls(text, "yacc" if re.search(r"(?m)^[ \t]*%%", text) else "lark")

    @property
    def key(self) -> tuple[str, ...]:
        return "grammar", self.syntax, self.text

    def to_lark(self) -> str:
        if self.syntax == "lark":
            return self.text
        return gbnf.to_lark(self.text) if self.syntax == "gbnf" else yacc.to_lark(self.text)


def _read(path: str | Path) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise refusal(f"{path!r:.60} is not a path")
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise refusal(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise refusal(f"{path} is not UTF-8 text; save it as UTF-8") from error
