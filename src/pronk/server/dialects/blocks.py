"""A reply as a row of blocks, each opened, added to and closed: the shape of Anthropic's messages and of Responses."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, TypeAlias

from pronk.api.chat import parse_delta
from pronk.engine.results import Completion, Delta
from pronk.server.dialects.bodies import Json
from pronk.text.reply import CallStart, Content, Reasoning, ReplyParser

Kind: TypeAlias = Literal["reasoning", "text", "call"]
Step: TypeAlias = Literal["open", "add", "close"]


@dataclass
class Block:
    kind: Kind
    text: str = ""  # a call's arguments
    call_id: str = ""
    name: str = ""
    index: int = 0


class Blocks:
    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self.all: list[Block] = []

    @classmethod
    def whole(cls, parser: ReplyParser, out: Completion) -> list[Block]:
        blocks = cls(parser)
        for _ in blocks.push(out):
            pass
        return blocks.all

    def push(self, delta: Delta | Completion) -> Iterator[tuple[Step, Block, str]]:
        """Each step that `delta` brings, with its block and any text that it adds."""
        for part in parse_delta(self._parser, delta):
            if isinstance(part, CallStart):
                yield from self._open(Block("call", call_id=part.id, name=part.name))
                continue
            kind: Kind = "reasoning" if isinstance(part, Reasoning) else "text" if isinstance(part, Content) else "call"
            if not self.all or self.all[-1].kind != kind:
                yield from self._open(Block(kind))
            self.all[-1].text += part.text
            yield "add", self.all[-1], part.text
        if delta.finish_reason and self.all:
            yield "close", self.all[-1], ""

    def _open(self, block: Block) -> Iterator[tuple[Step, Block, str]]:
        if self.all:
            yield "close", self.all[-1], ""
        block.index = len(self.all)
        self.all.append(block)
        yield "open", block, ""


Entry: TypeAlias = Json | Block  # of a conversation: a message, or a block that the assistant wrote


def as_messages(entries: Iterable[Entry]) -> list[Json]:
    """Each run of blocks becomes one message."""
    messages: list[Json] = []
    for is_reply, group in groupby(entries, lambda entry: isinstance(entry, Block)):
        run = list[Any](group)
        messages += [_as_message(run)] if is_reply else run
    return messages


def _as_message(blocks: list[Block]) -> Json:
    text, reasoning = ("\n".join(b.text for b in blocks if b.kind == kind) for kind in ("text", "reasoning"))
    calls = [{"id": b.call_id, "name": b.name, "arguments": b.text} for b in blocks if b.kind == "call"]
    return {"role": "assistant", "content": text, "reasoning_content": reasoning or None, "tool_calls": calls}
