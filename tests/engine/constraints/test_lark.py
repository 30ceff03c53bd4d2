from string import printable
from xml.etree import ElementTree

import lark
import pytest

from pronk.engine.constraints import Choice, Grammar, JsonSchema, Regex
from pronk.errors import OptionError
from tests.engine.constraints.walks import walker
from tests.shared import data


def test_the_grammar_of_lark_generates_what_lark_accepts():
    grammar = Grammar.from_file(data("grammars/lark/lark.lark"))
    greedy = grammar.text.replace("*?/", "*/").replace("+?", "+")  # a lazy quantifier allows the same texts
    parser = lark.Lark(greedy, lexer="dynamic_complete", ambiguity="forest")
    for text in walker().outputs(grammar, 12, favourites=':::")]}a|', closers=':")]}', wander=8, limit=60):
        parser.parse(text)


def test_the_grammar_of_rfcs_generates_xml():
    grammar = Grammar.from_file(data("grammars/lark/rfc.lark"))
    assert walker().accepts(grammar, data("grammars/lark/rfc.xml").read_text(encoding="utf-8"))
    for text in walker("smollm2").outputs(grammar, 6, favourites=["</", ">", "></", '">', '"'], wander=0, limit=600):
        # The grammar lets an attribute repeat and text hold any character, so only the tags are compared with XML.
        tags = "".join(f"<{part.split('>')[0].split(' ')[0]}>" for part in text.split("<")[1:])
        assert ElementTree.fromstring(tags).find("front/title") is not None


def test_only_a_real_schema_is_rewritten():
    grammar = Grammar('start: "%json {" /%json \\{/ x // %json {\nx: %json {"const": {"a": [1, 2]}}')
    assert walker().walk(grammar, 0) == '%json {%json {{"a": [1, 2]}'


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("b: c", 'unknown name: "c"'),
        ("b: (", "Expected"),
        ("b: /a(/", "unclosed group"),
        ("b: <|nothing|>", "unknown special token"),
        ("B: B", "refers to itself"),
        ('b: %json {"uniqueItems": true}', "uniqueItems"),
        ("b: %json {'type'}", "not JSON"),
        ("b[temperature=0.5]: /a/", "temperature"),
    ],
)
def test_an_error_gives_its_line(rule, cause):
    with pytest.raises(OptionError, match=f"^line 5 [^\n]*{cause}[^\n]*$"):
        walker().compiler.start(Grammar(f'start: a b\na: %json {{\n"type": "null"\n}}\n{rule}\n'))


def chain(rule, last, length):
    return "\n".join([*(rule.format(i, i + 1) for i in range(length)), last.format(length)])


def references(length):
    return {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)} | {length: {}}}


RUNAWAYS = {
    "endless": lambda: Grammar('start: "a" start'),
    "empty": lambda: Grammar('start: start "a"'),
    "empty yacc": lambda: Grammar("s : s 'a' ;", "yacc"),
    "copies of yacc rules": lambda: Grammar(
        "s : s s s" + "".join(f"| '{c}' | '{c}{c}'" for c in printable[:62]) + ";", "yacc"
    ),
    "long fixed text": lambda: Regex("a{1000000000}"),
    "optional parts": lambda: Regex("a?" * 50_000),
    "optional parts in a schema": lambda: JsonSchema({"pattern": "a?" * 50_000}),
    "doubling": lambda: Grammar("start: A0\n" + chain("A{0}: A{1} A{1}", 'A{}: "a"?', 40)),
    "long chain": lambda: Grammar("start: a0\n" + chain("a{}: a{}", 'a{}: "a"', 50_000)),
    "long chain of references": lambda: JsonSchema(references(40_000)),
    "brackets": lambda: Grammar("start: " + "(" * 20_000),
    "brackets in a regex": lambda: Regex("(" * 20_000 + ")" * 20_000),
    "nested schema": lambda: JsonSchema('{"items": ' * 100_000),
    "product of schemas": lambda: JsonSchema(
        {"allOf": [{"anyOf": [{"required": [f"{x}{i}"]} for x in "ab"]} for i in range(40)]}
    ),
    "size": lambda: Choice(["a" * 1_000_000] * 3),
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_is_refused_in_one_line(name):
    with pytest.raises(OptionError, match=r"^.{10,500}$"):
        walker().compiler.start(RUNAWAYS[name]())


def test_chains_within_the_limit_do_not_overflow_the_stack():
    assert walker().accepts(Grammar("start: a0\n" + chain("a{}: a{}", 'a{}: "a"', 29_000)), "a")
    assert walker().accepts(Grammar("root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "gbnf"), "a")
    assert walker().accepts(JsonSchema(references(29_000)), "1")
