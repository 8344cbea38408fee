"""The errors that users see."""


class InputError(ValueError):
    """An option, request or file that cannot be used. The message names it."""


class PromptTooLongError(InputError):
    """Chat clients answer this by trimming their history."""


class EngineError(RuntimeError):
    """The engine could not start, has stopped, or was closed."""


class LinkError(EngineError):
    """The connection between two workers broke. The message names both."""
