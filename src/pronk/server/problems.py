"""An error, as a status and a message that names the request's own field."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pronk.errors import CancelledError, ContextError, DeviceError, Error, NumericError
from pronk.server.catalog import NotFoundError

# The fields from which each of the engine's options can come, if not from one of its own name.
_FIELDS = {
    "constraint": ("grammar", "json_schema", "response_format", "output_config", "text", "tools"),
    "logprobs": ("top_logprobs",),
    "max_tokens": ("max_completion_tokens", "max_output_tokens", "n_predict"),
    "messages": ("input",),
    "prompt": ("messages", "input"),
    "prompt_logprobs": ("logprobs",),
    "repetition_penalty": ("repeat_penalty",),
    "stop": ("stop_sequences",),
    "template_variables": ("chat_template_kwargs",),
}
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass(eq=False)
class Problem(Error):
    status: int
    message: str
    field: str | None = None
    code: str | None = None

    def __str__(self) -> str:
        return self.message

    @classmethod
    def of(cls, error: Exception, fields: Collection[str] = ()) -> "Problem":
        """`fields` are those of the request's body."""
        if isinstance(error, Problem):
            return error
        if not isinstance(error, Error):
            return cls(500, "the server failed; its log says why")
        if isinstance(error, NumericError | DeviceError | CancelledError):
            return cls(503 if isinstance(error, CancelledError) else 500, str(error))
        field = getattr(error, "option", None) or ("prompt" if isinstance(error, ContextError) else None)
        field = next((name for name in _FIELDS.get(field or "", ()) if name in fields), field)
        message = f"{field}: {error}" if field and field not in str(error) else str(error)
        if isinstance(error, NotFoundError):
            return cls(404, message, field, f"{field}_not_found")
        return cls(400, message, field, "context_length_exceeded" if isinstance(error, ContextError) else None)

    @property
    def kind(self) -> str:
        return _KINDS.get(self.status, "invalid_request_error")

    def for_openai(self) -> dict[str, Any]:
        return {"error": {"message": self.message, "type": self.kind, "param": self.field, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": self.kind, "message": self.message, **details}}
