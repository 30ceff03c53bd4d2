"""A reply's text: streamed, it must parse and stop as it does whole. The first byte picks the syntax."""

from random import Random

from fuzz.common.text import mutate_text
from pronk.text import tools
from pronk.text.reply import ReplyParser
from pronk.text.stops import StopFilter

_SYNTAXES = [value for value in vars(tools).values() if isinstance(value, tools.ToolSyntax)]
_SCHEMAS = {"f": {"properties": {"a": {"type": "string"}, "b": {"type": "array"}, "c": {"type": ["string", "null"]}}}}
_WORDS = [marker for syntax in _SYNTAXES for marker in syntax.markers]
_WORDS += ["<think>", "</think>", '"name"', '"arguments"', '"id"', "\\ud800", "NaN", *'{}[],:"\\ \n<']


def seeds():
    call = '{"name": "f", "arguments": {"a": ["}\\"", 1]}}'
    tagged = "".join(f"<parameter={key}>\n[1]\n</parameter>\n" for key in "abcd")
    for number, syntax in enumerate(_SYNTAXES):
        body = f"f{syntax.name_end}{call}" if syntax.name_end else f"[{call}]" if syntax.listed else call
        body = f"<function=f>\n{tagged}</function>" if syntax.tagged else body
        yield bytes([number]) + f"<think>a</think> b {syntax.opening}{body}{syntax.closing}".encode()


def mutate(data, random):
    return data[:1] + mutate_text(data[1:], random, _WORDS)


def _parse(syntax, pieces):
    parser = ReplyParser(syntax, _SCHEMAS)
    for piece in pieces:
        parser.push(piece)
    parser.flush()
    return parser.reasoning, parser.content, [(call.name, call.arguments.encode()) for call in parser.tool_calls]


def run(data, folder):
    syntax, text = _SYNTAXES[sum(data[:1]) % len(_SYNTAXES)], data[1:].decode(errors="replace")
    random = Random(len(data))
    cuts = sorted(random.randint(0, len(text)) for _ in range(len(text) // 3))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert _parse(syntax, pieces) == _parse(syntax, [text])

    stops = [stop for cut in cuts[-3:] if (stop := text[cut : cut + 4] + random.choice(["", "a"]))]
    found = min(((text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text), default=(0, None))
    stream = StopFilter(stops)
    assert "".join(map(stream.push, pieces)) + stream.flush() == text[: found[1]]
