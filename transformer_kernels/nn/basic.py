"""The modules that are one op each."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import ops
from ..backends import products, thread
from ..backends.torch_internals import is_any_autocast_enabled, parameters_of
from ..ops import routing
from .drop_in import is_fusable, replaces_base

# Below this many elements, torch's slower random numbers cost less than our call.
_SMALLEST_DROPOUT = 2**12


def _is_torchs(rival: str, input: Tensor) -> bool:
    if type(input) is not Tensor or is_dynamo_compiling() or thread.pin or thread.is_capturing:
        return False
    return input.numel() < routing.first_win(rival, input.device, input.dtype)


def _product_is_torchs(input: Tensor, depth: int, columns: int) -> bool:
    if is_any_autocast_enabled():  # only on a CPU may ours win in 16 bits
        return not input.is_cpu
    backend = "cpp" if input.is_cpu else "triton"
    return not products.beats_torch(backend, input, input.numel() // (depth or 1), depth, columns)


@replaces_base
class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        if self.dim is not None and _is_torchs("softmax", input):
            return input.softmax(self.dim)
        if self.dim is None or not is_fusable(input):
            return nn.Softmax.forward(self, input)
        return ops.softmax(input, self.dim)


@replaces_base
class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        ((weight, bias),) = parameters_of(self)
        if _is_torchs("layer_norm", input) and (weight is None or weight.dtype is input.dtype):
            return torch.layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        if not is_fusable(input):
            return nn.LayerNorm.forward(self, input)
        return ops.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


@replaces_base
class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not is_fusable(x):
            return nn.RMSNorm.forward(self, x)
        return ops.rms_norm(x, self.normalized_shape, self.weight, self.eps)


@replaces_base
class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        ((weight, bias),) = parameters_of(self)
        if _is_torchs("linear", input) and _product_is_torchs(
            input, self.in_features, self.out_features
        ):
            return F.linear(input, weight, bias)
        if not is_fusable(input) or not input.is_floating_point():
            return nn.Linear.forward(self, input)
        return ops.linear(input, weight, bias)


@replaces_base
class CrossEntropyLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if _is_torchs("cross_entropy", input) or not is_fusable(input):
            return nn.CrossEntropyLoss.forward(self, input, target)
        return ops.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


@replaces_base
class Dropout(nn.Dropout):
    """On a GPU, torch's is one fused kernel already."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training and type(input) is Tensor:
            return input
        if (
            self.training
            and not self.inplace
            and 0 < self.p < 1
            and is_fusable(input)
            and input.is_cpu
            and input.numel() >= _SMALLEST_DROPOUT
            and input.dtype in routing.KERNEL_DTYPES
            and input.is_contiguous()
            and routing.choose("dropout", input) != "torch"
        ):
            return ops.dropout(input, self.p)
        return nn.Dropout.forward(self, input)
