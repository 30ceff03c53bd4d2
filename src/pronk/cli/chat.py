"""Hold a conversation. Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands.

Piped input gives one message on each line. Replies go to stdout; reasoning and notices go to stderr.
"""

from __future__ import annotations

import argparse
import signal
import sys
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, cast

from pronk.cli import flags
from pronk.cli.cluster_flags import add_cluster_flags, open_model
from pronk.cli.run import LLAMA2C_STEPS, is_llama2c
from pronk.cli.terminal import FENCE, is_typed, notice, read_messages, write
from pronk.errors import CancelledError, ContextError, OptionError

if TYPE_CHECKING:
    from pronk.api.chat import ChatOptions, Reply, Turn
    from pronk.api.model import Model
    from pronk.engine.handle import Handle

_HELP = f"""\
/retry         answer the last message again
/undo          forget the last message and its reply
/clear         forget everything but the system prompt
/system TEXT   change the system prompt; alone, remove it
/exit          leave, as Ctrl-D does
{FENCE}            on a line by itself, opens and closes a message of several lines
Ctrl-C         stop the reply, or drop the line"""
_MOST_RESERVED = 2048  # tokens kept free for a reply of unknown length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("-y", "--system-prompt", "--system", metavar="TEXT")
    flags.add_generation_flags(parser)
    flags.add_load_flags(parser)
    add_cluster_flags(parser)


def run(args: argparse.Namespace) -> None:
    _converse(args, "", steps=None)


def converse(args: argparse.Namespace, first_message: str) -> None:
    """llama2.c's chat mode, in which `args.steps` counts every token of the conversation."""
    is_default = args.steps is None and args.max_tokens is None and is_llama2c(args.model)
    _converse(args, first_message, LLAMA2C_STEPS if is_default else args.steps)


def _converse(args: argparse.Namespace, first_message: str, steps: int | None) -> None:
    from pronk.text.chat import ChatTemplate

    options = cast("ChatOptions", flags.generation_options(args))
    with open_model(args.model, args, flags.load_options(args)) as model:
        if is_llama2c(args.model):
            model.template = model.template or ChatTemplate.resolve(model.tokenizer, "llama2")
            options["stop_token_ids"] = model.tokenizer.end_ids  # its stories end on BOS, but its replies on EOS
        if steps is not None and not 0 < steps < model.context:
            steps = model.context
        conversation = Conversation(model, options, args.system_prompt, steps)
        if is_typed():
            notice(f"{model.name}; /help lists the commands")
        if first_message:
            conversation.say(first_message)
        messages = read_messages()
        while not conversation.is_over and (text := next(messages, "/exit")).strip() not in ("/exit", "/quit"):
            try:
                _obey(conversation, text)
            except OptionError as error:
                if not is_typed():
                    raise
                notice(str(error))
            except KeyboardInterrupt:
                if not is_typed():
                    raise
                notice("stopped")


def _obey(conversation: Conversation, text: str) -> None:
    match text.split(maxsplit=1):
        case []:
            pass
        case ["/help"]:
            print(_HELP, file=sys.stderr)
        case ["/retry"]:
            conversation.say(conversation.undo())
        case ["/undo"]:
            conversation.undo()
            notice("forgot the last turn")
        case ["/clear"]:
            conversation.turns.clear()
            notice("forgot the conversation")
        case ["/system", *rest]:
            conversation.system = rest[0] if rest else None
            notice(f"{'changed' if rest else 'removed'} the system prompt")
        case _:
            conversation.say(text)


