"""The full encoder-decoder Transformer.

The model needs only torch. The submodules that handle text (`training`, `translator`, `scores` and
`analysis`) need the extra `[seq2seq]`.
"""

from .model import Seq2SeqTransformer, sinusoidal_positions

__all__ = ["Seq2SeqTransformer", "sinusoidal_positions"]
