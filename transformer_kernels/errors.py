"""The library's own exceptions."""


class ArgumentError(ValueError, RuntimeError):
    """A wrong argument. Torch raises either base class for these, so a handler of either works."""


class BackendError(RuntimeError):
    """A call cannot run on the back end that `use_backend` asked for."""


class InputError(ValueError):
    """A file or checkpoint that cannot be used. The message names it and the cause, on one line."""
