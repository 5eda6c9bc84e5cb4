"""The modules that are one op each."""

from torch import Tensor, nn

from .. import ops
from .drop_in import is_dense, replaces_base


@replaces_base
class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        if self.dim is None or not is_dense(input):
            return super().forward(input)
        return ops.softmax(input, self.dim)


@replaces_base
class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not is_dense(input):
            return super().forward(input)
        return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


@replaces_base
class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not is_dense(x):
            return super().forward(x)
        return ops.rms_norm(x, self.normalized_shape, self.weight, self.eps)


@replaces_base
class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not is_dense(input) or not input.is_floating_point():
            return super().forward(input)
        return ops.linear(input, self.weight, self.bias)


@replaces_base
class CrossEntropyLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not is_dense(input):
            return super().forward(input, target)
        return ops.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
