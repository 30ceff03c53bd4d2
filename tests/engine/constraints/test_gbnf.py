import itertools
import json
import random
import re

import lark
import pytest

from pronk.engine.constraints import Grammar, lexemes
from pronk.errors import OptionError
from tests.engine.constraints.walks import walker
from tests.shared import data

LETTERS = "aéè"  # the last two start with the same byte
LONGEST = 4


def joined(heads, tails):
    return {head + tail for head in heads for tail in tails if len(head + tail) <= LONGEST}


def random_expression(rng, depth):
    """GBNF, and a function from the short sentences of each rule to its own."""
    kind = rng.choice(["text", "set", "rule"] + ["row", "row", "either", "repeat"] * depth)
    if kind == "text":
        text = "".join(rng.choices(LETTERS, k=rng.randrange(3)))
        return f'"{text}"', lambda _: {text}
    if kind == "set":
        members = "".join(rng.sample(LETTERS, 2))
        return f"[{members}]", lambda _: set(members)
    if kind == "rule":
        name = rng.choice(["root", "other"])
        return name, lambda rules: rules[name]
    (a, first), (b, second) = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    if kind == "row":
        return f"{a} {b}", lambda rules: joined(first(rules), second(rules))
    if kind == "either":
        return f"({a} | {b})", lambda rules: first(rules) | second(rules)
    mark, least, most = rng.choice([("*", 0, 5), ("+", 1, 5), ("?", 0, 1), ("{2}", 2, 2), ("{1,3}", 1, 3)])
    return f"({a}){mark}", lambda rules: set().union(
        *list(itertools.accumulate([first(rules)] * most, joined, initial={""}))[least:]
    )


@pytest.mark.parametrize("seed", range(120))
def test_a_random_grammar_keeps_its_language(seed):
    rng = random.Random(seed)
    rules = {name: random_expression(rng, 3) for name in ("root", "other")}
    grammar = Grammar("\n".join(f'{name} ::= {text} | "a"' for name, (text, _) in rules.items()), "gbnf")
    known = {name: set() for name in rules}
    while known != (known := {name: sentences(known) | {"a"} for name, (_, sentences) in rules.items()}):
        pass
    texts = ["".join(letters) for size in range(LONGEST + 1) for letters in itertools.product(LETTERS, repeat=size)]
    assert {text for text in texts if walker().accepts(grammar, text)} == known["root"]


def checker(text):
    """The grammar for Lark's own Earley parser, character by character."""

    def convert(word):
        if word[0] in '"[':
            return "/" + word.replace("/", r"\/") + "/" if word[0] == "[" else word
        if word[0] == "{":
            return "~" + word[1:-1].replace(",", "..")
        return {"::=": ":", "#": ""}.get(word if word[0] != "#" else "#", word.lower().replace("-", "_"))

    words = r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[\d,]+\}|#.*|::=|[\w-]+'
    rules = re.split(r"\n(?=[\w]+ *:)", re.sub(words, lambda word: convert(word[0]), text))
    return lark.Lark("\n".join(rule.replace("\n", " ") for rule in rules), start="root", ambiguity="forest")


@pytest.mark.parametrize("name", ["tok512", "smollm2"])
@pytest.mark.parametrize(
    "stem", ["arithmetic", "c", "chess", "english", "japanese", "json", "json_arr", "list", "vllm-sql"]
)
def test_sample_grammars_generate_what_a_parser_accepts(stem, name):
    grammar = Grammar.from_file(data(f"grammars/gbnf/{stem}.gbnf"))
    parser = checker(grammar.text)
    for text in walker(name).outputs(grammar, 4, favourites='"]})(;=\n', limit=150):
        parser.parse(text)
        if stem.startswith("json"):
            json.loads(text)


@pytest.mark.parametrize(
    ("rules", "good", "bad"),
    [
        (r'root ::= "\u00e9\x41\U0001F600\[\"" [\]\-^] [&&/] .', 'éA😀["-&\n', 'éA😀["a&\n'),
        ("root ::= fooBar foo-bar start\nfooBar ::= [a]\nfoo-bar ::= [b]\nstart ::= [c]", "abc", "aac"),
        ('root ::= [+-] [^a-c] "x"{2,} "y"{0} # "z"', "-dxxx", "-dx"),
        ('root ::= "a"\n  | "(" root ")"', "((a))", "((a)"),
    ],
)
def test_syntax(rules, good, bad):
    assert walker().accepts(Grammar(rules, "gbnf"), good)
    assert not walker().accepts(Grammar(rules, "gbnf"), bad)


def test_special_tokens():
    assert walker("smollm2").walk(Grammar('root ::= "a" <|im_start|> "b"', "gbnf"), 0) == "a<|im_start|>b"


def test_a_json_string_is_one_lexeme():
    """Character by character, a mask would take a hundred times as long."""
    assert not re.search(r"(?m)^r\d+:.*/\[\^", Grammar.from_file(data("grammars/gbnf/json.gbnf")).to_lark())


def test_a_grammar_too_hard_to_analyse_goes_by_characters(monkeypatch):
    monkeypatch.setattr(lexemes, "_MAX_STEPS", 10)
    grammar = Grammar('root ::= [a-z]+ "z" | "<" root ">"', "gbnf")
    assert "T" not in grammar.to_lark()
    assert walker().accepts(grammar, "<azz>")


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("a ::= b", "b is not defined"),
        ('a ::= ("x"\n\nb ::= "y"', "never closed"),
        ('a ::= "x")', "closes nothing"),
        ('a ::= "x', "cannot read"),
        (r'a ::= "\q"', "escape"),
        (r'a ::= "\ud800"', "escape"),
        ("a ::= [z-a]", "backwards"),
        ("a ::= *", "nothing before"),
        ('a ::= "x"{3,2}', "in order"),
    ],
)
def test_an_error_gives_its_line(rule, cause):
    with pytest.raises(OptionError, match=f"line 3 .*{cause}"):
        walker().compiler.start(Grammar(f"# comment\nroot ::= a\n{rule}\n", "gbnf"))
