"""Finds out whether each of a stack's layers can be fused now, and who watches it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from ..backends.torch_internals import children_of
from ..nn import override
from .layout import Layout
from .parts import Parts, Template, user_hooks

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Survey(NamedTuple):
    """What a stack's layers are like now."""

    layers: dict[Any, tuple[Parts, bool]]  # and whether each leaves its steps to the next
    obstacle: str | None  # why one of them runs its own code
    is_watched: bool
    is_checkpointed: bool
    is_quiet: bool  # whether all of them run as one chain, which nobody watches


def survey_layers(
    outer: list[Any], templates: Sequence[Template], layout: Layout, forward: Any, chains: bool
) -> Survey | str:
    """Or why no layer can be fused. Each must run `forward`, and may defer only if `chains`."""
    found, is_watched, is_checkpointed = [], False, False
    for given, template in zip(outer, templates, strict=False):
        layer = unwrapped(given)
        if override.running(layer) is not forward:
            return "a layer has been replaced or wrapped"
        parts, hooks = Parts(layer, template), user_hooks(layer)
        checkpoints = layer is not given or is_checkpointing(layer)
        is_checkpointed = is_checkpointed or checkpoints
        is_read = parts.obstacle is not None or not all(map(is_blind, hooks))
        is_watched = is_watched or is_read or parts.is_recorded(layout.attentions)
        found.append((layer, parts, chains and not (hooks or checkpoints or parts.obstacle)))
    layers = {}
    for index, (layer, parts, is_quiet) in enumerate(found, 1):
        layers[layer] = parts, is_quiet and index < len(found) and found[index][2]
    if len(layers) != len(found):
        return "it holds one layer twice"
    reasons = [parts.obstacle for _, parts, _ in found if parts.obstacle is not None]
    is_quiet = not is_watched and all(is_quiet for _, _, is_quiet in found)
    obstacle = f"in a layer, {reasons[0]}" if reasons else None
    return Survey(layers, obstacle, is_watched, is_checkpointed, is_quiet)


def unwrapped(layer: Any) -> Any:
    """The layer inside torch's wrappers for sharding and checkpointing."""
    for name in _WRAPPED:
        if name in children_of(layer):
            return unwrapped(children_of(layer)[name])
    return layer


def is_checkpointing(layer: nn.Module) -> bool:
    return layer.training and layer.__dict__.get("gradient_checkpointing", False)


def is_blind(hook: Any) -> bool:
    """FSDP's hooks gather weights, and read no hidden state."""
    return getattr(hook, "__module__", "").startswith("torch.distributed")
