"""`quantize`: int8 weights for a model's linear layers, and their form in a `state_dict`."""

import logging
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..backends.interface import INT8_FORMAT
from ..errors import ArgumentError
from ..ops.int8_weight import Int8Weight
from ..ops.routing import KERNEL_DTYPES
from . import kept_encoders

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("transformer_kernels")

# A narrower layer, such as a classifier's last, would gain neither time nor space.
_NARROWEST = 32
_ADAPTERS = ("*lora_A.*", "*lora_B.*")
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def quantize(model: Model, *, exclude: Iterable[str] = ()) -> Model:
    """Store the weights of `model`'s linear layers in int8, in place, and return it.

    This is for inference: a backward pass through such a layer raises an error. `exclude` names
    modules that stay as they are, with their children; the names may hold `*`. An output layer that
    is tied to an embedding gets an int8 copy, and the embedding stays in floating point.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    # Everything is checked first, so that an error leaves the model as it was.
    places = list(_places(model, _excluded(model, exclude)))
    made: dict[tuple[int, bool], Any] = {}  # layers that shared a weight still do
    for module, name, is_transposed in places:
        weight = getattr(module, name)
        if (key := (id(weight), is_transposed)) not in made:
            with torch.inference_mode(False):
                made[key] = nn.Parameter(Int8Weight.of(weight, is_transposed), requires_grad=False)
        if not _int8_weights(module):
            module.register_state_dict_post_hook(_save_parts)
            module.register_load_state_dict_pre_hook(_load_parts)
        setattr(module, name, made[key])
    for module in model.modules():
        kept_encoders.forget(module)  # or it would hold the old weights until its next call
    logger.info("quantize: %d weights are now int8", len(made))
    return model


def _excluded(model: nn.Module, exclude: Iterable[str]) -> set[nn.Module]:
    named, found = list(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    for pattern in (*_ADAPTERS, *([exclude] if isinstance(exclude, str) else exclude)):
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches and pattern not in _ADAPTERS:
            raise ArgumentError(f"exclude has {pattern!r}, which names no module of the model")
        found.update(child for module in matches for child in module.modules())
    return found


def _places(model: nn.Module, excluded: set[nn.Module]) -> Iterator[tuple[nn.Module, str, bool]]:
    """The module and name of each weight to quantise, and whether it is (inputs, outputs)."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    for path, module in model.named_modules():
        is_attention = isinstance(module, nn.MultiheadAttention)
        if module in excluded or not (is_attention or isinstance(module, (nn.Linear, conv1d))):
            continue
        # A pruned or parametrised weight is not among these.
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for name in _ATTENTION_WEIGHTS if is_attention else ("weight",):
            weight, label = own.get(name), f"{path}.{name}".lstrip(".")
            if weight is None or type(weight) is Int8Weight:
                continue
            if type(weight) is not nn.Parameter or weight.dtype not in KERNEL_DTYPES:
                kind = f"{type(weight).__name__} of {weight.dtype}"
                logger.info("quantize: left %s: it is a %s", label, kind)
            elif min(weight.shape) < _NARROWEST:
                logger.info("quantize: left %s: it is narrower than %d", label, _NARROWEST)
            elif not (weight.is_meta or weight.isfinite().all()):
                raise ArgumentError(f"{label} holds NaN or infinity, which int8 cannot")
            else:
                yield module, name, isinstance(module, conv1d)


def _int8_weights(module: nn.Module) -> dict[str, Int8Weight]:
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    return {name: weight for name, weight in own if isinstance(weight, Int8Weight)}


def _parts(weight: Int8Weight) -> dict[str, Tensor]:
    """Plain tensors, by what follows the weight's name in their keys.

    The codes take the weight's own key, so that a float model fails on their shape. Transformers
    would fill a missing key with random values.
    """
    version = torch.tensor([INT8_FORMAT, weight.inputs], device="cpu")
    return {"": weight.codes, ".int8_scales": weight.scales, ".int8_format": version}


def _save_parts(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, weight in _int8_weights(module).items():
        state.update({prefix + name + part: value for part, value in _parts(weight).items()})


def _load_parts(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Joins the parts into the weight that torch then loads. A float weight is rounded instead."""
    for name, weight in _int8_weights(module).items():
        key, own = prefix + name, _parts(weight)
        if key in state and state[key].is_floating_point():
            continue
        found = {part: state.pop(key + part, None) for part in own}
        state[key] = weight  # which changes nothing
        if absent := [key + part for part, value in found.items() if value is None]:
            missing += absent
        elif reason := _mismatch(found, own):
            errors.append(f"{key} {reason}")
        else:
            codes, scales = found[""].contiguous(), found[".int8_scales"].contiguous()
            state[key] = Int8Weight(
                codes, scales, weight.inputs, weight.dtype, weight.is_transposed
            )


def _mismatch(found: dict[str, Any], own: dict[str, Tensor]) -> str | None:
    version, *inputs = found[".int8_format"].tolist()
    if version != INT8_FORMAT:
        return f"is in int8 format {version}, and this release reads format {INT8_FORMAT}"
    if inputs != own[".int8_format"][1:].tolist():
        return f"was saved for {inputs[0]} inputs, and the model's has {own['.int8_format'][1]}"
    for part, wanted in own.items():
        if (found[part].shape, found[part].dtype) != (wanted.shape, wanted.dtype):
            return (
                f"has {part[1:] or 'codes'} of shape {tuple(found[part].shape)} and "
                f"{found[part].dtype}, and the model needs {tuple(wanted.shape)} and {wanted.dtype}"
            )
    return None
