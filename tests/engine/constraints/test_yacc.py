import itertools
import re
from functools import cache

import lark
import pytest
import regex

from pronk.engine.constraints import Grammar
from pronk.errors import OptionError
from tests.engine.constraints.walks import walker
from tests.shared import data

SMALL = """%start start
%%
SKIP : "/ +/" ;
start : %empty | start Item ;
Item : 'if' item | "+" '+' | "++" item | "/[fi]+f/" '+' ;  // items differ by case alone
item : "/[fi]+/" ;
"""


@cache
def checker(text):
    """Whether AICI would take a text: one lexer that never backs up, in front of Lark's Earley parser."""
    terminals, names = {}, {}

    def convert(word):
        if word[0][0] in "\"'":
            return terminals.setdefault(word[0][1:-1], f"T{len(terminals)}")
        return "" if word[0][0] in "/%" else names.setdefault(word[0], f"r{len(names)}")

    head, body = text.split("%%")[:2]
    rules = re.sub(r"""".+?"|'.+?'|//.*|%?\w+""", convert, body).replace("\n", " ").split(";")
    skipped = re.findall(r"T\d+", next(rule for rule in rules if rule.split()[0] == names["SKIP"]))
    is_regex = {source: len(source) > 2 and source[0] == source[-1] == "/" for source in terminals}
    patterns = {
        terminals[source]: regex.compile(source[1:-1].replace("*?", "*") if is_regex[source] else re.escape(source))
        for source in sorted(terminals, key=lambda source: (is_regex[source], -len(source)))
    }

    class Lexer(lark.lexer.Lexer):
        def __init__(self, _):
            pass

        def lex(self, rest):
            while rest:
                size = 0
                while size < len(rest) and any(p.fullmatch(rest[: size + 1], partial=True) for p in patterns.values()):
                    size += 1
                kind = next((kind for kind, p in patterns.items() if size and p.fullmatch(rest[:size])), None)
                if kind is None:
                    raise lark.LarkError(rest)
                if kind not in skipped:
                    yield lark.Token(kind, rest[:size])
                rest = rest[size:]

    source = "\n".join([*rules, "%declare " + " ".join(patterns)])
    parser = lark.Lark(source, start=names[re.search(r"%start (\w+)", head)[1]], lexer=Lexer, ambiguity="forest")

    def accepts(sample):
        try:
            parser.parse(sample)
        except lark.LarkError:
            return False
        return True

    return accepts


def c_grammar():
    return Grammar.from_file(data("grammars/yacc/c.y"))


def test_the_language_is_that_of_one_lexer():
    texts = ["".join(letters) for size in range(6) for letters in itertools.product("if+ ", repeat=size)]
    grammar = Grammar(SMALL, "yacc")
    assert [text for text in texts if walker().accepts(grammar, text)] == [*filter(checker(SMALL), texts)]


@pytest.mark.parametrize(
    ("program", "valid"),
    [
        ("int main(void) { return 0; }", True),
        ('\n/* a */ int*f(size_t n){while(n--)g("x\\n",\'c\',a/b,- -1);return"y";} // b\n', True),
        ("\n#include <stdio.h>\nint whiles, iff, int_;\n", True),
        ("int while;", False),
        ("int f() { goto size_t; }", False),
        ("int f() { gotox y; }", False),
        ("int f() { return &&x; }", False),
        ("int f() { return & &x; }", True),
        ("int f() { return 0 }", False),
    ],
)
def test_c_programs(program, valid):
    assert walker().accepts(c_grammar(), program) == checker(c_grammar().text)(program) == valid


@pytest.mark.parametrize("name", ["tok512", "llama", "smollm2"])
def test_random_c_parses(name):
    favourites = [*";;;;;)))]}} \n\"'(=+-&x1{", "*/", " int", " if", " return", "int", "else", " struct"]
    closers = [*";;;)))]]}}}}}}{\n\"'_t", "*/"]
    for text in walker(name).outputs(c_grammar(), 18, favourites=favourites, closers=closers, wander=20, limit=300):
        assert checker(c_grammar().text)(text), text


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("a : b ;", "b is not a rule"),
        ('a : "/(/" ;', "unclosed group"),
        ("a : 'x' { act(); } ;", "cannot read"),
        ("a : 'x' %prec b ;", "%prec is not supported"),
        ("a : 'x' b : 'y' ;", "semicolon"),
        ("a : 'x'", "semicolon"),
        ("a : ; SKIP : a ;", "SKIP"),
    ],
)
def test_an_error_gives_its_line(rule, cause):
    with pytest.raises(OptionError, match=f"line 3 .*{cause}"):
        walker().compiler.start(Grammar(f"%%\ns : a ;\n{rule}\n", "yacc"))
