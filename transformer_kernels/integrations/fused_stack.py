"""Runs the layers of a Hugging Face stack as fused blocks, inside the stack's own `forward`.

The stack hands its layers a `Pass` among their keywords. A layer that nobody watches only adds its
steps to the pass and returns its input; the last of such a run packs the rows, runs all the steps
and unpacks. So no packed tensor is ever seen by a hook, a checkpoint or the stack's own code.
"""

import functools
import inspect
import logging
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.torch_internals import (
    children_of,
    has_global_hooks,
    mode_obstacle,
)
from ..nn import override
from ..nn.blocks import Step, run_steps
from ..ops.flop_counting import is_counting_flops
from . import kept_encoders
from .batch import Batch
from .batching import MEMORY_MASK, batch_of, is_padding_mask
from .layout import Arguments, Layout
from .parts import Template
from .survey import Survey, is_checkpointing, survey_layers, unwrapped

logger = logging.getLogger("transformer_kernels")

KEYWORD = "transformer_kernels_pass"
# Keywords that a stack hands on without naming them, and that change nothing in a layer.
_HARMLESS = frozenset(
    (
        "cache",
        "cache_position",
        "labels",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "return_dict",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    )
)


class Fusion(NamedTuple):
    """What the probe confirmed of a stack."""

    layout: Layout
    templates: tuple[Template, ...]  # one for each layer
    names: tuple[str, ...]  # of the stack's parameters, in order
    layer_names: tuple[str, ...]
    splits: bool  # whether a restart in `position_ids` starts a new sequence

    def __deepcopy__(self, memo: Any) -> "Fusion":
        return self


class _Thread(threading.local):
    pooled: Any = None  # the stack whose caller only pools its tokens
    relayed: Any = None  # a pass on its way to a layout's `relay`
    generation: Any = None  # the running call of `generate`, which may answer for a stack


thread = _Thread()


class Pass:
    """One call of a stack."""

    def __init__(self, fusion: Fusion, batch: Batch, survey: Survey) -> None:
        self.fusion, self.batch = fusion, batch
        self.layers, self.obstacle = survey.layers, survey.obstacle
        self.encoder: kept_encoders.KeptEncoder | None = None  # it may stand for all the steps
        self.pending: list[Step] = []
        self.is_deferred = False  # whether a layer has left its work to that encoder


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def list_of_layers(stack: nn.Module, layout: Layout) -> Any:
    holder: Any = stack
    for name in layout.layers.split("."):
        holder = None if holder is None else children_of(holder).get(name)
    return holder


def layers_of(stack: nn.Module, layout: Layout) -> list[Any]:
    holder = list_of_layers(stack, layout)
    return [] if holder is None else list(children_of(holder).values())


def install(stack: nn.Module, fusion: Fusion) -> None:
    override.install(stack, _stack_forward, _fusion=fusion, skip_padding=False)
    for layer in layers_of(stack, fusion.layout):
        override.install(unwrapped(layer), _layer_forward)
    if fusion.layout.relay is not None:
        override.install(children_of(stack)[fusion.layout.relay], _relay_forward)


def obstacle(stack: Any, kwargs: Arguments) -> str | None:
    """Why some layer would run as stock in this call, if so."""
    run = begin(stack, stack._fusion, named((), (), kwargs))
    return run if isinstance(run, str) else run.obstacle


