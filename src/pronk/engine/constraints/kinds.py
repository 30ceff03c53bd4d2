"""What a user can ask the output to obey. Each kind is plain data that can state itself as a Lark grammar."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class Constraint(ABC):
    @abstractmethod
    def to_lark(self) -> str: ...

    def parse(self, text: str) -> Any:
        return None


class Regex(Constraint):
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern

    def to_lark(self) -> str:
        from llguidance import regex_to_lark

        return f"start: /{regex_to_lark(self.pattern, 'dws')}/"


class Choice(Constraint):
    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = tuple(strings)

    def to_lark(self) -> str:
        return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(s, ensure_ascii=False) for s in self.strings)


class JsonSchema(Constraint):
    def __init__(self, schema: Any) -> None:
        self.model = schema if isinstance(schema, type) else None
        self.text = schema if isinstance(schema, str) else json.dumps(schema.model_json_schema() if self.model else schema)

    def to_lark(self) -> str:
        return f"start: %json {self.text}"

    def parse(self, text: str) -> Any:
        return self.model.model_validate_json(text) if self.model else json.loads(text)


class Grammar(Constraint):
    def __init__(self, text: str, syntax: str = "lark") -> None:
        self.text, self.syntax = text, syntax

    @classmethod
    def from_file(cls, path: str | Path) -> "Grammar":
        return cls(Path(path).read_text(encoding="utf-8-sig"))

    def to_lark(self) -> str:
        return self.text
