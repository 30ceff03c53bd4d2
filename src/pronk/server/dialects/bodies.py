"""What request bodies have in common. A field that is not declared is refused, never ignored."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from pronk.engine.constraints import Constraint, Grammar, JsonSchema, Regex
from pronk.engine.request import Options
from pronk.errors import OptionError
from pronk.server.catalog import Target

Json: TypeAlias = dict[str, Any]

T = TypeVar("T")

# By default every wrong item is reported, which for a million of them takes minutes and gigabytes.
Values = Annotated[list[T], Field(fail_fast=True)]
Items = Annotated[list[T], Field(fail_fast=True, max_length=10_000)]

_MOST_FIELDS = 200
MAX_SEQUENCES = 128  # prompts times samples, in one request
Samples = Annotated[int, Field(ge=1, le=MAX_SEQUENCES)]
TopCount = Annotated[int, Field(ge=0, le=20)]


class Part(BaseModel):
    """An object in a request. A field that is null counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)
    harmless: ClassVar[frozenset[str]] = frozenset()  # accepted, since they cannot change the answer

    @model_validator(mode="before")
    @classmethod
    def _without_the_idle(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"an object may have at most {_MOST_FIELDS} fields")
        return {name: _plain(value) for name, value in given.items() if value is not None and name not in cls.harmless}

    @classmethod
    def read(cls, given: object) -> Self:
        if not isinstance(given, dict):
            raise OptionError("the body must be a JSON object")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _first_fault(error, given) from None


def _plain(value: object) -> object:
    """JSON has one kind of number, and pandas writes 5 as 5.0 in a column with gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _first_fault(error: ValidationError, body: Json) -> OptionError:
    """Each branch of a union reports a fault. The deepest is in the branch that the caller meant."""

    def path_of(fault: Mapping[str, Any]) -> list[str | int]:
        path, value = list[str | int](), cast(Any, body)
        for step in fault["loc"]:  # the steps that are not in the body name branches
            if step in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
                path.append(step)
                value = value[step]
        return [*path, fault["loc"][-1]] if fault["type"] == "missing" and path[-1:] != [fault["loc"][-1]] else path

    fault = max(error.errors(include_url=False, include_input=False), key=lambda each: len(path_of(each)))
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in path_of(fault))[1:]
    cause = "this field is not supported" if fault["type"] == "extra_forbidden" else fault["msg"][:300]
    return OptionError(f"{field or 'the body'}: {cause[0].lower()}{cause[1:]}", field or None)


class Body(Part):
    model: str | None = Field(None, description="A model or an adapter; by default, the first model")


class GrammarField(Part):
    type: Literal["regex", "json_schema", "lark", "gbnf", "yacc"]
    value: str | Json | bool

    def constraint(self) -> Constraint:
        if self.type == "json_schema":
            return JsonSchema(self.value)
        if not isinstance(self.value, str):
            raise OptionError(f"grammar.value must be text if its type is {self.type}", "grammar.value")
        return Regex(self.value) if self.type == "regex" else Grammar(self.value, self.type)


class NamedSchema(Part):
    harmless = frozenset({"name", "description", "strict"})  # a schema is always enforced
    schema_: Json = Field(alias="schema")


class Format(Part):
    """Some dialects nest the schema in `json_schema`, and others do not."""

    harmless = NamedSchema.harmless
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Json | None = Field(None, alias="schema")

    def constraint(self) -> Constraint | None:
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "json_schema" and schema is None:
            raise OptionError("a format of type json_schema needs a schema", "constraint")
        return None if self.type == "text" else JsonSchema({"type": "object"} if schema is None else schema)


class Generating(Body):
    """The fields of every dialect that generates. Sampling defaults are the model's own."""

    harmless = frozenset(
        {"user", "metadata", "service_tier", "safety_identifier"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "cache_control"}
    )
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, description="0 and -1 keep all")
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    cache_salt: str | None = Field(None, description="Cached text is shared only with requests of the same salt")
    stop: str | Values[str] | None = None
    stop_token_ids: Values[int] | None = None
    ignore_eos: bool | None = None
    logit_bias: Annotated[dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float], Field(fail_fast=True)] | None = (
        None
    )
    grammar: GrammarField | str | None = Field(None, description="Text alone is GBNF")
    adapter: str | Annotated[dict[str, float], Field(fail_fast=True)] | None = Field(
        None, description="A name, or weights by name"
    )

    def options(self, target: Target, max_tokens: int | None, shape: Format | None = None) -> Options:
        given = {name: getattr(self, name) for name in Generating.model_fields.keys() - {"model", "stream", "grammar"}}
        if target.adapter and self.adapter is not None:
            raise OptionError("adapter cannot be given when model names an adapter", "adapter")
        for name in ("stop", "stop_token_ids"):  # each of a body's prompts has them checked again
            if isinstance(given[name], list):
                given[name] = list(dict.fromkeys(given[name]))
        given |= {
            "max_tokens": max_tokens,
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()},
            "constraint": self._constraint(shape.constraint() if shape else None),
            "adapter": target.adapter or self.adapter,
        }
        return cast(Options, {name: value for name, value in given.items() if value is not None})

    def _constraint(self, other: Constraint | None) -> Constraint | None:
        if not self.grammar:
            return other
        if other:
            raise OptionError("grammar cannot be given together with a JSON format", "grammar")
        return Grammar(self.grammar, "gbnf") if isinstance(self.grammar, str) else self.grammar.constraint()


class StreamOptions(Part):
    harmless = frozenset({"include_obfuscation"})
    include_usage: bool = False


def effort_variables(effort: str | None) -> Json:
    """The template variables through which models that reason are told how much."""
    return {"reasoning_effort": effort, "enable_thinking": effort not in ("none", "minimal")} if effort else {}
