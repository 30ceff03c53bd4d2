"""Typed, checked access to config.json and GGUF metadata."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pronk.errors import ModelFileError, UnsupportedError

Kind = TypeVar("Kind", int, float, bool, str)

_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class Key(NamedTuple):
    """One setting's name in config.json, and in GGUF after the architecture's prefix."""

    hf: str
    gguf: str


@dataclass(frozen=True)
class Settings:
    """A null is the same as an absent key. Numbers are finite and never negative."""

    values: Mapping[str, Any]
    where: str  # the file, for messages
    gguf_prefix: str | None = None  # None in config.json

    def name(self, key: Key | str) -> str:
        if isinstance(key, Key):
            key = key.hf if self.gguf_prefix is None else key.gguf
        return (self.gguf_prefix or "") + key

    def raw(self, key: Key | str) -> Any:
        value = self.values.get(self.name(key))
        return value.tolist() if isinstance(value, np.ndarray) else value

    def get(self, key: Key | str, kind: type[Kind]) -> Kind | None:
        value = self.raw(key)
        return None if value is None else self._checked(key, value, kind)

    def positive(self, key: Key | str, kind: type[Kind], default: Kind | None = None) -> Kind:
        """Zero means "unset" in GGUF, and is treated so in both."""
        if value := self.get(key, kind) or default:
            return value
        raise self.invalid(f"{self.name(key)} is missing or zero")

    def items(self, key: Key | str, kind: type[Kind], count: int | None = None) -> tuple[Kind, ...]:
        """Empty if absent. A lone value counts as a list of one."""
        value = self.raw(key)
        values = [] if value is None else value if isinstance(value, list) else [value]
        if values and count not in (None, len(values)):
            raise self.invalid(f"{self.name(key)} has {len(values)} entries, but should have {count}")
        return tuple(self._checked(key, each, kind) for each in values)

    def table(self, key: str) -> dict[str, Any]:
        value = self.raw(key) or {}
        if not isinstance(value, dict):
            raise self.invalid(f"{key} should be an object")
        return value

    def refuse_unless(self, key: Key | str, *allowed: object) -> None:
        if (value := self.raw(key)) is not None and value not in allowed:
            raise self.unsupported(f"{self.name(key)} = {reprlib.repr(value)}")

    def invalid(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.where}: {cause}")

    def unsupported(self, feature: str) -> UnsupportedError:
        return UnsupportedError(f"{self.where}: {feature} is not supported")

    def _checked(self, key: Key | str, value: Any, kind: type[Kind]) -> Kind:
        if kind is str:
            valid = isinstance(value, str)
        elif kind is bool:
            valid = value in (0, 1)
        elif type(value) not in (int, float):
            valid = False
        elif kind is int:
            valid = 0 <= value < 1 << 31 and value == int(value)
        else:
            valid = value == 0 or 1e-30 < value < 1e30  # well within float32
        if not valid:
            expected = _EXPECTED[kind] + (", neither negative nor extreme" if kind in (int, float) else "")
            raise self.invalid(f"{self.name(key)} is {reprlib.repr(value)}, but should be {expected}")
        return kind(value)
