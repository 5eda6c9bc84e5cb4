"""What `accelerate` knows of Hugging Face transformers. A model's config is never changed."""

from torch import Tensor, nn
from transformers import pytorch_utils

from .. import ops
from ..nn import override
from ..nn.drop_in import is_fusable, replaces_base
from . import fused_stack, layouts, probe  # noqa: F401 (the layouts register themselves)
from .layout import LAYOUTS
from .parts import Parts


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


def fuse_stack(stack: nn.Module) -> list[tuple[str, str]]:
    """Fuse its layers if it has a layout. Returns "fused" or "left", and the rest of each line."""
    cls = type(stack)
    layout = LAYOUTS.get(cls.__name__) if cls.__module__.startswith("transformers.") else None
    if layout is None or override.is_installed(stack):
        return []
    layers = [fused_stack.unwrapped(layer) for layer in fused_stack.layers_of(stack, layout)]
    obstacles = filter(None, map(override.obstacle, (stack, *layers)))
    fusion = next(obstacles, None) or probe.confirm(stack, layout)
    if not isinstance(fusion, str) and not _has_layers(layers, fusion):
        fusion = "they are not the ones that its config describes"
    if isinstance(fusion, str):
        return [("left", f"the layers of {cls.__name__}: {fusion}")]
    fused_stack.install(stack, fusion)
    outcomes = []
    for layer, template in zip(layers, fusion.templates, strict=True):
        name, obstacle = type(layer).__name__, Parts(layer, template).obstacle
        outcomes.append(("fused", name) if obstacle is None else ("left", f"{name}: {obstacle}"))
    return outcomes


def _has_layers(layers: list[nn.Module], fusion: fused_stack.Fusion) -> bool:
    return [type(layer) for layer in layers] == [template.cls for template in fusion.templates]
