"""The rules that cut text into words before byte-level BPE, under the names that GGUF gives them."""

from typing import NamedTuple

from pronk.text.vocabulary import Spec


class SplitRule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts further what the one before left
    whole_words: bool = False
    adds_bos: bool = False  # unless the file says otherwise

    def spec(self) -> Spec:
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _by_word(number: str, symbols: str = _SYMBOLS + r"[\r\n]*", letter: str = r"\p{L}") -> str:
    return f"{_CONTRACTION}|{_LEAD}{letter}+|{number}|{symbols}|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_GPT4 = _by_word(_THREE_DIGITS)
_GPT4O = _by_case(_THREE_DIGITS, f"{_CONTRACTION}?")
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_DEEPSEEK = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
    r"(?<!\s)\s++\z",  # without the guards, a run of spaces takes quadratic time
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": SplitRule((_GPT2,)),
    "starcoder smollm refact command-r codeshell exaone minerva-7b mellum2": SplitRule((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": SplitRule((_GPT4,), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": SplitRule((_GPT4,)),
    "glm4 glm5": SplitRule((_GPT4,), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open kormo grok-2": SplitRule((_by_word(_DIGIT),)),
    "qwen35": SplitRule((_by_word(_DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", r"[\p{L}\p{M}]"),)),
    "bailingmoe bailingmoe2 llada-moe": SplitRule((_by_word(_DIGIT),)),
    "seed-coder": SplitRule((_by_word(_DIGIT, _SYMBOLS),)),
    "tekken pixtral": SplitRule((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": SplitRule((_GPT4O,)),
    "deepseek-llm": SplitRule(_DEEPSEEK),
    "deepseek-coder": SplitRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": SplitRule(_DEEPSEEK3),
    "falcon": SplitRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": SplitRule((_BLOOM,)),
    "viking": SplitRule((_BLOOM, _DIGIT)),
    "default": SplitRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
SPLIT_RULES = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}
