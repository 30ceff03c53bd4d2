import random

from pronk.text.load import from_gguf

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name", "maxLength": 8},
                "hourly": {"type": "boolean", "description": "By the hour"},
            },
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def byte_metadata(specials=(), **keys):
    """A SentencePiece vocabulary with no merges: three usual tokens, the bytes, the space, then `specials`."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *specials]
    kinds = [2, 3, 3] + [6] * 256 + [1] + [3] * len(specials)
    values = {"model": "llama", "tokens": tokens, "token_type": kinds, **keys}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def byte_tokenizer(specials=(), **keys):
    return from_gguf(byte_metadata(specials, **keys), "bytes")


def awkward_texts(count):
    rng = random.Random(0)
    atoms = [" ", " ", "   ", " " * 19, "\n", "\r\n", "\t", "the", "The", "ing", "'s", "1", "2024", "é", "e\u0301"]
    atoms += ["🦙", "你好", "Привет", ".", "...", "====", "(", "\0", "\u200b", "\ufffd", "a", "aaaa", "<", "<0x41>"]
    return ["".join(rng.choices(atoms, k=rng.randrange(25))) for _ in range(count)]


def tagged(**values):
    """A call of `f`, as Qwen3-Coder writes it."""
    arguments = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"
