"""Jinja as transformers sets it up, plus limits on time and memory: templates arrive inside untrusted files."""

import functools
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, MappingView, Sized
from contextvars import ContextVar, copy_context
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from pronk.errors import OptionError

MAX_TEMPLATE_CHARACTERS = 200_000
_MAX_VARIABLES = 1_000  # Jinja's compiler copies them all for each branch
_MAX_INTEGER_BITS = 4096
_MAX_DATE_PATTERN = 200
# Filters and methods whose result can be as large as the product of their operands, or whose time can.
_MULTIPLYING = {"center", "ljust", "rjust", "zfill", "expandtabs", "translate", "batch", "slice", "round"}
_SEARCHING = {"strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"}
# What no chat template needs, and whose time is hard to foresee.
_LEFT_OUT = {"encode", "to_bytes", "from_bytes", "urlize", "wordwrap"}


class _Budget:
    """What one rendering may still spend. Each limit grows with the input, so long conversations are safe."""

    def __init__(self, inputs: object) -> None:
        self._known: dict[int, int] = {}
        self._largest = self._output = self._allocation = sys.maxsize
        size = self.weigh(inputs, remember=True)
        self._largest = self._output = 2_000_000 + 16 * size
        self._allocation = 64 * self._largest
        self._deadline = time.thread_time() + 1 + 5e-6 * size

    def weigh(self, value: Any, remember: bool = False) -> int:
        """About the length of a value as text. A list that holds one string twice weighs twice as much."""
        if isinstance(value, str):
            return len(value) + 1
        if not isinstance(value, list | tuple | dict | set | MappingView):
            return value.bit_length() // 4 + 1 if isinstance(value, int) else 1
        if (weight := self._known.get(id(value))) is None:
            weight = 16
            for item in (*value, *value.values()) if isinstance(value, dict) else value:  # type: ignore[union-attr]
                weight += self.weigh(item, remember)
                self.allow(weight)
            if remember:
                self._known[id(value)] = weight
        return weight

    def allow(self, size: int) -> None:
        if size > self._largest or self._output < 0 or self._allocation < 0:
            raise jinja2.TemplateError("it needs too much memory")

    def tick(self) -> None:
        if time.thread_time() > self._deadline:
            raise jinja2.TemplateError("it takes too long")

    def made(self, value: Any) -> Any:
        self.tick()
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise jinja2.TemplateError("it computes too large a number")
        self._allocation -= len(value) if isinstance(value, str | list | tuple) else 0
        self.allow(self.weigh(value))
        return value

    def printed(self, value: Any) -> Any:
        self._output -= self.weigh(value)
        self.allow(0)
        return value

    def timed(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.tick()
            yield item

    def foresee(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Refuse beforehand what could exhaust memory or time in a single step."""
        if name in _SEARCHING and arguments and self.weigh(subject) * self.weigh(arguments) > 100 * self._largest:
            raise jinja2.TemplateError("it takes too long")
        if name not in _MULTIPLYING and name not in ("replace", "join", "indent", "format", "format_map"):
            return
        largest = max((abs(each) if isinstance(each, int) else self.weigh(each) for each in arguments), default=1)
        if name == "join":
            self.allow(len(subject) * largest + self.weigh(subject))
        elif name == "replace":
            text, old, new = str(subject), *map(str, arguments[:2])
            self.allow(text.count(old) * len(new))
        elif name == "indent":
            self.allow(len(str(subject).splitlines()) * largest + largest)
        elif name in _MULTIPLYING:
            self.allow(self.weigh(subject) * largest)
        else:
            fields = re.findall(r"%(?:\([^)]*\))?[-+ #*.\d]*|\{[^}]*", str(subject))
            if any("*" in field or "{" in field.lstrip("{") for field in fields):
                raise jinja2.TemplateError("it computes the width of a format field")
            widths = (int(width) for field in fields for width in re.findall(r"\d+", field))
            self.allow(sum(widths) + len(fields) * self.weigh(arguments))


_budget: ContextVar[_Budget] = ContextVar("budget")


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _LEFT_OUT and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if isinstance(left, int) and isinstance(right, int):
            if operator == "**" and left.bit_length() * right > _MAX_INTEGER_BITS:
                raise jinja2.TemplateError("it computes too large a number")
        elif operator == "*":
            for items, count in ((left, right), (right, left)):
                if isinstance(items, Sized) and isinstance(count, int):
                    budget.allow(budget.weigh(items) * count)
        elif operator == "%" and isinstance(left, str):
            budget.foresee("format", left, [right])
        return budget.made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str):
            if method.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                budget.foresee("join", args[0], [subject])
            else:
                named = (value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars"))
                budget.foresee(method.__name__, subject, [*args, *named])
        budget.tick()
        return budget.made(super().call(context, function, *args, **kwargs))


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # such filters are first handed their context

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        subject, arguments = args[first], args[first + 1 :]
        if name == "join":
            subject = list(subject)
        elif name == "sum":  # quadratic on lists
            subject = budget.timed(subject)
        named = [kwargs[key] for key in sorted(kwargs, key=lambda key: (key != "old", key != "new"))]
        budget.foresee(name, subject, [*arguments, *named])
        return budget.made(function(*args[:first], subject, *arguments, **kwargs))

    return metered


class _Meter(NodeTransformer):
    """Passes through the budget what Jinja has no hook for: loops, output, literals, slices, comparisons and `~`."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("timed", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [self._through("printed", child) for child in node.nodes]
        elif isinstance(node, nodes.Concat):
            node.nodes = [self._through("made", child) for child in node.nodes]
        is_literal = isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load"
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        is_metered = is_literal or is_slice or isinstance(node, nodes.Concat | nodes.Compare)
        return self._through("made", node) if is_metered else node

    @staticmethod
    def _through(check: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, f"_{check}", [], [], None, None, lineno=node.lineno)


def _check(name: str) -> Callable[[Context, Any], Any]:
    """One of the budget's methods as a filter. Taking the context keeps Jinja from running it while compiling."""
    return jinja2.pass_context(lambda context, value: getattr(_budget.get(), name)(value))


class _Generation(Extension):
    """transformers marks the assistant's text for training with this tag."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        lineno = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=lineno)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents change after it has been weighed


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and separators is None:
        return encoder.encode(value)
    budget = _budget.get()
    budget.allow(100 * (indent if isinstance(indent, int) else budget.weigh(indent)))
    pieces, size = [], 0
    for piece in encoder.iterencode(value):
        size += len(piece)
        budget.allow(size)
        pieces.append(piece)
    return "".join(pieces)


def _strftime_now(pattern: str) -> str:
    if len(pattern) > _MAX_DATE_PATTERN:
        raise jinja2.TemplateError("its pattern for a date is too long")
    return datetime.now().strftime(pattern)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _environment() -> _Environment:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols]
    )
    filters: dict[str, Any] = {**environment.filters, "tojson": _tojson}
    environment.filters = {name: _metered(name, each) for name, each in filters.items() if name not in _LEFT_OUT}
    environment.filters |= {f"_{name}": _check(name) for name in ("made", "printed", "timed")}
    tests: dict[str, Any] = environment.tests
    environment.tests = {name: _metered(name, test) for name, test in tests.items()}
    del environment.globals["lipsum"]
    environment.globals.update(namespace=_Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment


class Template:
    """A compiled template. `variables` holds the names that it mentions."""

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise OptionError(f"{name} is longer than {MAX_TEMPLATE_CHARACTERS:,} characters", "chat_template")
        environment = _environment()
        try:
            tree = environment.parse(source)
            self.variables = {node.name for node in tree.find_all(nodes.Name)}
            if len(self.variables) > _MAX_VARIABLES:
                raise ValueError(f"it has more than {_MAX_VARIABLES:,} variables")
            self._template = environment.from_string(_Meter().visit(tree).set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise OptionError(f"{name}, line {error.lineno}: {_one_line(error.message)}", "chat_template") from None
        except (RecursionError, SyntaxError, MemoryError, ValueError) as error:  # from Python's own compiler
            raise OptionError(f"{name} cannot be compiled: {_one_line(error)}", "chat_template") from None

    def render(self, variables: dict[str, Any]) -> str:
        context = copy_context()
        try:
            context.run(_budget.set, _Budget(variables))
            return context.run(self._template.render, variables)
        except Exception as error:  # a template can provoke any of Python's errors
            raise OptionError(f"{self.name} failed: {_one_line(error)}", "messages") from error


def _one_line(cause: object) -> str:
    return " ".join(str(cause)[:500].split()) or type(cause).__name__
