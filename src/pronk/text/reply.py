"""A streaming reply, taken apart into reasoning, content and tool calls."""

import json
import secrets
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from pronk.text.stops import StopFilter
from pronk.text.tokenizer import Tokenizer
from pronk.text.tools import (
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    ToolSyntax,
    json_types,
)


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str


Delta: TypeAlias = Reasoning | Content | CallStart | CallArguments


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is JSON text as the model wrote it: only a constrained call that was not cut off is surely valid."""

    id: str
    name: str
    arguments: str


T = TypeVar("T")
_Reading: TypeAlias = Generator[None, None, T]  # yields to wait for more text
_PIECE_CHARACTERS = 1024  # so that what follows a tag is not copied once for every tag
_MOST_REREADINGS = 8  # of what proved to be no call, where one may yet start; each can cost the whole reply
_ARGUMENT_KEYS = ("arguments", "parameters")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them into the history
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class ReplyParser:
    """Push the pieces of a reply, then flush. Joined, the deltas are the same however the text was cut.

    Without `syntax` there are no tool calls. `schemas` holds the parameters of each tool by its name. `thinking` says
    that the prompt has opened the think tag. What looks like a call but breaks off before its name is content.
    """

    def __init__(
        self, syntax: ToolSyntax | None = None, schemas: Mapping[str, Any] | None = None, *, thinking: bool = False
    ) -> None:
        self.thinking = thinking
        self._syntax, self._schemas = syntax, schemas or {}
        self._text, self._position = "", 0
        self._mark: int | None = None  # where to go back to if this is no call after all
        self._ended = False
        self._space = ""  # white space that is dropped if a tag comes next
        self._deltas: list[Delta] = []
        self._n_calls = self._n_failures = 0
        self._parser = self._reply()

    def shown_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        """The special tokens whose spelling must be pushed, where others are left out of the text."""
        markers = [THINK_OPEN, THINK_CLOSE, *(self._syntax.markers if self._syntax else ())]
        return tokenizer.special_ids.intersection(tokenizer.token_ids(markers))

    def push(self, text: str) -> list[Delta]:
        if self._mark is None:
            self._text, self._position = self._text[self._position :], 0
        self._text += text
        start = len(self._deltas)
        next(self._parser, None)
        return self._deltas[start:]

    def flush(self) -> list[Delta]:
        self._ended = True
        return self.push("")

    @property
    def reasoning(self) -> str:
        return "".join(delta.text for delta in self._deltas if isinstance(delta, Reasoning))

    @property
    def content(self) -> str:
        return "".join(delta.text for delta in self._deltas if isinstance(delta, Content))

    @property
    def tool_calls(self) -> list[ToolCall]:
        starts = [delta for delta in self._deltas if isinstance(delta, CallStart)]
        arguments: list[list[str]] = [[] for _ in starts]
        for delta in self._deltas:
            if isinstance(delta, CallArguments):
                arguments[delta.index].append(delta.text)
        return [ToolCall(start.id, start.name, "".join(arguments[start.index])) for start in starts]

    # The grammar of a reply.

    def _reply(self) -> _Reading[None]:
        self._space = yield from self._spaces()
        if (yield from self._accept(THINK_OPEN)) or self.thinking:
            self._space = ""
            yield from self._spaces()
            yield from self._until([THINK_CLOSE], partial(self._say, kind=Reasoning))
            self._space = ""
            yield from self._spaces()
        syntax = self._syntax
        while syntax and syntax.bare and (yield from self._peek()) == "{" and (yield from self._calls(syntax, "")):
            pass
        say = partial(self._say, kind=Content)
        while (yield from self._until([syntax.opening] if syntax else [], say)) and syntax:
            yield from self._calls(syntax, syntax.opening)
        if self._space:
            self._deltas.append(Content(self._space))

    def _calls(self, syntax: ToolSyntax, opening: str) -> _Reading[bool]:
        """Read the calls that follow `opening`. If there are none, it is content."""
        before, self._mark = self._n_calls, self._position
        if syntax.name_end:
            yield from self._named_call(syntax)
        elif syntax.tagged and (yield from self._symbol(FUNCTION_OPEN)):
            yield from self._tagged_call()
        elif (yield from self._symbol("[")):  # SmolLM2 lists its calls even between Hermes tags
            yield from self._object_call(syntax)
            while self._n_calls > before and (yield from self._symbol(",")):
                yield from self._object_call(syntax)
            yield from self._symbol("]")
        else:
            yield from self._object_call(syntax)
        if self._mark is not None:
            self._n_failures += 1
            if self._n_failures <= _MOST_REREADINGS:
                self._position = self._mark
            self._say(opening + self._text[self._mark : self._position], Content)
            self._mark = None
            return False
        yield from self._symbol(syntax.closing or ";")
        yield from self._spaces()
        return True

    def _named_call(self, syntax: ToolSyntax) -> _Reading[None]:
        yield from self._spaces()
        unusual = set("".join(self._schemas)) - {syntax.name_end[0]}  # such as the colon of "server:tool"
        name = yield from self._while(lambda character: _in_name(character) or character in unusual)
        if syntax.id_opening and (yield from self._accept(syntax.id_opening)):
            yield from self._while(_in_name)
        if name and (yield from self._accept(syntax.name_end)):
            self._start_call(name)
            yield from self._arguments()

    def _tagged_call(self) -> _Reading[None]:
        """The arguments are sent as JSON, which stays open if the call breaks off."""
        if not (name := (yield from self._tag_name())):
            return
        self._start_call(name)
        properties = self._schemas.get(name, {}).get("properties")
        self._add_arguments("{")
        separator = ""
        while (yield from self._symbol(PARAMETER_OPEN)) and (key := (yield from self._tag_name())):
            self._add_arguments(f"{separator}{_quoted(key)}: ")
            if not (yield from self._tagged_value(json_types(isinstance(properties, dict) and properties.get(key)))):
                return
            separator = ", "
        if (yield from self._symbol(FUNCTION_CLOSE)):
            self._add_arguments("}")

    def _tag_name(self) -> _Reading[str]:
        name = yield from self._while(lambda character: character not in ">\n")
        return name if (yield from self._accept(">")) else ""

    def _tagged_value(self, types: set[str]) -> _Reading[bool]:
        """Text is sent as it arrives, and any other value once it is whole."""
        ends = [f"\n{PARAMETER_CLOSE}", PARAMETER_CLOSE]
        yield from self._accept("\n")
        if types == {"string"}:
            self._add_arguments('"')
            closed = yield from self._until(ends, lambda text: self._add_arguments(_quoted(text)[1:-1]))
            self._add_arguments('"' * closed)
            return closed
        pieces = []
        if types and "string" not in types and (yield from self._peek()) in ("{", "["):  # its strings may hold a tag
            pieces.append((yield from self._value()))
        if closed := (yield from self._until(ends, pieces.append)):
            self._add_arguments(_as_json("".join(pieces), types))
        return closed

    def _object_call(self, syntax: ToolSyntax) -> _Reading[None]:
        named, has_arguments, early = False, False, ""
        more = yield from self._symbol("{")
        while more and (key := _string((yield from self._value()))) and (yield from self._symbol(":")):
            if key in _ARGUMENT_KEYS and named and not has_arguments:
                has_arguments = True
                yield from self._arguments()
            elif key in _ARGUMENT_KEYS and not named:
                early = yield from self._value()
            elif key == "name" and not named:
                name = _string((yield from self._value()))
                if not name or (syntax.bare and name not in self._schemas):  # plain JSON may have a name too
                    return
                named, has_arguments = True, bool(early)
                self._start_call(name)
                self._add_arguments(_string(early) or early)
            elif named or key in ("type", "id"):
                yield from self._value()
            else:
                return
            more = yield from self._symbol(",")
        if named and (yield from self._symbol("}")) and not has_arguments:
            self._add_arguments("{}")

    def _arguments(self) -> _Reading[None]:
        yield from self._spaces()
        if (yield from self._peek()) == "{":
            yield from self._value(self._add_arguments)
        else:  # some models quote the object
            value = yield from self._value()
            self._add_arguments(_string(value) or ("{}" if value in ("", '""', "null") else value))

    # What is sent.

    def _start_call(self, name: str) -> None:
        self._deltas.append(CallStart(self._n_calls, f"call_{secrets.token_hex(12)}", name))
        self._n_calls += 1
        self._mark, self._space = None, ""

    def _add_arguments(self, text: str) -> None:
        if text:
            self._deltas.append(CallArguments(self._n_calls - 1, text))

    def _say(self, text: str, kind: type[Reasoning | Content]) -> None:
        if words := text.rstrip():
            self._deltas.append(kind(self._space + words))
            self._space = ""
        self._space += text[len(words) :]

    # Reading. Each of these waits for as much text as it needs, or for the end.

    def _until(self, tags: list[str], send: Callable[[str], None]) -> _Reading[bool]:
        """Send text up to one of `tags`, and say whether that came."""
        finder = StopFilter(tags)
        while (yield from self._peek()):
            piece = self._text[self._position : self._position + _PIECE_CHARACTERS]
            send(finder.push(piece))
            self._position += len(piece) - len(finder.rest)
            if finder.matched:
                return True
        send(finder.flush())
        return False

    def _value(self, send: Callable[[str], None] | None = None) -> _Reading[str]:
        """One JSON value, found by its quotes and brackets alone, and sent on as it arrives."""
        yield from self._spaces()
        depth, quoted, escaped, closed = 0, False, False, False

        def inside(character: str) -> bool:
            nonlocal depth, quoted, escaped, closed
            if closed or (not quoted and (character == "<" or (not depth and character in ",:]}"))):
                return False
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                closed = not quoted and not depth
            else:
                quoted = character == '"'
                depth += (character in "{[") - (character in "]}")
                closed = character in "]}" and not depth
            return True

        return (yield from self._while(inside, send))

    def _while(self, wanted: Callable[[str], bool], send: Callable[[str], None] | None = None) -> _Reading[str]:
        pieces = []
        while (yield from self._peek()):
            text, start = self._text, self._position
            while self._position < len(text) and wanted(text[self._position]):
                self._position += 1
            pieces.append(text[start : self._position])
            if send:
                send(pieces[-1])
            if self._position < len(text):
                break
        return "".join(pieces)

    def _spaces(self) -> _Reading[str]:
        return self._while(str.isspace)

    def _symbol(self, symbol: str) -> _Reading[bool]:
        yield from self._spaces()
        return (yield from self._accept(symbol))

    def _accept(self, tag: str) -> _Reading[bool]:
        """Step over `tag` if it comes next."""
        while (ahead := self._text[self._position : self._position + len(tag)]) != tag:
            if self._ended or not tag.startswith(ahead):
                return False
            yield
        self._position += len(tag)
        return True

    def _peek(self) -> _Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]


def _in_name(character: str) -> bool:
    return character.isalnum() or character in "_-."


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str, types: set[str]) -> str:
    """A value from between tags: the JSON that it spells, unless it can only be meant as a string."""
    spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPE_NAMES.get(type(json.loads(spelled, parse_constant=int)))  # which refuses NaN
    except (ValueError, RecursionError):
        return _quoted(text)
    fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return spelled if fits else _quoted(text)


def _string(value: str) -> str | None:
    """The text of a JSON string, or None for anything else."""
    try:
        text: str = json.loads(value, strict=False) if value.startswith('"') else ""
        return text.encode(errors="replace").decode() or None  # JSON can spell lone surrogates
    except ValueError:
        return None
