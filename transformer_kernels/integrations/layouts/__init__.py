"""The layouts of Hugging Face models. Importing a module here registers those that it defines."""

from . import decoders, encoder_decoders, encoders

__all__ = ["decoders", "encoder_decoders", "encoders"]
