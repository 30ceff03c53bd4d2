"""Messages to a prompt, by the model's chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pronk.errors import OptionError, UnsupportedError
from pronk.text import tools as tool_use
from pronk.text.messages import (
    Message,
    Tool,
    join_systems,
    merge_system,
    read_messages,
    read_tools,
    with_string_arguments,
)
from pronk.text.reply import ReplyParser
from pronk.text.sandbox import MAX_TEMPLATE_CHARACTERS, Template
from pronk.text.templates import BUILT_IN
from pronk.text.tokenizer import Tokenizer
from pronk.text.tools import HERMES, THINK_CLOSE, THINK_OPEN, ToolSyntax
from pronk.text.vocabulary import Prefix

Objects = Sequence[Mapping[str, Any]]

_TOOL_VARIABLES = {"tools", "xml_tools"}  # the second is SmolLM3's


def _nonce() -> str:
    """Text that no message holds and that no filter of a template changes."""
    return f"{secrets.randbelow(10**30):030}"


class ChatTemplate:
    """A template bound to a tokenizer. `stops` holds any text that ends a reply besides the end tokens."""

    def __init__(self, tokenizer: Tokenizer, source: str, name: str = "the chat template") -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.stops: tuple[str, ...] = ()
        self._plain = Template(source, name)
        self._tool_source: str | None = None
        self._prefix: Prefix | None = None
        vocabulary = tokenizer.vocabulary
        self._spellings = {"bos_token": "", "eos_token": ""}
        self._spellings |= {f"{role}_token": vocabulary.pieces[token] for role, token in vocabulary.roles.items()}

    @classmethod
    def resolve(cls, tokenizer: Tokenizer, choice: str | Path | None = None) -> "ChatTemplate | None":
        """The template in a file or of a name; by default the model's own, or None if it has none."""
        own = tokenizer.chat_templates
        if choice is None:
            if not own:
                return None
            template = cls(tokenizer, own.get("default") or next(iter(own.values())))
            template._tool_source = own.get("tool_use")
            return template
        if isinstance(choice, str) and choice in own:
            return cls(tokenizer, own[choice])
        if isinstance(choice, str) and choice in BUILT_IN:
            template = cls(tokenizer, BUILT_IN[choice].source)
            template.stops = tuple(stop for stop in BUILT_IN[choice].stops if stop not in tokenizer.specials.ids)
            template._prefix = Prefix.ALWAYS if choice == "llama2" else None  # each turn is encoded by itself
            return template
        try:
            with Path(choice).open(encoding="utf-8-sig") as file:
                source = file.read(MAX_TEMPLATE_CHARACTERS + 1)
        except UnicodeError:
            raise OptionError(f"the chat template {choice} is not UTF-8 text", "chat_template") from None
        except (OSError, ValueError):
            message = f"the chat template {str(choice)[:200]!r} is neither a readable file nor one of"
            raise OptionError(f"{message} {', '.join([*own, *BUILT_IN])}", "chat_template") from None
        if ("{{" not in source and "{%" not in source) or "\0" in source:
            raise OptionError(f"{choice} is not a Jinja template in UTF-8", "chat_template")
        return cls(tokenizer, source, f"the chat template {choice}")

    def render(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        add_generation_prompt: bool = True,
        continue_final: bool = False,
        **variables: Any,
    ) -> str:
        """The prompt as text. `continue_final` leaves the last message open for the model to go on with."""
        variables["add_generation_prompt"] = add_generation_prompt
        return self._render(read_messages(messages), read_tools(tools), continue_final, variables)

    def encode(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        add_generation_prompt: bool = True,
        continue_final: bool = False,
        token_limit: int | None = None,
        **variables: Any,
    ) -> list[int]:
        """The prompt as ids. Only the template's own text can spell a special token.

        `token_limit` is the tokenizer's `limit`.
        """
        variables["add_generation_prompt"] = add_generation_prompt
        # A wedge breaks up each such spelling in the input until the template's special tokens have been found.
        wedge = _nonce()
        turns = read_messages(messages)
        try:
            turns = [self._wedged(turn, wedge, thoughts=turn["role"] == "assistant") for turn in turns]
            functions, variables = self._wedged([read_tools(tools), variables], wedge, thoughts=False)
        except RecursionError:
            raise OptionError("the messages or tools are nested too deeply", "messages") from None
        tokenizer = self.tokenizer
        parts = tokenizer.split(self._render(turns, functions, continue_final, variables))
        whole = (part.replace(wedge, "") if isinstance(part, str) else part for part in parts)
        ids = tokenizer.encode_parts(whole, self._prefix, token_limit)
        if tokenizer.adds_bos and tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
            ids.insert(0, tokenizer.bos_id)
        return ids

    @property
    def tool_syntax(self) -> ToolSyntax:
        """How the model is told to write calls."""
        if (syntax := self._syntax) is None:
            message = "the model's chat template has a tool-call syntax that is not supported"
            raise UnsupportedError(f"{message}: choose another template, such as chatml")
        return syntax

    def opens_thinking(self, prompt: Sequence[int]) -> bool:
        """Whether the prompt ends with an opening think tag."""
        return self.tokenizer.decode(prompt[-8:], special=True).rstrip().endswith(THINK_OPEN)

    def reply_parser(self, prompt: Sequence[int], tools: Objects | None = None) -> ReplyParser:
        """A parser for the reply to `prompt`. It looks for calls only if there are `tools`."""
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in read_tools(tools)}
        return ReplyParser(self.tool_syntax if schemas else None, schemas, thinking=self.opens_thinking(prompt))

    @cached_property
    def _with_tools(self) -> Template:
        return Template(self._tool_source, "the tool_use chat template") if self._tool_source else self._plain

    @cached_property
    def _syntax(self) -> ToolSyntax | None:
        template = self._with_tools
        return tool_use.detect_syntax(template.source) if template.variables & _TOOL_VARIABLES else HERMES

    @cached_property
    def _lacks_system_role(self) -> bool:
        return not self._shows("system", "user") and self._shows("user")

    @cached_property
    def _lacks_later_systems(self) -> bool:
        return not self._shows("system", "system", "user") and self._shows("user")

    def _shows(self, *roles: str) -> bool:
        """Whether every message of such a conversation reaches the prompt."""
        turns = [{"role": role, "content": _nonce()} for role in roles]
        try:
            text = self._plain.render({**self._spellings, "messages": turns, "tools": None})
        except OptionError:
            return False
        return all(turn["content"] in text for turn in turns)

    @cached_property
    def _loose_openings(self) -> re.Pattern[str] | None:
        """If the template deletes text: each character that could so come to start a special token's spelling.

        The tags that the template mentions are left whole, since it may look for them.
        """
        source = self.source + (self._tool_source or "")
        firsts = "".join({spelling[0] for spelling in self.tokenizer.specials.ids if not spelling[0].isalnum()})
        if not firsts or not re.search("replace|split", source):
            return None
        tags = "|".join({THINK_OPEN, THINK_CLOSE, *re.findall(r"</?\w+>", source)})
        return re.compile(f"(?=[{re.escape(firsts)}])(?!{tags})(?s:.)")

    def _render(self, turns: list[Message], tools: list[Tool], continue_final: bool, variables: dict[str, Any]) -> str:
        template = self._with_tools if tools else self._plain
        variables = {**self._spellings, "documents": None, **variables, "tools": tools or None}
        if tools and "xml_tools" in template.variables:
            variables.setdefault("xml_tools", tools)
        if any(turn["role"] == "system" for turn in turns[1:]) and self._lacks_later_systems:
            turns = join_systems(turns)
        knows_tools = template.variables & _TOOL_VARIABLES
        if not knows_tools or "tool_calls" not in template.source:
            turns = tool_use.inline_tool_history(turns)
        elif self._syntax and self._syntax.short_ids:
            turns = tool_use.with_short_ids(turns)
        elif self._syntax and not self._syntax.parallel:
            turns = tool_use.with_single_calls(turns)
        if tools and not knows_tools:
            turns = tool_use.describe_tools(turns, tools)
        if turns[0]["role"] == "system" and template is self._plain and self._lacks_system_role:
            turns = merge_system(turns)
        if not continue_final:
            return self._fill(template, turns, variables)

        # As in transformers: mark where the last message ends, and see whether the template trims it.
        end = _nonce()
        turns[-1] = {**turns[-1], "content": f"{turns[-1]['content']}{end} "}
        text, found, rest = self._fill(template, turns, variables | {"add_generation_prompt": False}).rpartition(end)
        if not found:
            raise OptionError("the chat template leaves out the last message, so it cannot be continued", "messages")
        return text if rest.startswith(" ") else text.rstrip()

    @staticmethod
    def _fill(template: Template, turns: list[Message], variables: dict[str, Any]) -> str:
        try:
            return template.render({**variables, "messages": turns})
        except OptionError as error:
            if not isinstance(error.__cause__, TypeError):
                raise
        return template.render({**variables, "messages": with_string_arguments(turns)})

    def _wedged(self, value: Any, wedge: str, thoughts: bool) -> Any:
        """`value` with `wedge` inside each special spelling, but for think tags if it may hold `thoughts`."""
        if isinstance(value, Mapping):
            return dict(self._wedged(item, wedge, thoughts) for item in value.items())
        if isinstance(value, list | tuple):
            return [self._wedged(item, wedge, thoughts) for item in value]
        if not isinstance(value, str):
            return value
        if self._loose_openings:
            value = self._loose_openings.sub(rf"\g<0>{wedge}", value)
        pieces, start, searched = [], 0, 0
        while found := self.tokenizer.specials.find(value, searched):
            searched = found[0] + 1
            if not (thoughts and found[1] in (THINK_OPEN, THINK_CLOSE)):
                pieces.append(value[start:searched])
                start = searched
        return wedge.join([*pieces, value[start:]])
