"""Fused Transformer kernels for PyTorch, on GPU (Triton) and CPU (C++)."""

from . import nn
from .bench.comparison import Comparison, compare
from .errors import ArgumentError, BackendError
from .integrations.accelerate import accelerate, restore
from .integrations.quantize import quantize
from .ops import (
    add_layer_norm,
    add_rms_norm,
    cross_entropy,
    decode_attention,
    gated_activation,
    layer_norm,
    linear,
    linear_cross_entropy,
    rms_norm,
    rotary,
    scaled_dot_product_attention,
    softmax,
    use_backend,
    varlen_attention,
)

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BackendError",
    "Comparison",
    "accelerate",
    "add_layer_norm",
    "add_rms_norm",
    "compare",
    "cross_entropy",
    "decode_attention",
    "gated_activation",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "nn",
    "quantize",
    "restore",
    "rms_norm",
    "rotary",
    "scaled_dot_product_attention",
    "softmax",
    "use_backend",
    "varlen_attention",
]
