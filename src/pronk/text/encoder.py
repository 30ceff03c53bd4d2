"""Plain text to ids, by the `tokenizers` library. Added tokens and the dummy space are dealt with before this."""

import json
import re
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property

import tokenizers

from pronk.errors import ModelFileError
from pronk.text.vocabulary import NORMAL, SPACE, USER_DEFINED, Spec, Vocabulary

_CHUNK_CHARACTERS = 1024
_LONG_CHUNK_CHARACTERS = 16 * _CHUNK_CHARACTERS
_WORD_END = re.compile("[a-z] ")
_LOOKUPS_PER_PIECE = 16  # a model of the whole vocabulary costs about this many dictionary look-ups a piece
_LOOKUPS_PER_MODEL = 2000  # and the smallest model about this many in all

_long_chunk_lock = threading.Lock()  # one at a time, since the library needs a hundred times a chunk's size


def pipeline(normalizer: Spec | None, pre_tokenizer: Spec | None) -> tokenizers.Tokenizer:
    """A library tokenizer that lacks only its vocabulary."""
    model = {"type": "BPE", "vocab": {}, "merges": []}
    spec = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model}
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _encode_chunk(tokenizer: tokenizers.Tokenizer, chunk: str) -> list[int]:
    if len(chunk) <= _LONG_CHUNK_CHARACTERS:
        return list(tokenizer.encode(chunk).ids)
    # `encode` holds the GIL, and so would freeze every stream. The batch form does not, but it starts threads.
    with _long_chunk_lock:
        return list(tokenizer.encode_batch([chunk])[0].ids)


class Encoder:
    """Building the library's model of a large vocabulary would delay the first token by up to a second.

    BPE only ever forms pieces that occur in the text, so the first texts get a model of just those pieces.
    The whole one is built once that has cost as much as building it would.
    """

    def __init__(self, vocabulary: Vocabulary, ids: dict[str, int]) -> None:
        self._vocabulary = vocabulary
        self._ids = ids
        self._budget = _LOOKUPS_PER_PIECE * len(ids)
        self._lock = threading.Lock()
        try:
            self._pipeline = pipeline(vocabulary.normalizer, vocabulary.pre_tokenizer)
        except Exception as error:  # the library raises nothing narrower
            raise ModelFileError(f"{vocabulary.name}: the rule for splitting text is damaged: {error}") from None

    def encode(self, text: str) -> list[int]:
        if not self._vocabulary.byte_level:
            text = text.replace(" ", SPACE)
        with self._lock:
            if (pieces := self._pieces_in(text)) is not None:
                self._pipeline.model = self._model(pieces, self._merges_into(pieces))
                return list(self._pipeline.encode(text).ids)
            whole = self.complete
        return [token for chunk in self._chunks(text) for token in _encode_chunk(whole, chunk)]

    def _pieces_in(self, text: str) -> dict[str, int] | None:
        """The part of the vocabulary that `text` could use, or None once looking for it no longer pays."""
        self._budget -= _LOOKUPS_PER_MODEL + _LOOKUPS_PER_PIECE * len(text)
        if self._budget < 0:
            return None
        if normalizer := self._pipeline.normalizer:
            text = normalizer.normalize_str(text)
        splitter = self._pipeline.pre_tokenizer
        words = {word for word, _ in splitter.pre_tokenize_str(text)} if splitter else {text}
        self._budget -= sum(len(word) * min(len(word), self._longest) for word in words)
        if self._budget < 0:
            return None
        found = self._ids.keys() & (
            word[start:end]
            for word in words
            for start in range(len(word))
            for end in range(start + 1, min(start + self._longest, len(word)) + 1)
        )
        found |= self._ids.keys() & {self._unknown, *(f"<0x{byte:02X}>" for byte in set(text.encode()))}
        return {piece: self._ids[piece] for piece in found}

    def _merges_into(self, pieces: dict[str, int]) -> list[tuple[str, str]]:
        """Every merge among `pieces`, the most urgent first."""
        kinds, scores = self._vocabulary.kinds, self._vocabulary.scores
        pairs = [
            (left, right)
            for piece, token in pieces.items()
            if kinds[token] in (NORMAL, USER_DEFINED)
            for cut in range(1, len(piece))
            if (left := piece[:cut]) in pieces and (right := piece[cut:]) in pieces
        ]
        if self._vocabulary.merges is None:
            # SentencePiece breaks ties (runs of spaces) leftmost first, which is to extend the longest left part.
            return sorted(pairs, key=lambda pair: (-scores[pieces[pair[0] + pair[1]]], -len(pair[0]), pair))
        ranked = sorted((self._ranks.get(" ".join(pair), -1), pair) for pair in pairs)
        return [pair for rank, pair in ranked if rank >= 0]

    def _listed_merges(self, merges: Iterable[str]) -> list[tuple[str, str]]:
        """What `_merges_into` gives for the whole vocabulary, sooner."""
        ids, kinds = self._ids, self._vocabulary.kinds
        return [
            (left, right)
            for left, _, right in (merge.partition(" ") for merge in merges)
            if left and right and left in ids and right in ids
            if (token := ids.get(left + right)) is not None and kinds[token] in (NORMAL, USER_DEFINED)
        ]

    def _model(self, pieces: dict[str, int], merges: list[tuple[str, str]]) -> tokenizers.models.BPE:
        options: Spec = {"ignore_merges": self._vocabulary.whole_words}
        if not self._vocabulary.byte_level:
            options["byte_fallback"] = True
            if self._unknown in pieces:
                options |= {"unk_token": self._unknown, "fuse_unk": True}
        return tokenizers.models.BPE(pieces, merges, **options)

    def _chunks(self, text: str) -> Iterator[str]:
        """Cut between words, so that time and memory stay linear where nothing else splits the text."""
        start = 0
        if len(text) > _CHUNK_CHARACTERS and not self._has_phrases:
            spaced = text.replace(SPACE, " ") if not self._vocabulary.byte_level else text
            while match := _WORD_END.search(spaced, start + _CHUNK_CHARACTERS):
                yield text[start : match.start() + 1]
                start = match.start() + 1
        yield text[start:]

    @cached_property
    def complete(self) -> tokenizers.Tokenizer:
        self._budget = -1  # no model of a part may replace this one
        listed = self._vocabulary.merges
        merges = self._merges_into(self._ids) if listed is None else self._listed_merges(listed)
        self._pipeline.model = self._model(self._ids, merges)
        self.__dict__.pop("_ranks", None)
        return self._pipeline

    @cached_property
    def _ranks(self) -> dict[str, int]:
        merges = self._vocabulary.merges or []
        return dict(zip(merges, range(len(merges)), strict=True))

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._ids))

    @cached_property
    def _has_phrases(self) -> bool:
        space = "Ġ" if self._vocabulary.byte_level else SPACE
        return re.search(f"[a-z]{space}", "\0".join(self._ids)) is not None

    @cached_property
    def _unknown(self) -> str:
        token = self._vocabulary.roles.get("unk")
        return "<unk>" if token is None else self._vocabulary.pieces[token]
