"""What `accelerate` knows of Hugging Face transformers. A model's config is never changed."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import pytorch_utils

from .. import ops
from ..backends.torch_internals import original_class
from ..nn import override
from ..nn.drop_in import is_fusable, replaces_base
from . import fused_stack, layouts, pooling, probe  # noqa: F401 (the layouts register themselves)
from .layout import LAYOUTS
from .parts import Parts
from .survey import unwrapped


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


def fuse_stacks(model: nn.Module) -> list[tuple[str, str]]:
    """Returns a verb, such as "fused" or "left", and the rest of each line of the report."""
    outcomes = [outcome for module in model.modules() for outcome in _fuse_stack(module)]
    outcomes += filter(None, map(pooling.install, model.modules()))
    if not any("_fusion" in vars(module) for module in model.modules()) and not outcomes:
        classes = (original_class(module) for module in model.modules())
        names = [cls.__name__ for cls in classes if hasattr(cls, "base_model_prefix")]
        outcomes += [("left", f"the layers of {name}: it has no layout") for name in names[:1]]
    return outcomes


def attention_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Those whose work a fused layer does."""
    for stack in model.modules():
        if (fusion := vars(stack).get("_fusion")) is not None:
            for layer in fused_stack.layers_of(stack, fusion.layout):
                modules = dict(unwrapped(layer).named_modules())
                yield from (modules[path] for path in fusion.layout.attentions if path in modules)


def _fuse_stack(stack: Any) -> list[tuple[str, str]]:
    cls = original_class(stack)
    layout = LAYOUTS.get(cls.__name__) if cls.__module__.startswith("transformers.") else None
    if layout is None or override.is_installed(stack):
        return []
    layers = [unwrapped(layer) for layer in fused_stack.layers_of(stack, layout)]
    others = [] if layout.relay is None else [getattr(stack, layout.relay, stack)]
    obstacles = filter(None, map(override.obstacle, (stack, *others, *layers)))
    fusion = next(obstacles, None) or probe.confirm(stack, layout)
    if not isinstance(fusion, str) and not _has_layers(layers, fusion):
        fusion = "they are not the ones that its config describes"
    if isinstance(fusion, str):
        return [("left", f"the layers of {cls.__name__}: {fusion}")]
    fused_stack.install(stack, fusion)
    outcomes = []
    for layer, template in zip(layers, fusion.templates, strict=False):
        name, obstacle = template.cls.__name__, Parts(layer, template).obstacle
        outcomes.append(("fused", name) if obstacle is None else ("left", f"{name}: {obstacle}"))
    return outcomes


def _has_layers(layers: list[nn.Module], fusion: fused_stack.Fusion) -> bool:
    """The last ones may have been cut off, as for distillation."""
    classes = [template.cls for template in fusion.templates[: len(layers)]]
    return bool(layers) and list(map(original_class, layers)) == classes
