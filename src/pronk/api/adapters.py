"""A model's adapters by name, and what a request's `adapter` option comes to."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from pronk.backends.common.checks import CANNOT_ADAPT
from pronk.backends.common.memory import total_memory
from pronk.errors import OptionError, UnsupportedError
from pronk.model.adapters.lora import Adapter, Blend
from pronk.model.adapters.shelf import Shelf, Stored

if TYPE_CHECKING:
    from pronk.api.options import LoadOptions
    from pronk.model.adapters.xlora import XLora
    from pronk.model.checkpoint import Checkpoint
    from pronk.model.parts import Decoder

_MAX_WEIGHT = 1e6
_NAMES_SHOWN = 8
ADAPTERS_SHARE = 1 / 8  # of the memory limit, or of the machine; beyond it, idle adapters move to disk


class Adapters(Mapping[str, str]):
    """From each loaded adapter's name to its source. Any thread may load or unload one at any time."""

    def __init__(
        self,
        read: Callable[[str | Path], Adapter],
        budget_bytes: int = 0,
        xlora: XLora | None = None,
        freeze: int | None = None,
    ) -> None:
        self.read, self._shelf, self.xlora, self._freeze = read, Shelf(budget_bytes), xlora, freeze
        self._loaded: dict[str, tuple[str, Stored]] = {}

    def __getitem__(self, name: str) -> str:
        return self._loaded[name][0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded.copy())

    def __len__(self) -> int:
        return len(self._loaded)

    def __repr__(self) -> str:
        return repr(dict(self))

    def load(self, name: str, source: str | Path) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise OptionError(f"an adapter's name must be printable text, not {reprlib.repr(name)}", "adapters")
        self._loaded[name] = str(source), self._shelf.add(self.read(check_source(source, "adapters")))

    def unload(self, name: str) -> None:
        if not isinstance(name, str) or self._loaded.pop(name, None) is None:
            raise unknown_adapter(name, self)

    def blend(self, choice: object) -> Blend | None:
        """A request holds the adapters themselves, so it is unharmed if their names are given to others."""
        chosen = []
        for name, weight in weighted(choice, "adapter"):
            if (entry := self._loaded.get(str(name))) is None:
                raise unknown_adapter(name, self)
            if weight:
                chosen.append((self._shelf.get(entry[1]), weight))
        return Blend(*zip(*chosen, strict=True)) if chosen else None

    def for_generation(self, choice: object, n_prompt_tokens: int) -> Hashable:
        """What the runner gets as `Chunk.adapter`."""
        blend = self.blend(choice)
        if self._freeze is None:
            return blend
        from pronk.backends.common.xlora import Freeze

        return Freeze(n_prompt_tokens - 1 + self._freeze)


def unknown_adapter(name: object, loaded: Iterable[str]) -> OptionError:
    names = list(loaded)
    known = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
    return OptionError(f"no adapter is named {reprlib.repr(name)}; loaded: {known or 'none'}", "adapter")


def open_adapters(checkpoint: Checkpoint, decoder: Decoder, options: LoadOptions, memory_limit: int | None) -> Adapters:
    """Those that the options name, for the `decoder` that was prepared from `checkpoint`."""
    source, order, freeze = options.get("xlora"), options.get("xlora_order"), options.get("xlora_freeze")
    if source is not None:
        from pronk.model.adapters.xlora import read_xlora

        xlora = read_xlora(check_source(source, "xlora"), order, checkpoint, decoder)
        refuse = partial(_refuse, "an X-LoRA mixes its own adapters, and takes no others")
        adapters = Adapters(refuse, xlora=xlora, freeze=freeze)
    elif order is not None or freeze is not None:
        raise OptionError("xlora_order and xlora_freeze apply only with xlora", "xlora")
    else:
        adapters = Adapters(partial(_read, checkpoint, decoder), int((memory_limit or total_memory()) * ADAPTERS_SHARE))
    for name, each in (options.get("adapters") or {}).items():
        adapters.load(name, each)
    return adapters


def no_adapters() -> Adapters:
    return Adapters(partial(_refuse, CANNOT_ADAPT))


def _read(checkpoint: Checkpoint, decoder: Decoder, source: str | Path) -> Adapter:
    from pronk.model.adapters.read import as_adapter, read_updates

    return as_adapter(read_updates(source, checkpoint), decoder, source)


def _refuse(cause: str, source: str | Path) -> NoReturn:
    raise UnsupportedError(f"{source}: {cause}")


def weighted(choice: object, option: str) -> list[tuple[str | Path, float]]:
    """Reads one adapter, a list of them or of (adapter, weight), or a mapping from each to its weight."""
    if choice is None:
        return []
    items = choice.items() if isinstance(choice, Mapping) else choice if isinstance(choice, list | tuple) else [choice]
    pairs = [each if isinstance(each, tuple) and len(each) == 2 else (each, 1.0) for each in items]
    checked = []
    for name, weight in pairs:
        if not isinstance(weight, Real) or not abs(weight) < _MAX_WEIGHT:  # type: ignore[operator]
            raise OptionError(f"{option}: a weight must be a number within ±1e6, not {reprlib.repr(weight)}", option)
        checked.append((check_source(name, option), float(weight)))
    return checked


def check_source(source: object, option: str) -> str | Path:
    if isinstance(source, PathLike):
        return Path(source)
    if not isinstance(source, str) or not source:
        raise OptionError(f"{option} takes a name or a path, not {reprlib.repr(source)}", option)
    return source
