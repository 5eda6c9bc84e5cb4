"""The modules that are one op each."""

from torch import Tensor, nn

from .. import ops
from ..ops import routing
from .drop_in import is_fusable, replaces_base

# Below this many elements, torch's slower random numbers cost less than our call.
_SMALLEST_DROPOUT = 2**12


@replaces_base
class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        if self.dim is None or not is_fusable(input):
            return nn.Softmax.forward(self, input)
        return ops.softmax(input, self.dim)


@replaces_base
class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not is_fusable(input):
            return nn.LayerNorm.forward(self, input)
        return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


@replaces_base
class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not is_fusable(x):
            return nn.RMSNorm.forward(self, x)
        return ops.rms_norm(x, self.normalized_shape, self.weight, self.eps)


@replaces_base
class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not is_fusable(input) or not input.is_floating_point():
            return nn.Linear.forward(self, input)
        return ops.linear(input, self.weight, self.bias)


@replaces_base
class CrossEntropyLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not is_fusable(input):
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
