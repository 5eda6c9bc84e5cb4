"""What a block's node is told besides its tensors, and the names of its less common tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .branches import AttentionBranch, Branch, Norm

INPUT = 5  # among the node's tensors, it follows the residual and the parameters of two norms

Name = tuple[str | int, str]
"""A field of the branch, or the index of an adapter, and then the field that holds the tensor."""


class Dtypes(NamedTuple):
    product: torch.dtype
    casts: bool  # whether an operand has another
    sum: torch.dtype
    norm: torch.dtype
    given: tuple[Any, ...]  # of the residual, the input and the memory


class Options(NamedTuple):
    backend: str
    dtypes: Dtypes
    branch: Any
    inner_seed: Tensor | None  # of the branch's own dropout
    dropout_p: float
    seed: Tensor | None
    norm: Norm | None
    return_sum: bool
    shares_input: bool  # whether the residual is the input
    pre_norm: Norm | None
    adapter_seeds: Sequence[Tensor | None]


def further_tensors(branch: Branch) -> dict[Name, Any]:
    """The branch's tensors beyond its weights, biases and memory. They end the node's inputs."""
    found: dict[Name, Any] = {}
    for index, adapter in enumerate(branch.adapters):
        if adapter is not None:
            found[index, "down"], found[index, "up"] = adapter[:2]
    norms: tuple[str, ...] = ("output_norm",)
    if isinstance(branch, AttentionBranch):
        norms += ("query_norm", "key_norm")
        if branch.rotary is not None:
            found["rotary", "cos"], found["rotary", "sin"] = branch.rotary[:2]
        if (mask := branch.visibility.mask) is not None and mask.requires_grad:
            found["visibility", "mask"] = mask
    for name in norms:
        if (norm := getattr(branch, name)) is not None:
            found[name, "weight"], found[name, "bias"] = norm[:2]
    return found


def with_further_tensors(branch: Any, tensors: dict[Name, Any]) -> Branch:
    adapters = list(branch.adapters)
    for (part, field), tensor in tensors.items():
        if isinstance(part, int):
            adapters[part] = adapters[part]._replace(**{field: tensor})
        else:
            branch = branch._replace(**{part: getattr(branch, part)._replace(**{field: tensor})})
    return branch._replace(adapters=adapters)
