"""The C++ extension. Its CPU kernels take the arguments of `interface.Kernels` as they are."""

import importlib

from torch import Tensor

from . import gpu
from .interface import Decode

extension = importlib.import_module("transformer_kernels._C")

activated_product = extension.activated_product
activation_backward = extension.activation_backward
activation_forward = extension.activation_forward
attention_backward = extension.attention_backward
attention_forward = extension.attention_forward
cross_entropy = extension.cross_entropy
gated_activation_backward = extension.gated_activation_backward
gated_activation_forward = extension.gated_activation_forward
int8_linear = extension.int8_linear
layer_norm_backward = extension.layer_norm_backward
layer_norm_forward = extension.layer_norm_forward
product = extension.product
rotary = extension.rotary
softmax_backward = extension.softmax_backward
softmax_forward = extension.softmax_forward


def decode_attention(out: Tensor, call: Decode) -> None:
    if out.is_cpu:
        extension.decode_attention(out, call)
    else:
        extension.cuda_decode_attention(out, gpu.decode_partials(out, call), call)


def why_built_without_cuda() -> str | None:
    return getattr(extension, "why_built_without_cuda", None)


def why_no_cuda_decode(device_index: int) -> str | None:
    if reason := why_built_without_cuda():
        return f"the extension was built without CUDA, since {reason}"
    return extension.why_no_cuda_decode(device_index) or None
