"""The errors that users see."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """An option, request or file that cannot be used. The message names it."""


class UnsupportedFieldError(InputError):
    def __init__(self, path: str, advice: str = "") -> None:
        super().__init__(path, advice)
        self.path, self._advice = path, advice

    def __str__(self) -> str:
        return f"{self.path} is not supported" + (self._advice and f"; {self._advice}")


class PromptTooLongError(InputError):
    """Chat clients know this by its first words, and answer it by trimming their history."""

    def __init__(self, num_tokens: int, max_model_len: int, detail: str) -> None:
        super().__init__(num_tokens, max_model_len, detail)
        self.num_tokens, self.max_model_len, self._detail = num_tokens, max_model_len, detail

    def __str__(self) -> str:
        return (
            f"This model's maximum context length is {self.max_model_len} tokens (max_model_len). "
            f"However, {self._detail}"
        )


class EngineError(RuntimeError):
    """The engine could not start, has stopped, or was closed."""


class LinkError(EngineError):
    """The connection between two workers broke. The message names both."""


class KilledError(EngineError):
    """A process was ended from outside: by an operator, or by the kernel for lack of memory."""


@contextlib.contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Says which of several prompts an InputError is about."""
    try:
        yield
    except InputError as error:
        if count < 2:
            raise
        raise InputError(f"{error} (in the prompt at index {index})") from None
