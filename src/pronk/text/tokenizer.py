"""Text to token ids and back, whatever file the vocabulary came from."""

import codecs
import io
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from math import inf

from pronk.errors import ContextError, ModelFileError, OptionError
from pronk.text.encoder import Encoder
from pronk.text.vocabulary import BYTE, CONTROL, NORMAL, SPACE, UNKNOWN, USER_DEFINED, Prefix, Vocabulary, piece_bytes

# Files often name only one of the tokens that end a reply, or fail to mark them as special.
_END_SPELLINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>"),
    *("<EOT>", "▁<EOT>", "[EOT]"),
)
_END_SPELLINGS_IF_SPECIAL = ("</s>", "<eos>", "[EOS]")  # in Qwen and Gemma, </s> is HTML
_MARKER = re.compile(r"<[|｜].+[|｜]>|<start_of_turn>")  # DeepSeek's turn markers, for one, are not flagged as special
_SURROGATE = re.compile("[\ud800-\udfff]")
_COUNTED_EXCESS = 16_384  # a prompt that is over its limit by less is encoded whole, so that its length can be told


class Spellings:
    """Finds any of thousands of strings, which a regular expression would be slow to compile and to try."""

    def __init__(self, ids: dict[str, int]) -> None:
        self.ids = ids
        lengths: dict[str, set[int]] = {}
        for spelling in ids:
            lengths.setdefault(spelling[0], set()).add(len(spelling))
        self._lengths = {first: sorted(sizes, reverse=True) for first, sizes in lengths.items()}
        self._opening = re.compile("|".join(map(re.escape, {spelling[:2] for spelling in ids})) or "(?!)")

    def find(self, text: str, start: int) -> tuple[int, str] | None:
        """The position and text of the first match from `start` on; of several there, the longest."""
        while opening := self._opening.search(text, start):
            start = opening.start()
            for length in self._lengths[text[start]]:
                if (spelling := text[start : start + length]) in self.ids:
                    return start, spelling
            start += 1
        return None


class _TokenBytes(dict[int, bytes]):
    """The bytes of each token, worked out when first asked for. The `hidden` tokens have none."""

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int] = frozenset()) -> None:
        super().__init__(dict.fromkeys(hidden, b""))
        self._vocabulary = vocabulary

    def __missing__(self, token: int) -> bytes:
        last = len(self._vocabulary.pieces) - 1
        if not hasattr(token, "__index__") or not 0 <= token <= last:
            raise OptionError(f"token id {reprlib.repr(token)} is outside the vocabulary (0 to {last})")
        data = self[int(token)] = piece_bytes(self._vocabulary, token)
        return data


