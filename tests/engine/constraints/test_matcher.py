import pickle
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pronk.engine.constraints import Choice, ConstraintCompiler, Grammar, JsonSchema, Regex, compiler
from pronk.errors import OptionError
from tests.engine.constraints.walks import TOKENIZERS, walker

every_tokenizer = pytest.mark.parametrize("name", TOKENIZERS)


@every_tokenizer
@pytest.mark.parametrize(
    "pattern",
    [
        r"\d{3}-\d{4}",
        r" ?(yes|no)",
        r"^[\w.]{1,9}@a/b\.(com|org)$",
        "[é-ü日本😀]{2,5}",
        r"a+a\s\S",
        "(?i)ab?",
        "#.?",
        "",
    ],
)
def test_outputs_match_the_regex(name, pattern):
    for text in walker(name).outputs(Regex(pattern), 8):
        assert re.fullmatch(pattern, text, re.ASCII)


@every_tokenizer
def test_the_mask_holds_exactly_the_tokens_that_fit(name):
    w = walker(name)
    fitting = {token for token, piece in enumerate(w.pieces) if re.fullmatch(rb"[a-z </>|]{1,6}", piece)}
    matcher = w.compiler.start(Regex("[a-z </>|]{1,6}"))
    assert w.allowed(matcher) == fitting - w.tokenizer.special_ids
    matcher.consume(w.ids[b"a"])
    assert w.allowed(matcher) & w.tokenizer.special_ids == w.tokenizer.end_ids
    assert not matcher.finished


@pytest.mark.parametrize(
    "constraint",
    [
        Regex("[a-zé ]{2,9}"),
        JsonSchema({"properties": {"the end": {"maxLength": 3}}, "required": ["the end"], "type": "object"}),
        Grammar('start: /[a-z]+/ (<s> | <[5-9]>) " the"?'),
        Grammar("SKIP: '/ +/'; s: 'the' '/[a-z]+/' | s ',' s;", "yacc"),
    ],
)
def test_asking_after_one_token_agrees_with_the_mask(constraint):
    w, rng = walker(), random.Random(0)
    matcher = w.compiler.start(constraint)
    for _ in range(30):
        for token in matcher.forced_tokens():
            matcher.consume(token)
        if matcher.finished:
            matcher = w.compiler.start(constraint)
            continue
        asked = set(filter(matcher.allows, range(w.vocab_size)))
        assert asked == w.allowed(matcher)
        matcher.consume(rng.choice(sorted(asked)))


@every_tokenizer
def test_every_choice_and_nothing_else_comes_out(name):
    strings = ["no", "nor", "", ' a "b"\\\n', "\x7f😀", "</s>", "<|im_end|>", "a▁b", "e\u0301"]
    assert set(walker(name).outputs(Choice(strings), 150)) == set(strings)


@every_tokenizer
@pytest.mark.parametrize("text", ["Once upon a time, there", " was a  girl\n\nnamed Lily.", '{"naïve": 日本}'])
def test_forced_text_is_tokenized_as_it_is_in_the_middle_of_a_text(name, text):
    w = walker(name)
    matcher = w.compiler.start(Choice([text]))
    forced = matcher.forced_tokens()
    assert forced == w.tokenizer.encode("7\n7" + text)[len(w.tokenizer.encode("7\n7")) :]
    assert matcher.forced_tokens() == forced
    for token in forced:
        assert w.allowed(matcher) == {token}
        matcher.consume(token)
    assert matcher.finished
    assert w.allowed(matcher) == w.tokenizer.end_ids
    assert matcher.forced_tokens() == []


def test_forcing_stops_short_of_a_token_that_could_grow():
    w = walker("smollm2")
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    assert w.text(w.compiler.start(JsonSchema(schema)).forced_tokens()) == '{"name":'


def test_a_grammar_names_special_tokens_and_schemas():
    w = walker("smollm2")
    grammar = Grammar('start: <|im_start|> call\ncall: %json {"type": "array", "items": {"const": 1}, "minItems": 2}')
    matcher = w.compiler.start(grammar)
    assert w.allowed(matcher) == {w.tokenizer.token_id("<|im_start|>")}
    for text in w.outputs(grammar, 5):
        assert re.fullmatch(r"<\|im_start\|>\[1(, 1)+\]", text)


def test_an_ordinary_token_that_ends_the_reply_is_never_text():
    w = walker()
    end = w.ids[b" the"]
    matcher = ConstraintCompiler(w.tokenizer, w.vocab_size, [end]).start(Regex("[a-z ]+"))
    assert end not in w.allowed(matcher)
    matcher.consume(w.ids[b"a"])
    assert end in w.allowed(matcher)


def test_matchers_and_copies_are_independent():
    w = walker()
    first, second = w.compiler.start(Regex("[ab][01]")), w.compiler.start(Regex("[ab][01]"))
    at_start, copy = w.allowed(first), first.copy()
    first.consume(w.ids[b"a"])
    assert w.allowed(second) == w.allowed(copy) == at_start != w.allowed(first) == w.allowed(first.copy())


def test_a_failed_matcher_never_offers_to_end():
    w = walker()
    matcher = w.compiler.start(Regex("ab"))
    with pytest.raises(OptionError, match="cannot be followed"):
        matcher.consume(w.ids[b"x"])
    assert not matcher.finished
    with pytest.raises(OptionError, match="cannot be followed"):
        w.mask(matcher)


def test_a_byte_that_the_vocabulary_lacks_is_an_error():
    w = walker("smollm2")
    assert b"\x04" not in w.ids
    with pytest.raises(OptionError):
        w.walk(Choice(["one\x04two"]), 0)


def test_the_most_recent_grammars_are_cached(monkeypatch):
    compiled = []

    class Counted(Regex):
        def to_lark(self):
            compiled.append(self.pattern)
            return super().to_lark()

    monkeypatch.setattr(compiler, "CACHED_GRAMMARS", 2)
    w = walker()
    fresh = ConstraintCompiler(w.tokenizer, w.vocab_size, w.tokenizer.end_ids)
    for pattern in "abacab":
        fresh.start(Counted(pattern))
    assert compiled == list("abcb")


def test_threads_share_a_compiler():
    w = walker()
    words = [f"word {number % 40}" for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda word: w.walk(Choice([word]), 0), words)) == words


@pytest.mark.parametrize("constraint", [Regex("a"), Choice(["a"]), JsonSchema({}), Grammar("a: 'a';", "yacc")])
def test_constraints_survive_pickling(constraint):
    assert pickle.loads(pickle.dumps(constraint)).to_lark() == constraint.to_lark()


def test_importing_is_light():
    code = "import sys, pronk.engine.constraints; print({'llguidance', 'pydantic', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
