"""A Hugging Face layer's modules, as found at the start of a call, and what blocks take of them."""

from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..backends.torch_internals import (
    children_of,
    hooks_of,
    parameters_of,
    plain_descendants,
    without_hooks,
)
from ..nn.override import Override
from ..ops.branches import AttentionBranch, FeedForwardBranch, LowRank, Norm, Visibility

_ACTIVATIONS = {
    "GELU": "gelu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}
_LORA_PARTS = ("lora_A", "lora_B", "lora_dropout")


class Slot(NamedTuple):
    """A place in a layer, and the class that the probe saw there."""

    parent: int  # among the slots, counted from 1; the layer itself is 0
    name: str
    cls: Any
    forward: Any
    children: int


class Template(NamedTuple):
    cls: type
    slots: tuple[Slot, ...]
    paths: dict[str, int]

    @staticmethod
    def of(layer: nn.Module) -> "Template":
        modules = dict(layer.named_modules(remove_duplicate=False))
        paths = {path: index for index, path in enumerate(modules)}
        slots = []
        for path, module in list(modules.items())[1:]:
            parent, _, name = path.rpartition(".")
            cls, count = type(module), len(children_of(module))
            slots.append(Slot(paths[parent], name, cls, cls.forward, count))
        return Template(type(layer), tuple(slots), paths)


def user_hooks(module: nn.Module) -> list[Any]:
    """Its hooks, less those that transformers leaves, which idle unless outputs are asked for."""
    return [h for h in hooks_of(module) if getattr(h, "__name__", "") != "output_capturing_hook"]


def is_wrapped(module: nn.Module) -> bool:
    """Whether another tool has given it a `forward`."""
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    return not (isinstance(forward, MethodType) and type(forward.__self__) is Override)


def _lora_obstacle(module: Any, cls: type) -> str | None:
    """None for one plain LoRA adapter of PEFT's, on a linear layer of class `cls`."""
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return f"is a {kind.__module__}.{kind.__name__}"
    children = children_of(module)
    base, parts = children["base_layer"], [module]
    if type(base) is not cls:
        return f"adapts a {type(base).__name__}"
    names = _active_adapters(module)
    if len(names) > 1 or module.lora_variant or (module.merged and module.disable_adapters):
        return "has more than one plain LoRA adapter"
    for name in names:
        down, up, dropout = (children_of(children[part])[name] for part in _LORA_PARTS)
        if not (type(down) is type(up) is nn.Linear and up.bias is None):
            return "has more than one plain LoRA adapter"
        parts += (down, up, dropout)
    # PEFT passes whatever depends on a row's place, such as mixed adapters, through hooks.
    if any(part is None or is_wrapped(part) for part in without_hooks([base, *parts])):
        return "has a hook"
    return None


def _active_adapters(module: Any) -> list[str]:
    if module.disable_adapters or module.merged:
        return []
    held = children_of(children_of(module)["lora_A"])
    return [name for name in module.active_adapters if name in held]


def _low_rank(module: Any) -> LowRank | None:
    for name in _active_adapters(module):
        down, up, dropout = (children_of(children_of(module)[part])[name] for part in _LORA_PARTS)
        (down_weight, _), (up_weight, _) = parameters_of(down, up)
        return LowRank(down_weight, up_weight, module.scaling[name], _rate(dropout))
    return None


def _rate(dropout: Any) -> float:
    return dropout.p if dropout.training and type(dropout) is nn.Dropout else 0.0


class Parts:
    """`parts["attention.self"]` is the module at that path, and `parts[""]` the layer."""

    def __init__(self, layer: nn.Module, template: Template) -> None:
        self.paths = template.paths
        self.modules, unusual = plain_descendants(layer, template.slots)
        self.adapted: list[int] = []  # the linear layers that have LoRA around them
        self.obstacle = self._obstacle(template, unusual)  # why the layer must run its own code

    def _obstacle(self, template: Template, unusual: list[int]) -> str | None:
        for index in unusual:
            module, (_, name, cls, forward, count) = self.modules[index], template.slots[index - 1]
            if type(module) is not cls:
                if reason := _lora_obstacle(module, cls):
                    return f"its {name} {reason}"
                self.adapted.append(index)
            elif cls.forward is not forward or len(children_of(module)) != count:
                return f"its {name} has been altered"
            elif user_hooks(module):
                return f"its {name} has a hook"
        for module in self.modules[1:]:
            forward = module.__dict__.get("forward")  # as `is_wrapped`, without a call for each
            if forward is not None and not (
                isinstance(forward, MethodType) and type(forward.__self__) is Override
            ):
                return f"another tool has replaced the forward of its {type(module).__name__}"
        return None

    def __getitem__(self, path: str) -> Any:
        return self.modules[self.paths[path]]

    def __contains__(self, path: str) -> bool:
        return path in self.paths

    def is_recorded(self, paths: tuple[str, ...]) -> bool:
        """Whether `record_attention` wants the weights of one of these modules."""
        for path in paths:
            if path in self.paths and self[path].__dict__.get("_recorded") is not None:
                return True
        return False

    def linears(self, *paths: str) -> tuple[list[Tensor], list[Tensor | None], list[Any]]:
        """Their weights, each as (outputs, inputs), their biases, and their adapters if any."""
        modules, adapters = [self.modules[self.paths[path]] for path in paths], []
        for place, path in enumerate(paths if self.adapted else ()):
            is_adapted = self.paths[path] in self.adapted
            adapters.append(_low_rank(modules[place]) if is_adapted else None)
            if is_adapted:
                modules[place] = children_of(modules[place])["base_layer"]
        weights, biases = [], []
        for module, (weight, bias) in zip(modules, parameters_of(*modules), strict=True):
            weights.append(weight if type(module) is nn.Linear else weight.t())  # GPT-2's Conv1D
            biases.append(bias)
        return weights, biases, adapters if any(adapters) else []

    def rate(self, path: str) -> float:
        """Of a dropout module, as it is now."""
        return _rate(self[path])

    def norm(self, path: str) -> Any:
        """A layer norm as a `Norm`. Any other module is returned, to be called."""
        module = self[path]
        if type(module) is not nn.LayerNorm:
            return module
        ((weight, bias),) = parameters_of(module)
        return Norm(weight, bias, module.eps)

    def activation(self, path: str) -> Any:
        """Its name if a kernel has it, or else the module."""
        module = self[path]
        if type(module) is nn.GELU and module.approximate == "tanh":
            return "gelu_tanh"
        return _ACTIVATIONS.get(type(module).__name__, module)

    def attention(
        self, path: str, linears: tuple[str, ...], heads: int, seen: Visibility, **options: Any
    ) -> AttentionBranch:
        """`path` is the attention module's. The options are further fields of the branch."""
        weights, biases, adapters = self.linears(*linears)
        kv_heads = options.pop("kv_heads", heads)
        options.update(adapters=adapters or (), recorded=self[path].__dict__.get("_recorded"))
        return AttentionBranch(weights, biases, heads, kv_heads, seen, **options)

    def feed_forward(
        self, linears: tuple[str, ...], activation: str, dropout_p: float = 0.0, **options: Any
    ) -> FeedForwardBranch:
        weights, biases, adapters = self.linears(*linears)
        function = self.activation(activation)
        return FeedForwardBranch(weights, biases, function, dropout_p, adapters or (), **options)
