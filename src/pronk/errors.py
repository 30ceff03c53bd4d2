"""The errors that a user can cause. Each message is one line that names the cause."""


class Error(Exception):
    """Base of every error that a user can cause."""

    def __str__(self) -> str:
        """A name from a file or a request may hold line breaks, or a terminal's escape codes."""
        return "".join(each if each.isprintable() else repr(each)[1:-1] for each in super().__str__())


class ModelFileError(Error):
    """A model, tokenizer or adapter is missing, damaged or not what it claims to be."""


class UnsupportedError(Error):
    """Something valid that pronk does not implement, and so refuses rather than ignores."""


class OptionError(Error, ValueError):
    """An argument or request field is wrong. `option` is its keyword name, where there is just one."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class ContextError(OptionError):
    """A request can never fit the context or the KV cache."""


class DeviceError(Error):
    """The hardware is missing, or too small for the job."""


class DeviceMemoryError(DeviceError):
    """A GPU has too little memory for what was put on it."""


class NumericError(Error):
    """The model computed NaN or infinity."""


class CancelledError(Error):
    """The request was cancelled, or its model closed, before it finished."""
