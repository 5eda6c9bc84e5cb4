"""What `accelerate` knows of Hugging Face transformers. A model's config is never changed."""

from torch import Tensor, nn
from transformers import pytorch_utils

from .. import ops
from ..nn.drop_in import is_fusable, replaces_base


@replaces_base
class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weight is transposed."""

    def forward(self, x: Tensor) -> Tensor:
        if not is_fusable(x):
            return pytorch_utils.Conv1D.forward(self, x)
        return ops.linear(x, self.weight.t(), self.bias)


def attention_implementation(module: nn.Module, names: set[str]) -> str | None:
    """The one that `module` asks for, if the `names` in its code show that it looks one up."""
    if "ALL_ATTENTION_FUNCTIONS" not in names:
        return None
    return getattr(getattr(module, "config", None), "_attn_implementation", "sdpa") or "eager"
