"""Drop-in subclasses of torch's modules: the same arguments, parameters and results."""

from ..ops.packing import Packing
from .attention import MultiheadAttention, record_attention
from .basic import CrossEntropyLoss, LayerNorm, Linear, RMSNorm, Softmax
from .layers import TransformerDecoderLayer, TransformerEncoderLayer
from .stacks import Transformer, TransformerDecoder, TransformerEncoder

__all__ = [
    "CrossEntropyLoss",
    "LayerNorm",
    "Linear",
    "MultiheadAttention",
    "Packing",
    "RMSNorm",
    "Softmax",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "record_attention",
]
