"""Fill-in-the-middle prompts for code models."""

from collections.abc import Sequence
from typing import NamedTuple

from pronk.errors import ContextError, UnsupportedError
from pronk.text.tokenizer import Tokenizer
from pronk.text.vocabulary import Prefix


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None  # without one, the suffix comes first and the model simply continues the prefix


_FAMILIES = (
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite, Refact
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Markers("<PRE>", "<SUF>", "<MID>"),
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("[PREFIX]", "[SUFFIX]", None),  # Codestral
)
_REPOSITORY = ("<repo_name>", "<|repo_name|>", "<reponame>")
_FILE = ("<file_sep>", "<|file_sep|>", "<|file_separator|>", "<filename>")
_PADDING = ("<fim_pad>", "<|fim_pad|>", "<fim-pad>")


class Infill:
    """A model's fill-in-the-middle format. `end_ids` are the tokens that end the middle."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        roles = tokenizer.vocabulary.roles
        candidates = [[tokenizer.token_id(marker) for marker in family if marker] for family in _FAMILIES]
        candidates.append([roles.get(role) for role in ("fim_pre", "fim_suf", "fim_mid")])
        complete = next((tokens for tokens in candidates if None not in tokens), None)
        if complete is None:
            raise UnsupportedError("this model cannot fill in the middle: its tokenizer has no tokens for that")
        self._markers = [token for token in complete if token is not None]

        def find(spellings: Sequence[str], role: str) -> list[int]:
            return tokenizer.token_ids(spellings)[:1] or ([roles[role]] if role in roles else [])

        self._repository, self._file = find(_REPOSITORY, "fim_rep"), find(_FILE, "fim_sep")
        others = (*self._markers, *self._repository, *self._file, *find(_PADDING, "fim_pad"))
        self.end_ids = tokenizer.end_ids.union(others)

    def encode(
        self,
        prefix: str,
        suffix: str,
        *,
        middle: str = "",
        files: Sequence[tuple[str, str]] = (),
        limit: int | None = None,
    ) -> list[int]:
        """The prompt for the text between `prefix` and `suffix`, of which `middle` has been typed.

        `files` are (name, text) pairs given as context. To keep within `limit` tokens, the first files go, then
        the far ends of the prefix and the suffix. Spellings of special tokens stay text.
        """
        tokenizer = self._tokenizer
        prefix_id, suffix_id, *middle_id = self._markers
        if not middle_id:
            prefix, middle = prefix + middle, ""
        before, after, typed = self._text(prefix, Prefix.FIRST), self._text(suffix), self._text(middle)
        bos = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
        chunks = [self._file + self._text(f"{name}\n{text}" + "\n" * (not self._file)) for name, text in files]
        head = self._repository + self._text("project") if self._repository and self._file else []

        if limit is not None:
            room = limit - len(bos) - len(self._markers) - len(typed)
            if room < 0:
                raise ContextError(f"the line being completed needs {limit - room} tokens, but only {limit} fit")
            after = after[: max(room // 4, room - len(before))]  # what comes before matters more
            before = before[max(0, len(before) + len(after) - room) :]
            room -= len(before) + len(after) + len(head) + len(self._file)
            kept = 0
            while kept < len(chunks) and (room := room - len(chunks[-1 - kept])) >= 0:
                kept += 1
            chunks = chunks[len(chunks) - kept :]

        context = [*head, *(token for chunk in chunks for token in chunk), *self._file] if chunks else []
        if middle_id:
            return [*bos, *context, prefix_id, *before, suffix_id, *after, *middle_id, *typed]
        return [*bos, suffix_id, *after, prefix_id, *context, *before]

    def _text(self, text: str, prefix: Prefix = Prefix.NEVER) -> list[int]:
        return self._tokenizer.encode_parts(self._tokenizer.split(text, special=False), prefix)
