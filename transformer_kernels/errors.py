"""The library's own exceptions."""


class ArgumentError(ValueError, RuntimeError):
    """A wrong argument. Torch raises either base class for these, so a handler of either works."""


class BackendError(RuntimeError):
    """A call cannot run on the back end that `use_backend` asked for."""