class Tokenizer:
    """A model's tokenizer. Safe to share between threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces, kinds, roles = vocabulary.pieces, vocabulary.kinds, vocabulary.roles
        if not pieces:
            raise ModelFileError(f"{vocabulary.name}: the vocabulary is empty")
        self.vocabulary = vocabulary
        self.vocab_size = len(pieces)
        self.bos_id = roles.get("bos")
        self.eos_id = roles.get("eos")
        self.adds_bos = vocabulary.adds_bos and self.bos_id is not None
        self.chat_templates = vocabulary.chat_templates
        self._ids = dict(zip(pieces, range(len(pieces)), strict=True))

        ends = {roles[role] for role in ("eos", "eot", "eom") if role in roles}
        ends |= set(self.token_ids(_END_SPELLINGS))
        ends |= {token for token in self.token_ids(_END_SPELLINGS_IF_SPECIAL) if kinds[token] == CONTROL}
        self.end_ids = frozenset(ends)
        for token in ends | ({self.bos_id} if self.bos_id is not None else set()):
            kinds[token] = CONTROL
        added = [token for token, kind in enumerate(kinds) if kind != NORMAL and kind <= USER_DEFINED and pieces[token]]
        for token in added:
            if _MARKER.fullmatch(pieces[token]):
                kinds[token] = CONTROL
        self.special_ids = frozenset(token for token in added if kinds[token] in (CONTROL, UNKNOWN))

        spaced = vocabulary.merges is None  # SentencePiece finds its own symbols after it has replaced spaces
        plain = {
            pieces[token].replace(SPACE, " ") if spaced else pieces[token]: token
            for token in added
            if token not in self.special_ids
        }
        self.specials = Spellings({pieces[token]: token for token in sorted(self.special_ids)})
        self._plain_added = Spellings(plain)
        self._all_added = Spellings(plain | self.specials.ids)
        ordinary = self._ids.copy()
        for token in self.special_ids - {roles.get("unk")}:
            ordinary.pop(pieces[token], None)
        self.encoder = Encoder(vocabulary, ordinary or self._ids)
        self._all_bytes, self._text_bytes = _TokenBytes(vocabulary), _TokenBytes(vocabulary, self.special_ids)

    def encode(self, text: str, *, bos: bool = False, special: bool = True, limit: int | None = None) -> list[int]:
        """The ids of `text`. With `special=False`, spellings of special tokens stay text.

        A text that is far longer than a context of `limit` tokens raises ContextError without being read to its end.
        """
        if not isinstance(text, str):
            raise OptionError(f"the text to encode must be a string, not {type(text).__name__}", "text")
        ids = self.encode_parts(self.split(text, special=special), limit=limit)
        return [self.bos_id, *ids] if bos and self.bos_id is not None else ids

    def split(self, text: str, *, special: bool = True) -> Iterator[str | int]:
        """The ids of the added tokens in `text`, and the text around them."""
        added = self._all_added if special else self._plain_added
        start = 0
        while found := added.find(text, start):
            position, spelling = found
            token = added.ids[spelling]
            yield text[start:position].rstrip() if token in self.vocabulary.strips_left else text[start:position]
            yield token
            start = position + len(spelling)
            while token in self.vocabulary.strips_right and text[start : start + 1].isspace():
                start += 1
        yield text[start:]

    def encode_parts(
        self, parts: Iterable[str | int], prefix: Prefix | None = None, limit: int | None = None
    ) -> list[int]:
        """Join ids and plain text. `prefix` overrides where a vocabulary that has a dummy space puts it."""
        if prefix is None or self.vocabulary.prefix is Prefix.NEVER:
            prefix = self.vocabulary.prefix
        most = inf if limit is None else limit + _COUNTED_EXCESS
        ids: list[int] = []
        for part in (part for part in parts if part != ""):
            if isinstance(part, int):
                more: list[int] | None = [part]
            elif not part.isascii() and (half := _SURROGATE.search(part)):
                raise OptionError(f"the text is not valid Unicode: it holds the lone surrogate {half[0]!a}")
            else:
                due = prefix is Prefix.ALWAYS or (prefix is Prefix.FIRST and not ids)
                spaced = part[0] in (" ", SPACE) and not self.vocabulary.doubles_space
                more = self.encoder.encode(" " + part if due and not spaced else part, most - len(ids))
            if more is None or len(ids) > most:
                raise ContextError(f"the prompt has far more tokens than the context of {limit:,}", "prompt")
            ids += more
        return ids

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of `ids`. Special tokens are left out unless `special` is set."""
        try:
            tokens = list(ids)
            pieces = list(map((self._all_bytes if special else self._text_bytes).__getitem__, tokens))
        except TypeError:
            raise OptionError(f"ids must be a list of token ids, not {reprlib.repr(ids)}", "ids") from None
        if tokens and self.vocabulary.prefix is not Prefix.NEVER:
            later = (
                [at for at, token in enumerate(tokens[:-1], 1) if token == self.bos_id] if self.bos_id in tokens else []
            )
            for at in (0, *later):
                pieces[at] = self._at_start(tokens[at], pieces[at])
        joined = io.BytesIO()  # bytes.join takes 80 bytes of memory for each piece
        joined.writelines(pieces)
        return joined.getvalue().decode(errors="replace")

    def stream(self, after: Sequence[int] = (), verbatim: bool = False) -> "StreamDecoder":
        """A decoder for the tokens that follow `after`. If `verbatim`, a dummy space at the start is kept."""
        stream = StreamDecoder(self, verbatim)
        for token in after[-3:]:  # enough to hold an unfinished character
            stream.push(token)
        return stream

    def token_bytes(self, token: int) -> bytes:
        """The bytes of one token, which may be part of a character. A special token gives its spelling."""
        return self._all_bytes[token]

    def token_id(self, spelling: str) -> int | None:
        """The token that the vocabulary spells so, if any."""
        return self._ids.get(spelling)

    def token_ids(self, spellings: Iterable[str]) -> list[int]:
        """The tokens of those spellings that the vocabulary has."""
        return [self._ids[spelling] for spelling in spellings if spelling in self._ids]

    def _at_start(self, token: int, data: bytes) -> bytes:
        """`data`, the bytes of a token that starts a text or follows BOS, without any dummy space."""
        is_word = self.vocabulary.kinds[token] != BYTE and token not in self.special_ids
        return data.removeprefix(b" ") if is_word and self.vocabulary.prefix is not Prefix.NEVER else data


class StreamDecoder:
    """Turns tokens into text one at a time, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, verbatim: bool) -> None:
        self._tokenizer, self._verbatim = tokenizer, verbatim
        self._pending = b""
        self._at_start = True

    def push(self, token: int, special: bool = False) -> str:
        """The text that `token` completes. A special token shows only if `special` is set."""
        tokenizer = self._tokenizer
        if not 0 <= token < tokenizer.vocab_size:  # models pad their embedding past the vocabulary
            return ""
        at_start, self._at_start = self._at_start, token == tokenizer.bos_id
        data = (tokenizer._all_bytes if special else tokenizer._text_bytes)[token]
        data = self._pending + (tokenizer._at_start(token, data) if at_start and not self._verbatim else data)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")
