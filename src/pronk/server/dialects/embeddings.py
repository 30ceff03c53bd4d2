"""OpenAI's embeddings."""

import base64
from collections.abc import Callable
from typing import Literal

from pronk.errors import OptionError
from pronk.server.catalog import Target
from pronk.server.dialects.bodies import Body, Json
from pronk.server.dialects.completions import Prompts, each_prompt, prompt_ids

MAX_INPUTS = 2048
_SLICE = 32


class EmbeddingBody(Body):
    harmless = frozenset({"user"})
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def answer(self, target: Target, abandoned: Callable[[], bool] = bool) -> Json:
        """Blocks. It works a few inputs at a time, and gives up between them once it is `abandoned`."""
        model, given = target.model, each_prompt(self.input, "input")
        if len(given) > MAX_INPUTS:
            raise OptionError(f"input may hold at most {MAX_INPUTS:,} items", "input")
        prompts, data = [prompt_ids(model.tokenizer, each, model.longest_sequence) for each in given], list[Json]()
        while len(data) < len(prompts) and not abandoned():
            for vector in model.embed(prompts[len(data) : len(data) + _SLICE], adapter=target.adapter).astype("<f4"):
                if self.dimensions not in (None, len(vector)):
                    raise OptionError(f"dimensions can only be the model's own {len(vector)}", "dimensions")
                packed = self.encoding_format == "base64"
                embedding = base64.b64encode(vector.tobytes()).decode() if packed else vector.tolist()
                data.append({"object": "embedding", "index": len(data), "embedding": embedding})
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, prompts)))
        return {"object": "list", "model": target.name, "data": data, "usage": usage}