class Conversation:
    """With `steps`, it is over after that many tokens. Without, the oldest turns make way when the context fills."""

    def __init__(self, model: Model, options: ChatOptions, system: str | None, steps: int | None) -> None:
        self.system, self.turns, self.is_over = system, list[tuple[str, str]](), False
        self._model, self._options, self._steps = model, options, steps
        self._room, self._n_replies = model.longest_sequence, 0
        model.submit(self._turn([], "", options).request).cancel()  # finds a bad flag before anything is typed

    def say(self, text: str) -> None:
        """Print the reply as it comes. Whatever was printed is remembered, even if the reply is interrupted."""
        from pronk.api.chat import ChatStream
        from pronk.text.reply import Content, Reasoning

        if (turn := self._fitted(text) if self._steps is None else self._counted(text, self._steps)) is None:
            return
        self._n_replies += 1
        pieces, is_reasoning = list[str](), False
        handle = self._model.submit(turn.request)
        with _ctrl_c_cancels(handle), ChatStream(turn, handle) as stream:
            try:
                for part in stream:
                    if isinstance(part, Reasoning):
                        write(part.text, sys.stderr, dim=True)
                    elif isinstance(part, Content):
                        write("\n\n" * is_reasoning, sys.stderr)
                        pieces.append(part.text)
                        write(part.text, sys.stdout)
                    is_reasoning = isinstance(part, Reasoning)
            finally:
                self.turns.append((text, "".join(pieces)))
                print(flush=True)
            self._report(stream.result())

    def undo(self) -> str:
        """Returns the message that it forgot."""
        if not self.turns:
            raise OptionError("nothing has been said yet")
        return self.turns.pop()[0]

    def _turn(self, turns: list[tuple[str, str]], text: str, options: ChatOptions) -> Turn:
        from pronk.api.chat import Turn

        said = [] if self.system is None else [("system", self.system)]
        said += chain.from_iterable((("user", asked), ("assistant", answer)) for asked, answer in turns)
        if (seed := options.get("seed")) is not None:  # or /retry would repeat itself
            options = options | {"seed": (seed + self._n_replies) % 2**64}
        messages = [{"role": role, "content": content} for role, content in [*said, ("user", text)]]
        return Turn(self._model.template, messages, options)

    def _fitted(self, text: str) -> Turn:
        def without(n_dropped: int) -> Turn:
            return self._turn(self.turns[n_dropped:], text, self._options)

        reserved = min(self._options.get("max_tokens") or _MOST_RESERVED, self._room // 4)
        if len((turn := without(0)).request.prompt) + reserved <= self._room:
            return turn
        # Down to half, since after each drop all that remains is computed again.
        n_dropped = bisect_left(
            range(len(self.turns)), True, key=lambda n: len(without(n).request.prompt) <= self._room // 2
        )
        if (n_tokens := len((turn := without(n_dropped)).request.prompt)) >= self._room:
            raise ContextError(f"that message needs {n_tokens:,} tokens, but the context is {self._room:,}")
        if n_dropped:
            del self.turns[:n_dropped]
            notice(f"the context is full: dropped the oldest {'turn' if n_dropped == 1 else f'{n_dropped} turns'}")
        return turn

    def _counted(self, text: str, steps: int) -> Turn | None:
        n_left = steps + 1 - len(self._turn(self.turns, text, self._options).request.prompt)
        if n_left > 0:
            return self._turn(self.turns, text, self._options | {"max_tokens": n_left})
        self._run_out()
        return None

    def _run_out(self) -> None:
        self.is_over = True
        notice(f"the conversation has reached its {self._steps:,} steps; -n sets them")

    def _report(self, reply: Reply) -> None:
        n_new, seconds = len(reply.tokens), reply.timings.generate_seconds
        if reply.finish_reason == "stop":
            if seconds > 1e-3 and n_new > 1 and sys.stderr.isatty():  # a forced reply comes all at once
                notice(f"{n_new} tokens at {(n_new - 1) / seconds:,.1f} tok/s")
        elif self._steps is not None:
            self._run_out()
        elif n_new == self._options.get("max_tokens"):
            notice("cut off by the token limit")
        else:
            notice(f"cut off by the context of {self._room:,} tokens")


@contextmanager
def _ctrl_c_cancels(handle: Handle) -> Iterator[None]:
    """Holds the KeyboardInterrupt back until the step has ended, so that it never lands inside the engine."""
    usual = signal.signal(signal.SIGINT, lambda *_: handle.cancel())
    try:
        yield
    except CancelledError:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, usual)
