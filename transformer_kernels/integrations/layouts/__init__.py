"""The layouts of Hugging Face models. Importing a module here registers those that it defines."""

from . import encoders

__all__ = ["encoders"]
