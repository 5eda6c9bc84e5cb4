"""Confirms that a layout describes a stack, since transformers' source changes with each release.

A tiny twin is built from the stack's own class and config, and run as stock and as fused. The
user's model is never run or read, so its weights may be huge, sharded, offloaded or not yet loaded.
On each call, its modules are compared with the classes that the twin had.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.torch_internals import has_global_hooks
from . import fused_stack
from .fused_stack import Fusion, layers_of, parameter_names
from .layout import Arguments, Layout
from .parts import Template

# The twin is in float64, but transformers does some steps in float32.
_TOLERANCE = 1e-4


def confirm(stack: Any, layout: Layout) -> Fusion | str:
    """What the stack needs to run fused, or the reason why it cannot."""
    return _isolated(lambda: _compare(_twin(stack, layout, layout.twin), layout))


def pooling_twin(model: Any, layout: Layout) -> Any:
    """A classifier's twin if its logits ignore its stack's padded rows, or else the reason."""

    def compare() -> nn.Module | str:
        twin: Any = _twin(model, layout, lambda model, config: type(model)(config))
        example = layout.examples(twin.base_model)[0]
        mask = example["attention_mask"][:2]  # the next is padded on the left
        example = {"input_ids": example["input_ids"][:2], "attention_mask": mask}
        twin.config.pad_token_id = 1
        example["input_ids"].masked_fill_(mask == 0, 1)
        if type(twin).__name__.endswith("ForMultipleChoice"):
            example = {name: tensor[None] for name, tensor in example.items()}
        expected = twin(**example)[0]
        fused_stack.install(twin.base_model, model.base_model._fusion)
        twin.base_model.skip_padding = True
        return twin if _agrees(twin(**example)[0], expected, None) else "it reads padded rows"

    return _isolated(compare)


def _isolated(function: Callable[[], Any]) -> Any:
    if has_global_hooks():
        return "a hook on all modules is registered"
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            return function()
    except Exception as error:  # whatever a new release raises, the model still works as stock
        return f"a tiny copy of it raised {error!r}"


def _twin(stack: Any, layout: Layout, build: Callable[[Any, Any], nn.Module]) -> nn.Module:
    config = copy.deepcopy(stack.config)
    config.return_dict = True
    config.output_attentions = config.output_hidden_states = False
    layout.shrink(config)
    twin = build(stack, config).double().eval()
    for parameter in twin.parameters():  # large enough that every part shows in the output
        if parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        else:
            parameter.normal_(std=parameter.size(-1) ** -0.5)
    return twin


def _compare(twin: Any, layout: Layout) -> Fusion | str:
    layers, examples = layers_of(twin, layout), layout.examples(twin)
    names = parameter_names(twin), parameter_names(layers[0])
    fusion = Fusion(layout, tuple(map(Template.of, layers)), *names, splits=False)
    # A call adds to the cache that it is given.
    expected = [twin(**copy.deepcopy(example))[0] for example in examples]
    restarted = _with_restarts(examples[0]) if "position_ids" in fusion.names else None
    expected_restarted = None if restarted is None else twin(**restarted)[0]
    fused_stack.install(twin, fusion)
    twin.skip_padding = True
    for example, wanted in zip(examples, expected, strict=True):
        if reason := fused_stack.obstacle(twin, example):
            return reason
        if not _agrees(twin(**example)[0], wanted, example.get(layout.mask or "")):
            return "a tiny copy of it does not compute what we expect"
    if restarted is not None and not _agrees(twin(**restarted)[0], expected_restarted, None):
        twin._fusion = fusion = fusion._replace(splits=True)
        if not _agrees(twin(**restarted)[0], expected_restarted, None):
            return "it uses position_ids in a way that we do not know"
    return fusion


def _with_restarts(example: Arguments) -> Arguments:
    batch, length = example["input_ids"].shape
    positions = (torch.arange(length) % 4).repeat(batch, 1)
    return {**example, "attention_mask": None, "position_ids": positions}


def _agrees(found: Tensor, expected: Any, mask: Tensor | None) -> bool:
    if mask is not None:
        expected = expected * mask[:, -expected.size(1) :, None]
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())
