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
    from pronk.engine.request import Request

__all__ = ["Choice", "Error", "Grammar", "JsonSchema", "Model", "Regex", "Request", "load", "load_tokenizer"]

_HOMES = {"load": "api.load", "load_tokenizer": "api.load", "Model": "api.model", "Request": "engine.request"}


def __getattr__(name: str) -> object:
    """Import on first use, so that `import pronk` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'pronk' has no attribute {name!r}")
    return getattr(import_module("pronk." + _HOMES.get(name, "engine.constraints")), name)


def __dir__() -> list[str]:
    return __all__
