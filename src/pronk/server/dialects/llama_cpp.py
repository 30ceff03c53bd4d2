"""llama.cpp's own names for sampling options, which its clients also send to the chat route."""

from typing import Literal

from pydantic import Field

from pronk.engine.request import Options
from pronk.server.catalog import Target
from pronk.server.dialects.bodies import Format, Generating, Values

_SWITCHED_OFF: dict[str, Options] = {
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}


class LlamaCppSampling(Generating):
    harmless = Generating.harmless | {"id_slot", "t_max_prompt_ms", "n_keep", "n_cache_reuse"}
    n_predict: int = Field(-1, ge=-1, description="-1 sets no limit")
    samplers: Values[Literal["penalties", "top_k", "top_p", "min_p", "temperature", "infill"]] | None = None
    repeat_penalty: float | None = None
    mirostat: Literal[0] | None = None
    n_probs: Literal[0] | None = None
    n_cmpl: Literal[1] | None = None

    def options(self, target: Target, max_tokens: int | None, shape: Format | None = None) -> Options:
        options = super().options(target, max_tokens if self.n_predict < 0 else self.n_predict, shape)
        if self.repeat_penalty is not None:
            options["repetition_penalty"] = self.repeat_penalty
        if self.samplers is not None:
            for name in _SWITCHED_OFF.keys() - set(self.samplers):
                options |= _SWITCHED_OFF[name]
            if "infill" in self.samplers:  # llama.cpp's drops all but the few likeliest tokens
                options["temperature"] = 0
        return options
