"""The last look at a Lark grammar before llguidance compiles it. Every kind of constraint passes through here."""

import json
import re
from graphlib import CycleError, TopologicalSorter

from pronk.engine.constraints import schema
from pronk.engine.constraints.text import checked, refusal

# llguidance recurses once for each rule, group and schema on a path, and overflowing its stack ends the process.
MAX_PARTS = 30_000
STACK_BYTES = 255 << 20  # just under the most that Windows gives; a part takes 8 KB at most
# Its work on a terminal is quadratic in the parts that can be left out, and is done before its own limits are checked.
MAX_OPTIONAL_PARTS = 4_000

_WORD = re.compile(
    r"""(?P<comment>(?://|\#).*)
      | (?P<empty>"")
      | (?P<string>"(?:\\.|[^"\\\n])*+"?)
      | (?P<token><[^<>\s]++>)
      | (?P<regex>/(?:\\.|[^/\\])++/?)
      | (?P<json>%json\s*+(?=\{))
      | (?P<statement>%ignore|%import|%llguidance)
      | (?P<option>[\[,][ \t]*+(?:temperature|stop)(?=[ \t]*+=))
      | (?P<name>[\w-]++)
      | (?P<mark>[:(\[{?*])""",
    re.VERBOSE,
)
_OPTIONAL = re.compile(r"(?<!\()\?|\*|\{0|[(|:]\||\|\)")


class GrammarError(Exception):
    """A fault at a line of the Lark text, which is of interest only if the user wrote that text."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


def prepare(text: str) -> str:
    """The same grammar, line for line, with each %json schema prepared. Refuses one that would run away."""
    checked(text, "the grammar")
    pieces: list[str] = []
    position = copied = parts = 0
    name = owner = ""
    starts: dict[str, int] = {}
    optional: dict[str, int] = {"": 0}  # by rule or terminal, not counting those that it uses
    uses: dict[str, list[str]] = {"": []}
    try:
        while word := _WORD.search(text, position):
            position = word.end()
            match word.lastgroup, word[0]:
                case "json", _:
                    value, end = json.JSONDecoder().raw_decode(text, position)
                    parts += text.count("{", position, end)
                    pieces += text[copied:position], _prepared_schema(value, text.count("\n", position, end))
                    position = copied = end
                case "statement", _:
                    owner = ""
                case "option", option:
                    raise refusal(f"the rule option {option[1:].strip()} is not supported")
                case "regex", pattern:
                    optional[owner] += _optional_parts(pattern)
                case "name", found:
                    name = found
                    if _is_terminal(owner) and _is_terminal(name):
                        uses[owner].append(name)
                case "mark", ":":
                    if uses[owner][-1:] == [name]:
                        uses[owner].pop()
                    owner, parts = name, parts + 1
                    starts[owner], optional[owner], uses[owner] = position, 0, []
                case "mark", "(" | "[" | "{":
                    parts += 1
                    optional[owner] += word[0] != "("
                case "mark" | "empty", _:
                    optional[owner] += 1
    except json.JSONDecodeError as error:
        raise GrammarError(f"the schema is not JSON: {error.msg}", error.lineno) from error
    except RecursionError:
        raise GrammarError("a schema is nested too deeply") from None
    except ValueError as error:
        raise GrammarError(str(error), text.count("\n", 0, position) + 1) from error
    if parts > MAX_PARTS:
        raise GrammarError(f"it has {parts:,} rules, groups and schemas; the limit is {MAX_PARTS:,}")
    if fault := _runaway_terminal(optional, uses):
        raise GrammarError(f"the terminal {fault[0]} {fault[1]}", text.count("\n", 0, starts[fault[0]]) + 1)
    return "".join([*pieces, text[copied:]])


def _prepared_schema(value: dict[str, object], line_breaks: int) -> str:
    schema.prepare(value)
    for part in schema.subschemas(value):
        by_key = part.get("patternProperties")
        for pattern in [part.get("pattern", ""), *(by_key if isinstance(by_key, dict) else ())]:
            _optional_parts(str(pattern))
    return "{" + "\n" * line_breaks + json.dumps(value)[1:]


def _optional_parts(pattern: str) -> int:
    if (count := len(_OPTIONAL.findall(pattern))) > MAX_OPTIONAL_PARTS:
        raise refusal(f"a regex has {count:,} optional parts; the limit is {MAX_OPTIONAL_PARTS:,}")
    return count


def _is_terminal(name: str) -> bool:
    return name.isupper()


def _runaway_terminal(optional: dict[str, int], uses: dict[str, list[str]]) -> tuple[str, str] | None:
    """The name of a terminal that cannot be written out in full, and why."""
    try:
        order = list(TopologicalSorter(uses).static_order())
    except CycleError as error:
        return error.args[1][0], "refers to itself, as only lower-case rules may"
    for name in filter(_is_terminal, order):
        optional[name] = optional.get(name, 0) + sum(optional[used] for used in uses.get(name, ()))
        if optional[name] > MAX_OPTIONAL_PARTS:
            return name, f"expands to more than {MAX_OPTIONAL_PARTS:,} optional parts"
    return None
