"""The vocabulary in a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any

from pronk.errors import ModelFileError, UnsupportedError
from pronk.text.splits import SPLIT_RULES
from pronk.text.vocabulary import BYTE, CONTROL, NORMAL, USER_DEFINED, Prefix, Vocabulary

TEMPLATE_KEY = "tokenizer.chat_template"
NFC_KEY = "normalizer.nfc"
ROLE_KEYS = {
    "unk": "unknown_token_id",
    "pad": "padding_token_id",
    **{role: f"{role}_token_id" for role in ("bos", "eos", "eot", "eom")},
    **{role: f"{role}_token_id" for role in ("fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep")},
}


class _Keys:
    """The `tokenizer.ggml.*` values, checked as they are read."""

    def __init__(self, metadata: Mapping[str, Any], name: str) -> None:
        self._metadata, self._name = metadata, name

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """The value of a key, which is required if it has no default."""
        value = self._metadata.get(f"tokenizer.ggml.{key}", default)
        if value is None:
            raise ModelFileError(f"{self._name} has no tokenizer.ggml.{key}: give a tokenizer separately")
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, kind):
            raise self.wrong(key, "has the wrong type")
        return value

    def array(self, key: str, kind: type | tuple[type, ...], default: list[Any] | None = None) -> list[Any]:
        """An array, of the same length as its default."""
        values: list[Any] = self.get(key, list, default)
        if values and not isinstance(values[0], kind):
            raise self.wrong(key, "has the wrong type")
        if default is not None and len(values) != len(default):
            raise self.wrong(key, f"has {len(values):,} entries for {len(default):,} tokens")
        return values

    def wrong(self, key: str, fault: str) -> ModelFileError:
        return ModelFileError(f"{self._name}: tokenizer.ggml.{key} {fault}")


def _unnamed_rule(architecture: str, pieces: list[str]) -> str:
    """Early files, and some of Ollama's, name no rule for splitting text, yet their models need their own."""
    if pieces[128_006:128_007] == ["<|start_header_id|>"]:
        return "llama-bpe"
    if pieces[3:5] == ["[INST]", "[/INST]"]:
        return "tekken"
    return "qwen2" if architecture.startswith("qwen") else "starcoder" if architecture == "starcoder2" else "default"


def read_gguf_vocabulary(metadata: Mapping[str, Any], name: str) -> Vocabulary:
    keys = _Keys(metadata, name)
    model = keys.get("model", str)
    if model not in ("llama", "gpt2"):
        raise UnsupportedError(f"{name}: the tokenizer model {model!r} is not supported, only 'llama' and 'gpt2'")
    pieces = keys.array("tokens", str)
    kinds = list(keys.array("token_type", int, [NORMAL] * len(pieces)))
    if not set(kinds) <= set(range(NORMAL, BYTE + 1)):
        raise keys.wrong("token_type", "holds an unknown type")
    vocabulary = Vocabulary(name, pieces, kinds)

    architecture, defaults = str(metadata.get("general.architecture")), {}
    if model == "llama":
        vocabulary.scores = keys.array("scores", (float, int), [0.0] * len(pieces))
        is_gemma = architecture.startswith("gemma")  # early files leave the key out
        vocabulary.prefix = Prefix.ALWAYS if keys.get("add_space_prefix", bool, not is_gemma) else Prefix.NEVER
        vocabulary.adds_bos = True
        defaults = {"unk": 0, "bos": 1, "eos": 2}
    else:
        vocabulary.split_rule = keys.get("pre", str, "")
        if vocabulary.split_rule in ("", "default"):
            vocabulary.split_rule = _unnamed_rule(architecture, pieces)
        if (rule := SPLIT_RULES.get(vocabulary.split_rule)) is None:
            raise UnsupportedError(f"{name}: the pre-tokenizer {vocabulary.split_rule!r} is not supported")
        vocabulary.byte_level, vocabulary.merges = True, keys.array("merges", str)
        vocabulary.pre_tokenizer, vocabulary.whole_words = rule.spec(), rule.whole_words
        vocabulary.normalizer = {"type": "NFC"} if keys.get(NFC_KEY, bool, False) else None
        vocabulary.adds_bos = rule.adds_bos
    vocabulary.adds_bos = keys.get("add_bos_token", bool, vocabulary.adds_bos)
    for role, key in ROLE_KEYS.items():
        if 0 <= (token := keys.get(key, int, defaults.get(role, -1))) < len(pieces):  # "none" is often 2**32 - 1
            vocabulary.roles[role] = token

    if architecture == "phi3" and model == "llama":
        # Phi-3's markers swallow the white space after them, which GGUF has no way to say.
        added = (token for token, kind in enumerate(kinds) if kind in (CONTROL, USER_DEFINED))
        vocabulary.strips_right = {token for token in added if pieces[token] not in ("<s>", "<|endoftext|>")}
    for key, template in metadata.items():
        if f"{key}.".startswith(f"{TEMPLATE_KEY}.") and isinstance(template, str) and template:
            vocabulary.chat_templates[key[len(TEMPLATE_KEY) + 1 :] or "default"] = template
    return vocabulary