def named(names: tuple[str, ...], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    arguments = dict(zip(names, args, strict=False), **kwargs)
    if "past_key_values" in arguments:
        cache = arguments.pop("past_key_values")
        arguments["cache"] = arguments.get("cache") if cache is None else cache
    return arguments


def is_asked(stack: Any, arguments: Arguments, name: str) -> bool:
    asked = arguments.get(name)
    if asked is None:
        asked = stack.config.__dict__.get(name, stack.config.__dict__.get(f"_{name}"))
    return asked is not None and asked is not False


def _stack_forward(stack: Any, /, *args: Any, **kwargs: Any) -> Any:
    fusion: Fusion = stack._fusion
    arguments, stock = named(fusion.names, args, kwargs), type(stack).forward
    if not torch.compiler.is_compiling() and thread.generation is not None:
        out = thread.generation.step(stack, arguments, args, kwargs)
        if out is not None:
            return out
    mask = arguments.get(fusion.layout.mask or "")
    if mask is None and stack.skip_padding and fusion.layout.mask is not None:
        mask = arguments[fusion.layout.mask] = fusion.layout.implied_mask(stack, arguments)
    run = begin(stack, fusion, arguments)
    reason = run if isinstance(run, str) else run.obstacle
    if reason is not None and not torch.compiler.is_compiling():
        _log_unfused(type(stack).__name__, reason)
    if isinstance(run, str):
        out = stock(stack, *args, **kwargs)
    else:
        out = _forward_with(run, stack, list(args), kwargs)
        is_zeroed = run.batch.packing is not None and not (fusion.layout.norm_first or reason)
        if is_zeroed or (run.batch.padding is None and not run.batch.has_built_masks):
            return out
    return _zero_padding(out, mask) if stack.skip_padding and is_padding_mask(mask) else out


@functools.lru_cache(maxsize=256)
def _log_unfused(name: str, reason: str) -> None:
    logger.info("%s runs its own layers in some calls: %s", name, reason)


def _hide_masks(fusion: Fusion, args: list[Any], kwargs: Arguments) -> None:
    """Transformers hands on a mask of four dimensions as it is, and builds none."""
    for name in (fusion.layout.mask, MEMORY_MASK):
        if name in fusion.names[: len(args)]:
            args[fusion.names.index(name)] = _no_mask()
        elif name in fusion.names:
            kwargs[name] = _no_mask()


def forward_without_masks(stack: Any, fusion: Fusion, args: list[Any], kwargs: Arguments) -> Any:
    _hide_masks(fusion, args, kwargs)
    return type(stack).forward(stack, *args, **kwargs)


def _forward_with(run: Pass, stack: Any, args: list[Any], kwargs: Arguments) -> Any:
    layout = run.fusion.layout
    if run.obstacle is None and not run.batch.has_built_masks:
        _hide_masks(run.fusion, args, kwargs)
    if layout.relay is None:
        out = type(stack).forward(stack, *args, **kwargs, **{KEYWORD: run})
    else:
        thread.relayed = run
        try:
            out = type(stack).forward(stack, *args, **kwargs)
        finally:
            thread.relayed = None
    if run.pending or run.is_deferred:
        raise RuntimeError(f"{type(stack).__name__} skipped its last layer; call tk.restore(model)")
    return out


def _relay_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and thread.relayed is not None:
        kwargs[KEYWORD], thread.relayed = thread.relayed, None
    return type(module).forward(module, *args, **kwargs)


def _no_mask() -> Tensor:
    return torch.empty((0, 0, 0, 0), dtype=torch.bool)


def _zero_padding(out: Any, mask: Any) -> Any:
    """With a cache, the mask also covers the tokens before these."""
    last = out[0]
    if mask.size(0) != last.size(0) or mask.size(1) < last.size(1):
        return out
    hidden = mask[:, mask.size(1) - last.size(1) :, None].to(last.device) == 0
    zeroed = last.masked_fill(hidden, 0.0)
    if isinstance(out, tuple):
        return (zeroed, *out[1:])
    out["last_hidden_state"] = zeroed
    if (states := out.get("hidden_states")) and states[-1] is last:
        out["hidden_states"] = (*states[:-1], zeroed)
    return out


def begin(stack: Any, fusion: Fusion, arguments: Arguments) -> Pass | str:
    """The pass, or the reason why the call must run as stock."""
    layout, options = fusion.layout, stack.config.__dict__
    implementation = stack.config._attn_implementation
    if reason := mode_obstacle() or _call_obstacle(stack, fusion, arguments, implementation):
        return reason
    outer = layers_of(stack, layout)
    if not 0 < len(outer) <= len(fusion.templates):
        return "it has other layers than its config describes"
    shows_states = is_asked(stack, arguments, "output_hidden_states")
    chains = not shows_states and layout.calls_every_layer(stack, arguments)
    chains = chains and options.get("num_hidden_layers", len(outer)) >= len(outer)
    may_keep = chains and layout.has_fixed_steps and not torch.compiler.is_compiling()
    kept = kept_encoders.find(stack, outer) if may_keep else None
    survey = (
        kept.survey
        if kept
        else survey_layers(outer, fusion.templates, layout, _layer_forward, chains)
    )
    if isinstance(survey, str):
        return survey
    if survey.is_checkpointed and arguments.get("cache") is not None:
        return "it is given a cache while it checkpoints"
    is_pooled = not torch.compiler.is_compiling() and thread.pooled is stack
    shows_padding = survey.is_watched or shows_states or not is_pooled
    batch = batch_of(stack, fusion, arguments, shows_padding, implementation == "eager")
    if batch is None:
        return "its input or mask is not a plain padded batch"
    batch.shares = not survey.is_checkpointed
    run = Pass(fusion, batch, survey)
    if may_keep and survey.is_quiet and not torch.is_grad_enabled():
        run.encoder = kept or kept_encoders.keep(stack, outer, survey)
    return run


def _call_obstacle(
    stack: Any, fusion: Fusion, arguments: Arguments, implementation: str
) -> str | None:
    layout = fusion.layout
    if implementation not in ("sdpa", "eager"):
        return f'its attention is "{implementation}"'
    if has_global_hooks():
        return "a hook on all modules is registered"
    if is_counting_flops():
        return "its operations are being counted"
    for name, value in arguments.items():
        if value is not None and name not in fusion.names and name not in _HARMLESS:
            return f"it is given {name}"
    if is_asked(stack, arguments, "output_attentions"):
        return "output_attentions is set"
    is_causal = stack.config.__dict__.get("is_causal")
    if is_causal not in (None, layout.is_causal(stack)) or not layout.accepts(stack, arguments):
        return "its cache or its options are not ones that we fuse"
    if layout.relay is not None:
        if torch.compiler.is_compiling():
            return "it is being compiled"
        if override.running(children_of(stack)[layout.relay]) is not _relay_forward:
            return f"its {layout.relay} has been replaced or wrapped"
    return None


def _layer_forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    run: Pass | None = kwargs.pop(KEYWORD, None)
    if run is None or run.layers[layer][0].obstacle is not None:
        return type(layer).forward(layer, *args, **kwargs)
    # Some releases checkpoint a layer in `__call__`, and others in the `forward` that we stand for.
    if (
        is_checkpointing(layer)
        and type(layer).__call__ is nn.Module.__call__
        and torch.is_grad_enabled()
    ):
        return layer._gradient_checkpointing_func(
            functools.partial(_layer, run, layer, kwargs), *args
        )
    return _layer(run, layer, kwargs, *args)


def _layer(run: Pass, layer: nn.Module, kwargs: Arguments, *args: Any) -> Any:
    layout, names, batch = run.fusion.layout, run.fusion.layer_names, run.batch
    parts, defers = run.layers[layer]
    arguments = named(names, args, kwargs)
    hidden = arguments[names[0]]
    if run.encoder is None:
        run.pending += layout.steps(parts, batch, arguments)
    elif defers:
        run.is_deferred = True
    if not defers:
        steps, run.pending, run.is_deferred, rows = run.pending, [], False, batch.pack(hidden)
        out = None if run.encoder is None else run.encoder.run(rows, layout, batch, arguments)
        if out is None and run.encoder is not None:
            steps = run.encoder.steps(layout, batch, arguments)
        hidden = batch.unpack(_run(layout, rows, steps) if out is None else out)
    return layout.output(hidden, parts, batch, arguments)


def _run(layout: Layout, rows: Tensor, steps: list[Step]) -> Tensor:
    while layout.clamps_every and steps and rows.dtype is torch.float16:
        now, steps = steps[: layout.clamps_every], steps[layout.clamps_every :]
        rows = run_steps(rows, now, layout.norm_first)
        rows = layout.clamp(rows) if rows.dtype is torch.float16 else rows
    return run_steps(rows, steps, layout.norm_first) if steps else rows
