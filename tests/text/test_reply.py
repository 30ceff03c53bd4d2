import random

import pytest

from pronk.text.reply import CallArguments, CallStart, Content, Reasoning, ReplyParser
from pronk.text.tools import FUNCTIONARY, HERMES, LLAMA3, MISTRAL, MISTRAL_IDS, MISTRAL_LIST, QWEN_CODER
from tests.text.support import byte_tokenizer, tagged

ARGS = '{"a": ["}\\"</tool_call>\\\\", {"b": 1}]}'
CALL = f'{{"name": "f", "arguments": {ARGS}}}'
BLOCK = f"<tool_call>\n{CALL}\n</tool_call>"
F = ("f", ARGS)
TYPES = {"s": {"type": "string"}, "n": {"type": "number"}, "l": {"type": "array"}, "o": {"type": ["string", "null"]}}


def parse(syntax, pieces, thinking=False):
    parser = ReplyParser(syntax, {"f": {"properties": TYPES}, "g": {}}, thinking=thinking)
    deltas = [delta for piece in pieces for delta in parser.push(piece)] + parser.flush()
    assert "".join(delta.text for delta in deltas if isinstance(delta, Content)) == parser.content
    assert "".join(delta.text for delta in deltas if isinstance(delta, Reasoning)) == parser.reasoning
    return parser.reasoning, parser.content, [(call.name, call.arguments) for call in parser.tool_calls]


@pytest.mark.parametrize(
    ("syntax", "text", "expected"),
    [
        (None, "\n<think>\nA b\n</think>\n\nC\n", ("A b", "C\n", [])),
        (None, "<think>cut </thi", ("cut </thi", "", [])),
        (HERMES, f"<think>{BLOCK}</think>\nOK.\n{BLOCK}\n{BLOCK}\n", (BLOCK, "OK.", [F, F])),
        (HERMES, f'<tool_call>{{"arguments": {ARGS}, "name": "f"}}</tool_call>Done', ("", "Done", [F])),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', ("", "", [("g", "{}")])),
        (HERMES, '<tool_call>{"name": "g", "arguments": "{\\"a\\": 1}"}', ("", "", [("g", '{"a": 1}')])),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu', ("", "", [("f", '{"a": "cu')])),
        (LLAMA3, f'{{"name": "f", "parameters": {ARGS}}}', ("", "", [F])),
        (LLAMA3, f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {ARGS}}}', ("", "", [F])),
        (HERMES, f"<tool_call>[{CALL}, {CALL}]</tool_call>", ("", "", [F, F])),
        (LLAMA3, f"{CALL}; {CALL}", ("", "", [F, F])),
        (MISTRAL_LIST, f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abc123XYZ"}}, {CALL}]', ("", "", [F, F])),
        (MISTRAL, f"So[TOOL_CALLS]f[ARGS]{ARGS}[TOOL_CALLS]g[ARGS]{{}}", ("", "So", [F, ("g", "{}")])),
        (MISTRAL_IDS, f"[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{ARGS}", ("", "", [F])),
        (FUNCTIONARY, f"<function=f>{ARGS}</function>", ("", "", [F])),
        (QWEN_CODER, f"So\n{tagged()}\n{BLOCK}", ("", "So", [("f", "{}"), F])),
        (QWEN_CODER, tagged(s=' "1"\n', n=1.5), ("", "", [("f", '{"s": " \\"1\\"\\n", "n": 1.5}')])),
        (QWEN_CODER, tagged(l='["</parameter>"]', o=7), ("", "", [("f", '{"l": ["</parameter>"], "o": "7"}')])),
        (QWEN_CODER, tagged(o=None, x=True, n="NaN"), ("", "", [("f", '{"o": null, "x": true, "n": "NaN"}')])),
        (QWEN_CODER, "<tool_call><function=f><parameter=s>\ncu", ("", "", [("f", '{"s": "cu')])),
    ],
)
def test_replies_parse_the_same_however_they_are_cut(syntax, text, expected):
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(syntax, pieces) == expected


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (None, f"  Say <think>x</think> {BLOCK} \n"),
        (None, " <thin"),
        (HERMES, "Use <tool_call> tags </tool_call>, or <tool_"),
        (HERMES, '<tool_call>\n{"na'),
        (LLAMA3, ' {"name": "Alice", "age": 3}'),
        (LLAMA3, '{"age": 3}'),
        (QWEN_CODER, "<tool_call><function=\n"),
        (MISTRAL_LIST, "[TOOL_CALLS][oops]"),
    ],
)
def test_what_is_no_call_is_kept_exactly(syntax, text):
    assert parse(syntax, text) == parse(syntax, [text]) == ("", text, [])


def test_random_replies_parse_the_same_whole_and_by_character():
    rng = random.Random(0)
    syntaxes = [HERMES, LLAMA3, MISTRAL, MISTRAL_IDS, MISTRAL_LIST, FUNCTIONARY]
    for _ in range(1500):
        syntax, thinking = rng.choice(syntaxes), rng.random() < 0.2
        atoms = [*syntax.markers * 2, "<think>", "</think>", CALL, '{"name": "f"', '"arguments":', *'{}[],:"\\ \nf<']
        text = "".join(rng.choices(atoms, k=rng.randrange(14)))
        assert parse(syntax, text, thinking) == parse(syntax, [text], thinking)


def test_a_name_may_hold_any_character_of_a_tools_name():
    parser = ReplyParser(MISTRAL, {"files:read/all": {}})
    parser.push("[TOOL_CALLS]files:read/all[ARGS]{}")
    assert [call.name for call in parser.tool_calls] == ["files:read/all"]


def test_false_starts_are_not_read_again_without_end():
    text = '<tool_call>{"id":["\\"' * 5000
    assert parse(HERMES, [text]) == ("", text, [])


def test_deltas_come_as_soon_as_they_are_certain():
    parser = ReplyParser(HERMES)
    assert parser.push("<think>Hm") == [Reasoning("Hm")]
    assert parser.push("</think>Hi <tool") == [Content("Hi")]
    start, arguments = parser.push('_call>{"name": "f", "arguments": {"a')
    assert (start, arguments) == (CallStart(0, parser.tool_calls[0].id, "f"), CallArguments(0, '{"a'))


def test_only_its_own_markers_are_shown_to_the_parser():
    tokenizer = byte_tokenizer(["[TOOL_CALLS]", "[ARGS]", "[INST]", "</think>"])
    assert ReplyParser(MISTRAL).shown_ids(tokenizer) == {260, 261, 263}
    assert ReplyParser().shown_ids(tokenizer) == {263}
