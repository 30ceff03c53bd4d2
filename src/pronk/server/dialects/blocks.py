"""A reply as a row of blocks, each opened, added to and closed: the shape of Anthropic's messages and of Responses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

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


def append_block(messages: list[Json], block: Block) -> None:
    """Add an earlier reply's block to the last message if that is the assistant's, or else to a new one."""
    joins = messages and messages[-1]["role"] == "assistant"
    message: Json = dict(messages.pop()) if joins else {"role": "assistant"}  # a copy, as histories share messages
    if block.kind == "call":
        call = {"id": block.call_id, "name": block.name, "arguments": block.text}
        message["tool_calls"] = [*message.get("tool_calls", ()), call]
    else:
        key = "content" if block.kind == "text" else "reasoning_content"
        message[key] = "\n".join(filter(None, (message.get(key), block.text)))
    messages.append(message)
