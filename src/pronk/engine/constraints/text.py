"""What the readers of every syntax share: limits, errors that give a line, and the spelling of Lark terminals."""

import json
import re
from collections.abc import Iterator

from pronk.errors import OptionError

MAX_CHARACTERS = 2_000_000


def refusal(cause: str) -> OptionError:
    return OptionError(cause, "constraint")


def refusal_at(text: str, position: int, cause: str) -> OptionError:
    line = text.count("\n", 0, position) + 1
    return refusal(f"line {line} of the grammar: {cause}")


def checked(text: object, what: str) -> str:
    """`text`, if it is Unicode of a size that can be compiled."""
    if not isinstance(text, str):
        raise refusal(f"{what} must be a string, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise refusal(f"{what} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    if half := re.search("[\ud800-\udfff]", text):
        raise refusal(f"{what} is not valid Unicode: it holds the lone surrogate {half[0]!a}")
    return text


def words(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Cut all of `text` into matches of `pattern`, leaving out those of its group `space`."""
    position = 0
    while position < len(text):
        if not (word := pattern.match(text, position)):
            raise refusal_at(text, position, f"cannot read {text[position : position + 20].splitlines()[0]!r}")
        if word.lastgroup != "space":
            yield word
        position = word.end()


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def lark_regex(pattern: str) -> str:
    r"""A terminal for `pattern`, in which \d, \w and \s are ASCII."""
    from llguidance import regex_to_lark

    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # regex_to_lark would drop it
        raise refusal(f"the regex {pattern[-40:]!r} ends in a lone backslash")
    if re.search(r"\(\?[a-zA-Z]*x", pattern) and re.search("[\t\r\n]", pattern):  # it would turn these into escapes
        raise refusal("a regex with the flag x cannot hold tabs or line breaks")
    return f"/{regex_to_lark(pattern, 'dws')}/" if pattern else '""'
