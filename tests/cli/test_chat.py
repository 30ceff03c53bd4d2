import io
import os
import re
import sys

import pexpect
import pytest

import pronk
from pronk.api.model import Model
from pronk.cli import main
from tests.shared import data, require


@pytest.fixture
def stories():
    return str(data("stories260K/stories260K.bin"))


@pytest.fixture
def chat(stories, monkeypatch, capsys):
    """Runs a command with piped input. Gives its status, stdout, stderr and the prompt of each turn."""

    def run(piped, *flags, command="chat"):
        prompts, submit = [], Model.submit

        def record(model, request):
            prompts.append(model.tokenizer.decode(request.prompt))
            return submit(model, request)

        with monkeypatch.context() as patch:
            patch.setattr(Model, "submit", record)
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped), newline="\n"))
            status = main([command, stories, "--threads", "1", "-t", "0", *flags])
        return (
            status,
            *capsys.readouterr(),
            [prompt for prompt in prompts if "[INST]" in prompt][1:],
        )  # one checks the flags

    return run


def test_each_reply_follows_from_the_whole_conversation(chat, stories):
    status, out, _, _ = chat(b'Hello\n\n"""\nTwo\n\nlines\n"""\n', "-y", "Be kind", "--max-tokens", "12")
    messages, replies = [{"role": "system", "content": "Be kind"}], []
    with pronk.load(stories, template="llama2", threads=1) as model:
        for text in ("Hello", "Two\n\nlines"):
            messages.append({"role": "user", "content": text})
            replies.append(model.chat(messages, temperature=0, max_tokens=12))
            messages.append(replies[-1].message)
    assert (status, out) == (0, "".join(f"{reply.text}\n" for reply in replies))


def test_input_saved_on_windows(chat):
    assert chat("Zoë\r\nBye".encode("utf-8-sig"), "--max-tokens", "5") == chat(
        "Zoë\nBye\n".encode(), "--max-tokens", "5"
    )
    status, _, err, _ = chat("Zoë\r\n".encode("utf-16"))
    assert status == 1 and "not UTF-8" in err


def test_commands(chat):
    lines = ["one", "two", "/undo", "/usr/bin", "/retry", "/system Be brief", "/clear", "three", "/exit", "four"]
    *_, prompts = chat("\n".join(lines).encode(), "--regex", "ok")
    assert [re.findall(r"\[INST\] (.*?) \[/INST\]", prompt, re.DOTALL) for prompt in prompts] == [
        ["one"],
        ["one", "two"],
        ["one", "/usr/bin"],
        ["one", "/usr/bin"],
        ["<<SYS>>\nBe brief\n<</SYS>>\n\nthree"],
    ]


@pytest.mark.parametrize("limit", ["--context", "--cache-tokens"])
def test_the_oldest_turns_make_way_but_not_the_system_prompt(chat, limit):
    piped = "".join(f"turn {number}.\n" for number in range(12)).encode()
    status, out, err, prompts = chat(piped, limit, "192", "-y", "Be kind", "--regex", "ok")
    assert status == 0 and out == "ok\n" * 12 and "dropped the oldest" in err
    for number, prompt in enumerate(prompts):
        kept = [int(each) for each in re.findall(r"turn (\d+)\.", prompt)]
        assert "Be kind" in prompt and kept == list(range(kept[0], number + 1))
    assert kept[0] > 0


def test_steps_cover_the_whole_conversation_in_llama2c_mode(chat, stories):
    flags = ["-m", "chat", "-y", "Be kind", "-i", "Hello", "-n", "80"]
    status, out, err, prompts = chat(b"never read\n", *flags, command="run")
    with pronk.load(stories, threads=1) as model:
        ids = model.tokenizer.encode("[INST] <<SYS>>\nBe kind\n<</SYS>>\n\nHello [/INST]", bos=True)
        expected = model.generate(ids, temperature=0, max_tokens=80 - len(ids) + 1).text
    assert (status, out.strip(), len(prompts)) == (0, expected.strip(), 1) and "80 steps" in err
    _, out, err, _ = chat(b"more\n" * 20, *flags, "--regex", "ok", command="run")
    assert 1 <= out.count("ok") < 4 and "80 steps" in err


def test_a_bad_flag_is_found_before_any_input(chat):
    status, _, err, _ = chat(b"", "--regex", "(")
    assert status == 1 and "regex" in err


def test_reasoning_stays_out_of_stdout_and_the_history(chat):
    _, out, err, prompts = chat(b"a\nb\n", "--regex", "<think>Hmm</think>Yes")
    assert out == "Yes\nYes\n" and "Hmm" in err and "Yes" in prompts[1] and "Hmm" not in prompts[1]


@pytest.fixture
def terminal(stories):
    require(sys.platform == "linux", "needs a pseudo-terminal and GNU readline")
    children = []

    def start(*flags):
        arguments = ["-m", "pronk", "chat", stories, "--threads", "1", *flags]
        environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
        children.append(pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=120, env=environment))
        children[-1].delaybeforesend = None
        children[-1].expect_exact(">>> ")
        return children[-1]

    yield start
    for child in children:
        child.close(force=True)


def enter(child, keys):
    child.send(keys)
    child.expect_exact("\x1b[?2004h>>> ")  # a new prompt, not the old one drawn again
    return child.before


def test_ctrl_c_stops_the_reply_but_not_the_conversation(terminal):
    child = terminal("--device", "reference", "--regex", "Lily [a-z ]{9999}")  # slow, and it never ends by itself
    for _ in range(2):
        child.send("Go\r")
        child.expect_exact("Lily")
        assert "[stopped]" in enter(child, "\x03")
    child.send("half a line")
    child.expect_exact("half a line")
    assert "Ctrl-D" in enter(child, "\x03")
    for _ in range(2):
        assert "forgot the last turn" in enter(child, "/undo\r")
    assert "nothing has been said" in enter(child, "/undo\r")
    child.sendeof()
    assert child.wait() == 0


def test_editing_history_pasting_and_escape_codes(terminal):
    child = terminal("--regex", r"ok\x1b\[2J", "--context", "128")
    assert "/retry" in enter(child, "help\x01/\r")  # Ctrl-A goes to the start of the line
    assert "/retry" in enter(child, "\x1b[A\r")
    shown = enter(child, "\x1b[200~one\rtwo\x1b[201~\r")
    assert shown.index("two") < shown.index("ok␛[2J") and "\x1b[2J" not in shown
    assert "that message needs" in enter(child, "z" * 200 + "\r")
    assert "forgot the last turn" in enter(child, "/undo\r")  # which the refused message did not push out
    assert "nothing has been said" in enter(child, "/undo\r")
