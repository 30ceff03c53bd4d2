"""The tokenizer routes, with the field names of both vLLM and llama.cpp."""

from pydantic import AliasChoices, Field

from pronk.errors import OptionError
from pronk.server.catalog import Target
from pronk.server.dialects.bodies import Body, Json, Values
from pronk.server.dialects.completions import prompt_ids


class TokenizeBody(Body):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = Field(False, validation_alias=AliasChoices("add_special_tokens", "add_special"))

    def answer(self, target: Target) -> Json:
        tokenizer = target.model.tokenizer
        tokens = prompt_ids(tokenizer, self.prompt, None) if self.add_special_tokens else tokenizer.encode(self.prompt)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": target.model.longest_sequence}


class DetokenizeBody(Body):
    tokens: Values[int]

    def answer(self, target: Target) -> Json:
        try:
            text = target.model.tokenizer.decode(self.tokens, special=True)
        except OptionError as error:
            raise OptionError(str(error), "tokens") from None
        return {"prompt": text, "content": text}


def tokenizer_info(target: Target) -> Json:
    vocabulary, template = target.model.tokenizer.vocabulary, target.model.template
    ids = {role: vocabulary.roles.get(role) for role in ("eos", "bos", "pad")}
    spellings = {f"{role}_token": None if id_ is None else vocabulary.pieces[id_] for role, id_ in ids.items()}
    return {**spellings, "chat_template": template and template.source}
