"""A topology: YAML, in mistral.rs's syntax, that gives chosen layers or matrices their own format or device."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pronk.errors import OptionError
from pronk.formats.paths import local_path
from pronk.model.mixes import find_format
from pronk.model.parts import Linear
from pronk.quant.formats import WeightFormat

if TYPE_CHECKING:
    from yaml import Node

_MAX_BYTES = 1 << 20
_LAYERS = re.compile(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?")
_DEVICE = re.compile(r"cpu|(cuda|metal|webgpu)(\[\d{1,4}\])?")


@dataclass(frozen=True)
class Rule:
    selector: range | re.Pattern[str]  # layer numbers, or a pattern to find in a weight's Hugging Face name
    format: WeightFormat | None
    device: str | None  # in lower case: cpu, cuda[0]...

    def selects(self, linear: Linear) -> bool:
        if isinstance(self.selector, range):
            return linear.layer is not None and linear.layer in self.selector
        return self.selector.search(linear.module + ".weight") is not None


@dataclass(frozen=True)
class Topology:
    rules: tuple[Rule, ...]  # strongest first

    def format_of(self, linear: Linear) -> WeightFormat | None:
        return next((rule.format for rule in self.rules if rule.format and rule.selects(linear)), None)

    def device_of(self, linear: Linear) -> str | None:
        return next((rule.device for rule in self.rules if rule.device and rule.selects(linear)), None)


class _Mistake(Exception):
    def __init__(self, node: Node, cause: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {cause}")


def read_topology(path: str | Path) -> Topology:
    """A pattern beats a range. Among patterns the last wins; among ranges the greater end, then the later."""
    import yaml

    try:
        with local_path(path).open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise OptionError(f"{path}: a topology may have at most {_MAX_BYTES:,} bytes", "topology")
        root = yaml.compose(text, yaml.SafeLoader)  # nodes know their lines, and keep `010` and `1-2` as typed
        rules = [_rule(selector, settings) for selector, settings in _pairs(root, "selectors such as 0-8:")]
    except OSError as error:
        cause = error.strerror
    except yaml.MarkedYAMLError as error:
        cause = f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}"
    except (yaml.YAMLError, RecursionError, _Mistake) as error:
        cause = str(error).partition("\n")[0]
    else:
        rules.sort(key=lambda rule: rule.selector.stop if isinstance(rule.selector, range) else float("inf"))
        return Topology(tuple(reversed(rules)))
    raise OptionError(f"{path}: {cause}", "topology")


def _pairs(node: Node | None, expected: str) -> Iterator[tuple[Node, Node]]:
    if node is None or node.tag.endswith(":null"):
        return
    if not isinstance(node.value, list) or not all(isinstance(pair, tuple) for pair in node.value):
        raise _Mistake(node, f"expected {expected}")
    yield from node.value


def _text(node: Node) -> str:
    if not isinstance(node.value, str):
        raise _Mistake(node, "expected a single value, not a list or map")
    return node.value.strip()


def _rule(selector: Node, settings: Node) -> Rule:
    selected, weight_format, device = _selector(selector), None, None
    for key, value in _pairs(settings, "isq: or device:, indented under the selector"):
        if _text(key) == "isq":
            try:
                weight_format = find_format(_text(value))
            except OptionError as error:
                raise _Mistake(value, str(error)) from None
        elif _text(key) == "device":
            if not _DEVICE.fullmatch(device := _text(value).lower()):
                raise _Mistake(value, f"unknown device {device!r}; write cpu, cuda[N], metal[N] or webgpu[N]")
        else:
            raise _Mistake(key, f"unknown setting {_text(key)!r}; the settings are isq and device")
    return Rule(selected, weight_format, device)


def _selector(node: Node) -> range | re.Pattern[str]:
    text = _text(node)
    if len(text) > 1 and text[0] == text[-1] == "/":
        try:
            return re.compile(text[1:-1])
        except (re.error, OverflowError) as error:
            raise _Mistake(node, f"bad pattern {text!r}: {error}") from None
    if not (match := _LAYERS.fullmatch(text)):
        raise _Mistake(node, f"{text!r} is not a layer, a range such as 0-8, or a /pattern/")
    layers = range(int(match[1]), int(match[2] or int(match[1]) + 1))
    if not layers:
        raise _Mistake(node, f"the range {text} is empty: its end is excluded, and must be greater than its start")
    return layers
