"""The Triton kernels, as `interface.Kernels`."""

from .activation import activation_backward, activation_forward
from .attention.backward import attention_backward
from .attention.forward import attention_forward
from .cross_entropy import cross_entropy
from .decode_attention import decode_attention
from .gated_activation import gated_activation_backward, gated_activation_forward
from .int8_linear import int8_linear
from .layer_norm import layer_norm_backward, layer_norm_forward
from .product import product
from .rotary import rotary
from .softmax import softmax_backward, softmax_forward

__all__ = [
    "activation_backward",
    "activation_forward",
    "attention_backward",
    "attention_forward",
    "cross_entropy",
    "decode_attention",
    "gated_activation_backward",
    "gated_activation_forward",
    "int8_linear",
    "layer_norm_backward",
    "layer_norm_forward",
    "product",
    "rotary",
    "softmax_backward",
    "softmax_forward",
]
