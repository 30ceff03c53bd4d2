"""A chat template's source."""

from jinja2.defaults import DEFAULT_FILTERS

from fuzz.common.text import mutate_text, small_tokenizer
from pronk.text.chat import ChatTemplate
from pronk.text.templates import BUILT_IN

_CALL = {"id": "1", "name": "f", "arguments": {"a": [1]}}
_MESSAGES = [{"role": role, "content": "a<|im_end|>"} for role in ("system", "user", "assistant", "tool")]
_MESSAGES[2]["tool_calls"] = [_CALL]
_WORDS = [f"|{name}{arguments}" for name in DEFAULT_FILTERS for arguments in ("", "(10**9)", "(big)")]
_WORDS += [f".{name}({argument})" for name in dir(str) if "_" not in name for argument in ("", "10**9", "big")]
_WORDS += ["{{ big", "}}", "{% endfor %}", "{% for a in big %}", "*99999", "~big", "'\\ud800'", "[::-1]", "%big"] * 20


def seeds():
    yield from (template.source.encode() for template in BUILT_IN.values())
    yield b"{% set big = 'ab ' * 30000 %}{{ big|length }}{{ big[:9] }}{% set c = [big, 1] %}{{ c|length }}"
    yield (
        b"{% macro m(a) %}{{ a|tojson(indent=2) }}{% endmacro %}{% set n = namespace(v='') %}<tool_call>{{ m(tools) }}"
        b"{% for t in messages %}{% set n.v = n.v ~ t.content.replace('a', 'b') %}{{ t.tool_calls }}{% endfor %}"
        b"{% filter upper %}{{ n.v }}{{ strftime_now('%Y') }}{{ '{}'.format(range(9)|list) }}{% endfilter %}"
    )


def mutate(data, random):
    return mutate_text(data, random, _WORDS)


def run(data, folder):
    template = ChatTemplate(small_tokenizer(), data.decode(errors="replace"))
    template.encode(_MESSAGES, tools=[{"name": "f"}], token_limit=1000)
