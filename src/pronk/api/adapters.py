"""A model's adapters by name, and what a request's `adapter` option comes to."""

import reprlib
from collections.abc import Iterator, Mapping
from numbers import Real
from os import PathLike
from pathlib import Path

from pronk.errors import OptionError, UnsupportedError
from pronk.model.adapters.lora import Adapter, Blend
from pronk.model.checkpoint import Checkpoint
from pronk.model.parts import Decoder

_MAX_WEIGHT = 1e6
_NAMES_SHOWN = 8


class Adapters(Mapping[str, str]):
    """From each loaded adapter's name to its source. Any thread may load or unload one at any time."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, refusal: str | None = None) -> None:
        """`refusal` says why this model can take no adapters, if so."""
        self._checkpoint, self._decoder, self._refusal = checkpoint, decoder, refusal
        self._loaded: dict[str, tuple[str, Adapter]] = {}

    def __getitem__(self, name: str) -> str:
        return self._loaded[name][0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded.copy())

    def __len__(self) -> int:
        return len(self._loaded)

    def __repr__(self) -> str:
        return repr(dict(self))

    def load(self, name: str, source: str | Path) -> None:
        from pronk.model.adapters.read import as_adapter, read_updates

        if self._refusal:
            raise UnsupportedError(self._refusal)
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise OptionError(f"an adapter's name must be printable text, not {reprlib.repr(name)}", "adapters")
        check_source(source, "adapters")
        self._loaded[name] = str(source), as_adapter(read_updates(source, self._checkpoint), self._decoder, source)

    def unload(self, name: str) -> None:
        if self._loaded.pop(name, None) is None:
            raise self._unknown(name)

    def blend(self, choice: object) -> Blend | None:
        """A request holds the adapters themselves, so it is unharmed if their names are given to others."""
        chosen = []
        for name, weight in weighted(choice, "adapter"):
            if (entry := self._loaded.get(str(name))) is None:
                raise self._unknown(name)
            if weight:
                chosen.append((entry[1], weight))
        return Blend(*zip(*chosen, strict=True)) if chosen else None

    def _unknown(self, name: object) -> OptionError:
        names = list(self)
        known = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        return OptionError(f"no adapter is named {reprlib.repr(name)}; loaded: {known or 'none'}", "adapter")


def weighted(choice: object, option: str) -> list[tuple[str | Path, float]]:
    """Reads one adapter, a list of them or of (adapter, weight), or a mapping from each to its weight."""
    if choice is None:
        return []
    items = choice.items() if isinstance(choice, Mapping) else choice if isinstance(choice, list | tuple) else [choice]
    pairs = [each if isinstance(each, tuple) and len(each) == 2 else (each, 1.0) for each in items]
    checked = []
    for name, weight in pairs:
        if not isinstance(weight, Real) or not abs(weight) <= _MAX_WEIGHT:
            raise OptionError(f"{option}: a weight must be a number within ±1e6, not {reprlib.repr(weight)}", option)
        checked.append((check_source(name, option), float(weight)))
    return checked


def check_source(source: object, option: str) -> str | Path:
    if isinstance(source, PathLike):
        return Path(source)
    if not isinstance(source, str) or not source:
        raise OptionError(f"{option} takes a name or a path, not {reprlib.repr(source)}", option)
    return source
