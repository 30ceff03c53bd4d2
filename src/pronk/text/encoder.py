"""Plain text to ids, by the `tokenizers` library. Added tokens and the dummy space are dealt with before this."""

import json
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import cached_property
from itertools import accumulate, chain, islice
from math import inf

import tokenizers

from pronk.errors import ModelFileError, OptionError
from pronk.text.vocabulary import NORMAL, SPACE, USER_DEFINED, Spec, Vocabulary

_CHUNK_CHARACTERS = 4096
_LONG_CHUNK_CHARACTERS = 8 * _CHUNK_CHARACTERS
_CHUNKS_AT_ONCE = 16  # which the library shares among threads
_WORD_END = re.compile(r"[^\W_][^\w']")  # in any script
_CUT_CONTEXT = 24  # characters on each side by which a cut is tried
_LOOKUPS_PER_PIECE = 16  # a model of the whole vocabulary costs about this many dictionary look-ups a piece
_LOOKUPS_PER_MODEL = 2000  # and the smallest model about this many in all

_long_chunk_lock = threading.Lock()  # one at a time, since the library needs a hundred times a chunk's size


def pipeline(normalizer: Spec | None, pre_tokenizer: Spec | None) -> tokenizers.Tokenizer:
    """A library tokenizer that lacks only its vocabulary."""
    model = {"type": "BPE", "vocab": {}, "merges": []}
    spec = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model}
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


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
            cause = " ".join(str(error).split())
            raise ModelFileError(f"{vocabulary.name}: the rule for splitting text is damaged: {cause}") from None

    def encode(self, text: str, most: float = inf) -> list[int] | None:
        """The ids of `text`. May give None instead, without reading on, if they come to about `most` or more."""
        try:
            return self._encode(text if self._vocabulary.byte_level else text.replace(" ", SPACE), most)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # how its regex gives up; the class cannot be imported
                raise
            raise OptionError(f"{self._vocabulary.name} cannot split this text: {error}", "prompt") from None

    def _encode(self, text: str, most: float) -> list[int] | None:
        with self._lock:
            if (pieces := self._pieces_in(text)) is not None:
                self._pipeline.model = self._model(pieces, self._merges_into(pieces))
                return list(self._pipeline.encode(text).ids)
            self.complete  # noqa: B018 (built once, under the lock)
        ids: list[int] = []
        chunks = self._chunks(text)
        while batch := list(islice(chunks, _CHUNKS_AT_ONCE)):
            long = [chunk for chunk in batch if len(chunk) > _LONG_CHUNK_CHARACTERS]
            if len(ids) > most or (long and self._outnumbers("".join(long), most - len(ids))):
                return None
            with _long_chunk_lock if long else nullcontext():
                ids += self._encode_each(*batch)
        return ids

    def _encode_each(self, *chunks: str) -> list[int]:
        # Unlike `encode`, this works out no offsets, and lets go of the GIL, so that streams do not freeze.
        return list(chain.from_iterable(each.ids for each in self.complete.encode_batch_fast(chunks)))

    def _chunks(self, text: str) -> Iterator[str]:
        """Cut where a word ends and the ids around it stay the same, since the library is slow on a long text."""
        start, earliest = 0, _CHUNK_CHARACTERS
        while word_end := _WORD_END.search(text, earliest):
            cut = word_end.start() + 1
            before, after = text[cut - _CUT_CONTEXT : cut], text[cut : cut + _CUT_CONTEXT]
            if self._encode_each(before) + self._encode_each(after) == self._encode_each(before + after):
                yield text[start:cut]
                start, earliest = cut, cut + _CHUNK_CHARACTERS
            else:
                earliest = cut + 8 * _CUT_CONTEXT
        yield text[start:]

    def _outnumbers(self, word: str, most: float) -> bool:
        """Count the ids of an endless word in slices, which is off by a few for each."""
        size = _LONG_CHUNK_CHARACTERS
        counts = (len(self._encode_each(word[start : start + size])) for start in range(0, len(word), size))
        return most < inf and any(count > most for count in accumulate(counts))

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
        cuts = [
            (-scores[token] if scores else 0, -cut, left, right)
            for piece, token in pieces.items()
            if kinds[token] in (NORMAL, USER_DEFINED)
            for cut in range(1, len(piece))
            if (left := piece[:cut]) in pieces and (right := piece[cut:]) in pieces
        ]
        if self._vocabulary.merges is None:
            # SentencePiece breaks ties (runs of spaces) leftmost first, which is to extend the longest left part.
            return [cut[2:] for cut in sorted(cuts)]
        ranked = sorted((self._ranks.get(f"{left} {right}", -1), (left, right)) for _, _, left, right in cuts)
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
    def _unknown(self) -> str:
        token = self._vocabulary.roles.get("unk")
        return "<unk>" if token is None else self._vocabulary.pieces[token]
