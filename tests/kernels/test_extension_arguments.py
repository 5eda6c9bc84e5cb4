"""The C++ and CUDA kernels refuse what they do not know, even if no op has checked it first."""

import pytest
import torch

import transformer_kernels as tk
from transformer_kernels.backends import cpp
from transformer_kernels.backends.interface import Attention, Decode

from ..support import native

UNKNOWN = [torch.int32, torch.int64, torch.bool, torch.float64, torch.uint8]


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def attention(key, queries):
    x = zeros(1, 1, queries, 8)
    call = dict.fromkeys(Attention._fields) | {"query": x, "key": key, "value": key.float()}
    call |= {"max_queries": 0, "max_keys": 0, "scale": 1.0, "left": 99, "right": 99}
    cpp.attention_forward(
        x.clone(),
        None,
        None,
        Attention(**call | {"lower_right": False, "dropout_p": 0.0, "softcap": 0.0}),
    )


def decode(cache, out_dtype=torch.float32):
    query, lengths = zeros(1, 1, 8, dtype=out_dtype), torch.ones(1, dtype=torch.int32)
    cpp.decode_attention(query.clone(), Decode(query, cache, cache, lengths, None, None, None))


def cross_entropy(logits, target):
    cpp.cross_entropy(zeros(8), None, logits, target, None, None, 0.0, -100, 0.0)


KERNELS = {
    "softmax": lambda x: cpp.softmax_forward(zeros(8, 8), x, None, 1.0, False),
    "softmax backward": lambda x: cpp.softmax_backward(zeros(8, 8), x, zeros(8, 8), 1.0),
    "layer norm": lambda x: cpp.layer_norm_forward(
        zeros(8, 8), None, None, x, None, None, None, None, 0.0, 1e-5, False
    ),
    "activation": lambda x: cpp.activation_forward(zeros(8, 8), x, None, None, 0.0, "relu"),
    "activation output": lambda x: cpp.activation_forward(x, zeros(8, 8), None, None, 0.0, "relu"),
    "cross entropy": lambda x: cross_entropy(x, zeros(8, dtype=torch.int64)),
    "product": lambda x: cpp.product(zeros(8, 8), x, x, None, False),
    "attention": lambda x: attention(x[None, None], queries=32),
    "attention of one query": lambda x: attention(x[None, None], queries=1),
    "decode": lambda x: decode(x[None, None]),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_unknown_dtypes(kernel):
    KERNELS[kernel](zeros(8, 8))
    for dtype in UNKNOWN:
        with pytest.raises(tk.ArgumentError, match="dtype"):
            KERNELS[kernel](zeros(8, 8, dtype=dtype))


def test_targets_are_int64():
    with pytest.raises(tk.ArgumentError, match="dtype"):
        cross_entropy(zeros(8, 8), zeros(8, dtype=torch.int32))


def test_unknown_dtypes_in_the_cuda_kernel(monkeypatch):
    native.redirect("cuda-emulated", monkeypatch)
    decode(zeros(1, 1, 8, 8))
    for cache, out in [(torch.int32, torch.int32), (torch.float16, torch.float32)]:
        with pytest.raises(tk.ArgumentError, match="dtype"):
            decode(zeros(1, 1, 8, 8, dtype=cache), out)


def test_unknown_activation():
    x = zeros(8, 8)
    with pytest.raises(tk.ArgumentError, match="unknown activation 'swish'"):
        cpp.activation_forward(x, x, None, None, 0.0, "swish")
    with pytest.raises(tk.ArgumentError, match="unknown activation 'swish'"):
        cpp.activation_backward(x, None, x, x, None, None, 0.0, "swish")
