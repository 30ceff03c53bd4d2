import pytest

from pronk.engine.constraints import Choice, Grammar, JsonSchema, Regex
from pronk.errors import OptionError
from tests.engine.constraints.walks import walker

FILES = {
    "g.lark": '// note\nstart: "\\"" word\nword: "é\\""\n',
    "g.gbnf": '# note\nroot ::= "\\"" word\nword ::=\n  "é\\""\n',
    "g.y": "// note\n%start s\n%%\ns : '\"' word ;\nword : 'é\"' ;\n",
    "s.json": '{\n  "const": "é"\n}\n',
}
SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no last newline": str.rstrip,
    "padded": lambda text: "\n\n" + text.replace("\n", " \t\n") + "\n\n",
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("suffix", ["", ".txt"])
@pytest.mark.parametrize("name", FILES)
def test_files_as_editors_save_them(tmp_path, name, suffix, saved):
    (path := tmp_path / (name + suffix)).write_bytes((text := SAVED[saved](FILES[name])).encode())
    constraint = (JsonSchema if name == "s.json" else Grammar).from_file(path)
    typed = JsonSchema(text) if name == "s.json" else Grammar(text, constraint.syntax)
    assert walker().walk(constraint, 0) == walker().walk(typed, 0) == '"é"'


def test_unreadable_files(tmp_path):
    with pytest.raises(OptionError, match=r"cannot read .*g\.lark"):
        Grammar.from_file(path := tmp_path / "g.lark")
    path.write_text(FILES["g.lark"], encoding="utf-16")
    with pytest.raises(OptionError, match="save it as UTF-8"):
        Grammar.from_file(path)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "a+", "not str"),
        (lambda: Regex(3), "must be a string"),
        (lambda: Regex("\ud800"), "surrogate"),
        (lambda: Regex("a\\"), "backslash"),
        (lambda: Regex("(a"), "^the regex is refused.*unclosed group$"),
        (lambda: Regex(r"(a)\1"), "backreferences"),
        (lambda: Regex("(?x)a\nb"), "flag x"),
        (lambda: Choice("yes"), "list of strings"),
        (lambda: Choice([]), "empty"),
        (lambda: Choice([1]), "must be a string"),
        (lambda: Grammar("", "ebnf"), "ebnf"),
        (lambda: Grammar(""), "start"),
        (lambda: Grammar('{"grammars": [{"json_schema": {}}]}'), "line 1"),
        (lambda: Grammar("", "gbnf"), "root"),
        (lambda: Grammar("", "yacc"), "no rules"),
    ],
)
def test_bad_arguments(make, cause):
    with pytest.raises(OptionError, match=cause):
        walker().compiler.start(make())


@pytest.mark.parametrize("kind", [Grammar, JsonSchema])
@pytest.mark.parametrize("path", [None, "a\0b"])
def test_what_is_no_path_is_refused(kind, path):
    with pytest.raises(OptionError, match="not a path"):
        kind.from_file(path)
