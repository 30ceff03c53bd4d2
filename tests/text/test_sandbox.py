import pytest

from pronk.errors import OptionError
from pronk.text.sandbox import Template
from tests.shared import data

BIG = "{% set s = 'x' * 100000 %}"
GROW = "{%% set n = namespace(v=%s) %%}{%% for i in range(64) %%}{%% set n.v = %s %%}{%% endfor %%}{{ n.v }}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' * 10**10 }}",
        "{{ 10**10 * [0] }}",
        "{{ 'x'.ljust(10**10) }}",
        "{{ 'x' | center(10**10) }}",
        "{{ 'x' | indent(10**10) }}",
        "{{ [1] | batch(10**10, 0) | list }}",
        "{{ [1] | tojson(indent=10**10) }}",
        "{{ '%10000000000d' % 1 }}",
        "{{ '{:10000000000}'.format(1) }}",
        BIG + "{{ s.replace('x', s) }}",
        BIG + "{{ s | replace(new=s, old='') }}",
        BIG + "{{ s.join(s) }}",
        BIG + "{{ s | join(s) }}",
        BIG + "{% set t %}{% for i in range(100000) %}{{ s }}{% endfor %}{% endset %}",
        GROW % ("'x'", "n.v ~ n.v"),
        GROW % ("'x'", "n.v + n.v"),
        GROW % ("'x'", "[n.v, n.v]"),
        GROW % ("'x'", "dict(a=n.v, b=n.v)"),
        GROW % ("'\"'", "n.v | tojson"),
    ],
)
def test_runaway_memory_is_refused(source):
    with pytest.raises(OptionError, match="too much memory"):
        Template(source, "t").render({})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "too long"),
        (BIG + "{{ (s * 9).strip('y' * 900000 ~ 'x') }}", "too long"),
        (BIG + "{{ (s * 9).rfind(s ~ 'y' ~ s) }}", "too long"),
        ("{{ range(99999) | reject('in', range(99999) | list) | list }}", "too long"),
        ("{{ strftime_now('%1000000c' * 100000) }}", "too long"),
        (BIG + "{{ (s * 9) | wordwrap(1) }}", "No filter"),
        ("{{ 'é'.encode('punycode') }}", "unsafe"),
        ("{{ 1 | _budget('__init__') }}", "No filter"),
        ("".join(f"{{% set a{n} = 1 %}}" for n in range(1001)), "1,000 variables"),
        ("{{ ('f' * 100000) | int(base=16) > 0 }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        (GROW % ("3", "n.v * n.v"), "too large"),
        ("{{ '%*d' % (10**10, 1) }}", "width"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ [].append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ raise_exception('roles must\nalternate') }}", "t failed: roles must alternate"),
        ("\n{% if %}", "t, line 2"),
        ("{{" + "(" * 5000 + ")" * 5000 + "}}", "cannot be compiled"),
        ("x" * 200_001, "longer than"),
    ],
    ids=lambda value: value[:30],
)
def test_other_bad_templates_name_their_fault(source, cause):
    with pytest.raises(OptionError, match=cause):
        Template(source, "t").render({})


def test_the_limits_leave_jinja_as_it_is():
    source = "{% for a, b in [(1, 'x')] %}{% generation %}{{ '{}-{}'.format(a, b) }}{% endgeneration %}{% endfor %}"
    source += " {{ ', '.join(['a', 'b'] | map('upper')) }} {{ [1, 2] | sum }} {{ '%02d' % 7 }} {{ 'abc'[::-1] ~ 1 }}"
    assert Template(source, "t").render({}) == "1-x A, B 3 07 cba1"


def test_long_conversations_are_within_the_limits():
    template = Template(data("chat-templates/qwen3.jinja").read_text(encoding="utf-8"), "t")
    messages = [{"role": role, "content": "word " * 500} for role in ("user", "assistant") * 2000]
    assert template.render({"messages": messages}).count("<|im_start|>") == 4000
