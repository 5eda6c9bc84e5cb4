"""The specification: every op in NumPy, computed in the inputs' dtype (float64 in the tests).

A `*_backward` takes the upstream gradients and then its forward's arguments.
"""

from .activation import gated_activation, gated_activation_backward
from .attention import alibi, attention, attention_backward, band, decode_attention
from .cross_entropy import cross_entropy, cross_entropy_backward
from .dropout import attention_dropout_factors, dropout_factors
from .int8 import int8_linear
from .layer_norm import layer_norm, layer_norm_backward
from .linear import linear, linear_backward
from .rotary import rotary, rotary_backward
from .seq2seq import seq2seq_logits, seq2seq_loss
from .softmax import softmax, softmax_backward

__all__ = [
    "alibi",
    "attention",
    "attention_backward",
    "attention_dropout_factors",
    "band",
    "cross_entropy",
    "cross_entropy_backward",
    "decode_attention",
    "dropout_factors",
    "gated_activation",
    "gated_activation_backward",
    "int8_linear",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "linear_backward",
    "rotary",
    "rotary_backward",
    "seq2seq_logits",
    "seq2seq_loss",
    "softmax",
    "softmax_backward",
]
