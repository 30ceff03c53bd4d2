import asyncio
import json

import jsonschema
import pytest

import pronk
from pronk.api.chat import Turn
from pronk.engine.constraints import ConstraintCompiler
from pronk.errors import OptionError
from pronk.text.chat import ChatTemplate
from pronk.text.reply import CallStart, Content, Reasoning
from tests.shared import data, smollm2
from tests.text.support import WEATHER, byte_tokenizer

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STRICT = {**WEATHER["function"], "strict": True}


@pytest.fixture(scope="module")
def model():
    with pronk.load(smollm2()) as model:
        yield model


def test_chat_continues_the_prompt_that_transformers_makes(model):
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(smollm2()).apply_chat_template(QUESTION, add_generation_prompt=True)
    out, expected = model.chat(QUESTION, temperature=0), model.generate(prompt["input_ids"], temperature=0)
    assert (out.text, out.tokens, out.n_prompt_tokens) == (expected.text, expected.tokens, len(prompt["input_ids"]))
    assert "Paris" in out.text and out.message == {"role": "assistant", "content": out.text}
    assert model.chat(QUESTION[0]["content"], temperature=0).text == out.text


def test_every_form_gives_the_same_reply(model):
    options = {"constraint": pronk.Regex("<think>[a-z]{9}</think>[a-z]{9}"), "seed": 1}

    async def ask():
        return await model.achat(QUESTION, **options), [p async for p in await model.astream_chat(QUESTION, **options)]

    out, pieces = model.chat(QUESTION, **options), list(model.stream_chat(QUESTION, **options))
    awaited, awaited_pieces = asyncio.run(ask())
    assert (awaited.text, awaited.reasoning, awaited_pieces) == (out.text, out.reasoning, pieces)
    for kind, text in ((Reasoning, out.reasoning), (Content, out.text)):
        assert "".join(piece.text for piece in pieces if isinstance(piece, kind)) == text and len(text) == 9


def test_a_required_call_fits_its_schema_and_can_be_answered(model):
    with model.stream_chat(QUESTION, tools=[WEATHER], tool_choice="required", temperature=0) as stream:
        (start,) = [piece for piece in stream if isinstance(piece, CallStart)]
        out = stream.result()
    (call,) = out.tool_calls
    assert (call.id, call.name, out.text, out.parsed) == (start.id, "weather", "", None)
    jsonschema.validate(json.loads(call.arguments), WEATHER["function"]["parameters"])
    messages = [*QUESTION, out.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
    assert model.chat(messages, tools=[WEATHER], max_tokens=1).n_cached_tokens > out.n_prompt_tokens - 16


def test_a_constraint_binds_the_answer_and_not_open_reasoning(model, monkeypatch):
    source = "{{ messages[0].content }}\n<think>\n"
    monkeypatch.setattr(model, "template", ChatTemplate(model.tokenizer, source))
    out = model.chat(QUESTION, constraint=pronk.JsonSchema({"enum": [[1], [2]]}))
    assert out.parsed in ([1], [2]) and not out.reasoning


def test_a_templates_stop_strings_join_the_callers():
    template = ChatTemplate.resolve(byte_tokenizer(), "chatml")
    assert template.stops and Turn(template, "Hi", {"stop": "."}).request.options["stop"] == [".", *template.stops]
    assert Turn(template, "Hi", {"stop": {"."}}).request.options["stop"] == [".", *template.stops]


def accepts(turn, tokenizer, text):
    matcher = ConstraintCompiler(tokenizer, tokenizer.vocab_size, [2]).start(turn.request.options["constraint"])
    try:
        for part in tokenizer.split(text):
            for token in (
                [part] if isinstance(part, int) else [259 if byte == 32 else byte + 3 for byte in part.encode()]
            ):
                matcher.consume(token)
        matcher.consume(2)
    except OptionError:
        return False
    return True


HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": ARGUMENTS}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "specials", "call"),
    [
        ("*Qwen2.5*", [], HERMES_CALL),
        ("*Qwen2.5*", ["<tool_call>", "</tool_call>", "<think>", "</think>"], HERMES_CALL),
        ("*Llama-3.1*", ["<|python_tag|>"], '{"name": "weather", "parameters": ARGUMENTS}'),
        ("*Nemo-Instruct*", ["[TOOL_CALLS]"], '[TOOL_CALLS][{"name": "weather", "arguments": ARGUMENTS}]'),
    ],
)
def test_optional_calls_are_held_to_what_was_asked(name, specials, call):
    tokenizer = byte_tokenizer(specials)
    template = ChatTemplate.resolve(tokenizer, next(data("chat-templates").glob(name)))
    good, bad = (call.replace("ARGUMENTS", arguments) for arguments in ('{"city": "Rome"}', '{"town": "Rome"}'))

    def accepted(*texts, **options):
        return [accepts(Turn(template, "Hi", options), tokenizer, text) for text in texts]

    assert accepted("Hello <b>", "<think>Hmm</think>Hello", good, bad, tools=[STRICT]) == [True, True, True, False]
    assert accepted(good, good + good, tools=[WEATHER], parallel_tool_calls=False) == [True, False]
    assert accepted("yes", good, "Hello", tools=[WEATHER], constraint=pronk.Choice(["yes"])) == [True, True, False]
    assert Turn(template, "Hi", {"tools": [WEATHER]}).request.options.get("constraint") is None


@pytest.mark.parametrize(
    ("options", "option"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": "weather"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"name": "other"}}, "tool_choice"),
        ({"template_variables": {"tools": []}}, "template_variables"),
        ({"temperatur": 1}, "temperatur"),
    ],
)
def test_a_wrong_option_is_named(model, options, option):
    with pytest.raises(OptionError) as raised:
        model.chat(QUESTION, **options)
    assert raised.value.option == option


def test_a_model_without_a_template_or_infill_tokens_says_so(model):
    with pytest.raises(pronk.Error, match="no chat template"):
        Turn(None, "Hi", {})
    with pytest.raises(pronk.Error, match="cannot fill in the middle"):
        model.infill("a", "b")
