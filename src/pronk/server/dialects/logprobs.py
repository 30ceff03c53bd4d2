"""Log-probabilities in OpenAI's two layouts."""

from collections.abc import Iterable, Sequence

from pronk.engine.results import Completion, Delta, TokenLogprob
from pronk.server.dialects.bodies import Json
from pronk.text.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no minus infinity
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def _bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token) if token < tokenizer.vocab_size else b""  # models pad their vocabulary


def _spelling(tokenizer: Tokenizer, token: int) -> str:
    data = _bytes(tokenizer, token)
    try:
        return data.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(tokenizer: Tokenizer, scores: Iterable[TokenLogprob]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        spelled = {"token": _spelling(tokenizer, token), "bytes": list(_bytes(tokenizer, token))}
        return {**spelled, "logprob": max(logprob, _LEAST)}

    content = [
        {**entry(score.token, score.logprob), "top_logprobs": [entry(*pair) for pair in score.top.items()]}
        for score in scores
    ]
    return {"content": content, "refusal": None}


class TextWriter:
    """The text and log-probabilities of one completion, whole or a delta at a time. `echo` comes before the text."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], echo: str | None) -> None:
        self._tokenizer, self._prompt, self._echo = tokenizer, prompt, echo
        self._decoder, self._offset = tokenizer.stream(prompt if echo is None else ()), 0

    def write(self, out: Completion | Delta, prompt_scores: Sequence[TokenLogprob | None] | None) -> Json:
        echo, self._echo = self._echo, None
        text = (echo or "") + out.text
        if out.logprobs is None:
            return {"text": text, "logprobs": None}
        rows: list[tuple[object, ...]] = []
        if echo is not None:
            first = _spelling(self._tokenizer, self._prompt[0])  # nothing predicts it, and an added BOS is not shown
            rows.append((first, None, None, self._advance(self._prompt[0], special=echo.startswith(first))))
            rows += [self._row(score, special=True) for score in prompt_scores or () if score]
        rows += [self._row(score, special=False) for score in out.logprobs]
        return {"text": text, "logprobs": {name: [row[n] for row in rows] for n, name in enumerate(_COLUMNS)}}

    def _row(self, score: TokenLogprob, special: bool) -> tuple[object, ...]:
        tokenizer, top = self._tokenizer, dict[str, float]()
        for token, logprob in (*score.top.items(), (score.token, score.logprob)):
            top.setdefault(_spelling(tokenizer, token), max(logprob, _LEAST))  # of two spelled alike, the best
        return _spelling(tokenizer, score.token), max(score.logprob, _LEAST), top, self._advance(score.token, special)

    def _advance(self, token: int, special: bool) -> int:
        start = self._offset
        self._offset += len(self._decoder.push(token, special))
        return start
