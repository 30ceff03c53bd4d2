"""A regex, or a grammar in Lark, GBNF or yacc, compiled and then followed. The first byte picks which."""

from fuzz.common.text import follow, mutate_text
from pronk.engine.constraints import Grammar, Regex

_SEEDS = {
    "regex": r"(?i)[a-f\d]{1,4}(, ?é+|\.\w*?)?[^\s\p{L}]",
    "lark": 'start: item (", " item)* <|im_start|>?\nitem: WORD | "(" start ")" | %json {"type": "null"} | rest\n'
    'WORD: /[a-c]+/ & ~"ab"\nrest[lazy]: /.*/ ";"\n%ignore / /',
    "gbnf": 'root ::= item ("," item){0,3} <s>? # a\nitem ::= [a-c\\x41]+ | "(" root ")" | [^"\\n] . "\\u00e9"',
    "yacc": "%start s\n%%\nSKIP : '/ +/' ;\ns : %empty | s 'if' name \"+\" | '(' s ')' ; // a\nname : \"/[a-i]+/\" ;",
}
_WORDS = [*"()[]{}|*+?.\\\"'/:;<>~&^$-%#\n\r\0\x7f\x85\u2028", "{999999}", "{0}", "{2,1}", "~ 9", "..", '""', "::="]
_WORDS += ["<[1]>", "<[0-9999]>", "<[^5]>", "<[*]>", "<s>", "%lark {", "%regex {", "%json {", "%llguidance {}", "\\U"]
_WORDS += ["[max_tokens=1]", '[suffix="a"]', "[capture]", "%import common.INT", "(?x)", "(?-u)", "\\xff", "\\b", "%%"]


def seeds():
    yield from (bytes([number]) + text.encode() for number, text in enumerate(_SEEDS.values()))


def mutate(data, random):
    return data[:1] + mutate_text(data[1:], random, _WORDS)


def run(data, folder):
    kind, text = list(_SEEDS)[sum(data[:1]) % len(_SEEDS)], data[1:].decode(errors="replace")
    follow(Regex(text) if kind == "regex" else Grammar(text, kind), steps=20)
