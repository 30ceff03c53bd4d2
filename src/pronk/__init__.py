"""A language-model inference engine, in Python down to the vector instructions.

import pronk

model = pronk.load("HuggingFaceTB/SmolLM2-135M-Instruct")
print(model.generate("Once upon a time", max_tokens=50).text)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pronk.errors import Error

if TYPE_CHECKING:
    from pronk.api.load import load, load_tokenizer
    from pronk.api.model import Model
    from pronk.engine.constraints import Choice, Grammar, JsonSchema, Regex
    from pronk.engine.request import Request, Resume

__all__ = ["Choice", "Error", "Grammar", "JsonSchema", "Model", "Regex", "Request", "Resume", "load", "load_tokenizer"]

_HOMES = {
    **dict.fromkeys(("load", "load_tokenizer"), "api.load"),
    **dict.fromkeys(("Request", "Resume"), "engine.request"),
    **dict.fromkeys(("Choice", "Grammar", "JsonSchema", "Regex"), "engine.constraints"),
    "Model": "api.model",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that `import pronk` is instant."""
    if name not in _HOMES:
        raise AttributeError(f"module 'pronk' has no attribute {name!r}")
    return getattr(import_module("pronk." + _HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "errors"]
