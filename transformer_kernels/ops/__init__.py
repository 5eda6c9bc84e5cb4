"""The public functions: argument checks, choice of back end, autograd and registration."""

from .attention import scaled_dot_product_attention, varlen_attention
from .cross_entropy import cross_entropy
from .decode_attention import decode_attention
from .dropout import dropout
from .gated_activation import gated_activation
from .layer_norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .linear import linear
from .linear_cross_entropy import linear_cross_entropy
from .rotary import rotary
from .routing import use_backend
from .softmax import softmax

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "cross_entropy",
    "decode_attention",
    "dropout",
    "gated_activation",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
    "scaled_dot_product_attention",
    "softmax",
    "use_backend",
    "varlen_attention",
]
