import json
import random
from types import SimpleNamespace

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from pronk.errors import OptionError
from pronk.text import tools
from pronk.text.call_grammars import call_grammar
from pronk.text.reply import ReplyParser
from tests.shared import data
from tests.text.support import WEATHER, byte_tokenizer, tagged

CLOCK = {"type": "function", "function": {"name": "clock"}}
SYNTAXES = ["HERMES", "LLAMA3", "MISTRAL_LIST", "MISTRAL_IDS", "MISTRAL", "FUNCTIONARY", "QWEN_CODER"]


class Bytes(SimpleNamespace):
    def __call__(self, text):
        return [3 + byte for byte in text]


def new_matcher(tokenizer, grammar):
    tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
    vocabulary = Bytes(tokens=tokens, eos_token_id=2, bos_token_id=None, special_token_ids=[*tokenizer.special_ids])
    return LLMatcher(LLTokenizer(TokenizerWrapper(vocabulary)), grammar, log_level=0)


def random_reply(tokenizer, grammar, rng):
    """The text of tokens drawn at random from those that the grammar allows."""
    matcher = new_matcher(tokenizer, grammar)
    ids = []
    while not matcher.is_stopped():
        ids.append(rng.choice([token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]))
        matcher.consume_token(ids[-1])
    assert not matcher.is_error(), matcher.get_error()
    return tokenizer.decode([token for token in ids if token != 2], special=True)


@pytest.mark.parametrize(
    ("template", "syntax"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", tools.HERMES),
        ("qwen3", tools.HERMES),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", tools.HERMES),
        ("meta-llama-Llama-3.1-8B-Instruct", tools.LLAMA3),
        ("meta-llama-Llama-3.2-3B-Instruct", tools.LLAMA3),
        ("mistralai-Mistral-Nemo-Instruct-2407", tools.MISTRAL_LIST),
        ("meetkai-functionary-medium-v3.1", tools.FUNCTIONARY),
        ("meetkai-functionary-medium-v3.2", None),
    ],
)
def test_the_syntax_is_read_from_the_template(template, syntax):
    assert tools.detect_syntax(data(f"chat-templates/{template}.jinja").read_text(encoding="utf-8")) is syntax


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("syntax", SYNTAXES)
def test_forced_calls_parse_and_fit_their_schema(syntax, special):
    syntax, rng = getattr(tools, syntax), random.Random(0)
    tokenizer = byte_tokenizer([marker for marker in syntax.markers if special and marker != ">"])
    for name, expected in ((None, {"weather", "clock"}), ("weather", {"weather"})):
        grammar = call_grammar(syntax, tokenizer, [WEATHER, CLOCK], name=name, parallel=name is None)
        calls = []
        for _ in range(8):
            parser = ReplyParser(syntax, {"weather": WEATHER["function"]["parameters"], "clock": {}})
            parser.push(random_reply(tokenizer, grammar, rng))
            parser.flush()
            assert parser.content == ""
            assert len(parser.tool_calls) == 1 or (parser.tool_calls and name is None)
            calls += parser.tool_calls
        assert {call.name for call in calls} == expected
        for call in calls:
            schema = WEATHER["function"]["parameters"] if call.name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(call.arguments), schema)


def test_a_syntax_that_only_mentions_the_hermes_tag_is_not_taken_for_it():
    assert tools.detect_syntax("<tool_call>\n<function=f>\n<parameter=a>") is tools.QWEN_CODER
    assert tools.detect_syntax('<tool_call><invoke name="f">') is None
    assert tools.detect_syntax("within <tool_call></tool_call> tags: <tool_calls>[") is None


def test_forced_calls_keep_their_tags_where_the_schema_allows():
    properties = {
        "unit": {"type": "string", "enum": ["C", "F"]},
        "days": {"type": "integer", "maximum": 9},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    }
    schema = {"type": "object", "properties": properties, "required": ["unit"]}
    tokenizer = byte_tokenizer(add_space_prefix=False)
    grammar = call_grammar(tools.QWEN_CODER, tokenizer, [{"name": "f", "parameters": schema}])

    def accepted(**values):
        matcher = new_matcher(tokenizer, grammar)
        return matcher.consume_tokens([3 + byte for byte in tagged(**values).encode()]) and matcher.is_accepting()

    assert accepted(unit="C") and accepted(unit="F", days=3, note='a\n"b"') and accepted(unit="F", note="")
    assert not (accepted() or accepted(unit="K") or accepted(unit="C", days=10) or accepted(unit="C", other=1))


@pytest.mark.parametrize("specials", [[], ["</think>"]])
def test_an_open_think_tag_is_closed_before_the_call(specials):
    tokenizer = byte_tokenizer(specials, add_space_prefix=False)
    grammar = call_grammar(tools.HERMES, tokenizer, [CLOCK], thinking=True)
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    for text, accepted in ((f"Hm.\nSo.</think>\n\n{call}", True), (call, False), ("</think>No", False)):
        matcher = new_matcher(tokenizer, grammar)
        assert (matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()) == accepted


def test_bad_tools_are_refused():
    tokenizer = byte_tokenizer()
    with pytest.raises(OptionError, match="no tool is named 'x'"):
        call_grammar(tools.HERMES, tokenizer, [CLOCK], name="x")
    with pytest.raises(OptionError, match="cannot spell"):
        call_grammar(tools.MISTRAL, tokenizer, [{"name": "a[b"}])
    with pytest.raises(OptionError, match="two tools"):
        call_grammar(tools.HERMES, tokenizer, [CLOCK, CLOCK])
    with pytest.raises(OptionError, match="must be JSON"):
        call_grammar(tools.HERMES, tokenizer, [{"name": "f", "parameters": {"enum": {1}}}])
    with pytest.raises(OptionError, match=r"tools\[0\]"):
        call_grammar(tools.HERMES, tokenizer, [{"type": "web_search"}])
