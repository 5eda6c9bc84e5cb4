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
from ..nn.drop_in import is_fusable
from ..nn.masks import is_worth_a_sync
from ..ops.flop_counting import is_counting_flops
from ..ops.packing import Packing
from . import kept_encoders
from .batch import Batch, can_count
from .layout import Arguments, Layout
from .parts import Parts, Template, user_hooks

logger = logging.getLogger("transformer_kernels")

KEYWORD = "transformer_kernels_pass"
MEMORY_MASK = "encoder_attention_mask"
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
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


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


class Survey(NamedTuple):
    """What a stack's layers are like now."""

    layers: dict[Any, tuple[Parts, bool]]  # and whether each leaves its steps to the next
    obstacle: str | None  # why one of them runs its own code
    is_watched: bool
    is_checkpointed: bool
    is_quiet: bool  # whether all of them run as one chain, which nobody watches


class Pass:
    """One call of a stack."""

    def __init__(self, fusion: Fusion, batch: Batch, survey: Survey) -> None:
        self.fusion, self.batch, self.survey = fusion, batch, survey
        self.layers, self.obstacle = survey.layers, survey.obstacle
        self.encoder: Any = None  # one that may stand for all the steps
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


def unwrapped(layer: Any) -> Any:
    """The layer inside torch's wrappers for sharding and checkpointing."""
    for name in _WRAPPED:
        if name in children_of(layer):
            return unwrapped(children_of(layer)[name])
    return layer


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
    return _zero_padding(out, mask) if stack.skip_padding and _is_padding(mask) else out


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


def _is_padding(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 2 and is_fusable(mask)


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
    survey = _survey(outer, fusion, chains) if kept is None else kept.survey
    if isinstance(survey, str):
        return survey
    if survey.is_checkpointed and arguments.get("cache") is not None:
        return "it is given a cache while it checkpoints"
    is_watched = survey.is_watched or shows_states
    batch = _batch(stack, fusion, arguments, is_watched, implementation == "eager")
    if batch is None:
        return "its input or mask is not a plain padded batch"
    batch.shares = not survey.is_checkpointed
    run = Pass(fusion, batch, survey)
    if may_keep and survey.is_quiet and not torch.is_grad_enabled():
        run.encoder = kept or kept_encoders.keep(stack, outer, survey)
    return run


def _survey(outer: list[Any], fusion: Fusion, chains: bool) -> Survey | str:
    layout, found, is_watched, is_checkpointed = fusion.layout, [], False, False
    for given, template in zip(outer, fusion.templates, strict=False):
        layer = unwrapped(given)
        if override.running(layer) is not _layer_forward:
            return "a layer has been replaced or wrapped"
        parts, hooks = Parts(layer, template), user_hooks(layer)
        checkpoints = layer is not given or _checkpoints(layer)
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


def _checkpoints(layer: nn.Module) -> bool:
    return layer.training and layer.__dict__.get("gradient_checkpointing", False)


def is_blind(hook: Any) -> bool:
    """FSDP's hooks gather weights, and read no hidden state."""
    return getattr(hook, "__module__", "").startswith("torch.distributed")


def _batch(
    stack: Any, fusion: Fusion, arguments: Arguments, is_watched: bool, is_eager: bool
) -> Batch | None:
    layout = fusion.layout
    tokens = arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    shape = None
    if tokens is not None:
        if not is_fusable(tokens) or tokens.dim() < 2 or not tokens.numel():
            return None
        shape = tuple(tokens.shape[:2])
    batch = Batch(layout.is_causal(stack), shape)
    if layout.needs_built_masks(stack, arguments):
        batch.has_built_masks = True
        return batch
    memory, has_cache = arguments.get("encoder_hidden_states"), layout.has_cache(stack, arguments)
    mask, memory_mask = arguments.get(layout.mask or ""), arguments.get(MEMORY_MASK)
    memory_mask = None if memory is None else memory_mask
    for given, like, may_be_longer in ((mask, tokens, has_cache), (memory_mask, memory, False)):
        if given is not None:
            if like is None or not _is_padding(given) or given.device != like.device:
                return None
            if given.size(0) != like.size(0) or not (
                may_be_longer or given.size(1) == like.size(1)
            ):
                return None
    padding, memory_padding = _padding(mask), _padding(memory_mask)
    positions = arguments.get("position_ids")
    if mask is None and positions is not None and fusion.splits and not has_cache:
        if shape is None or memory is not None or positions.dim() != 2:
            return None
        batch.hide(None, None, None)
        batch.split(positions)
        return batch
    if _packs(stack, layout, arguments, padding, memory_padding, tokens, is_watched):
        batch.skip(
            _packing(padding, tokens), None if memory is None else _packing(memory_padding, memory)
        )
        return batch
    if is_eager and padding is not None and layout.is_banded(stack) and not stack.skip_padding:
        return None  # there, a query that sees no key takes the mean of all values
    lowest = torch.finfo(torch.float32).min if is_eager else None
    batch.hide(padding, memory_padding, lowest)
    return batch


def _padding(mask: Tensor | None) -> Tensor | None:
    """None if there is none. Only a CPU's mask is read to find that out."""
    if mask is None or (
        mask.is_cpu and not torch.compiler.is_compiling() and can_count(mask) and mask.all()
    ):
        return None
    return mask == 0


def _packing(padding: Tensor | None, like: Any) -> Packing:
    if padding is None:
        return Packing.whole(like.size(0), like.size(1), like.device)
    return Packing.of(padding)


def _packs(
    stack: Any,
    layout: Layout,
    arguments: Arguments,
    padding: Tensor | None,
    memory_padding: Tensor | None,
    tokens: Any,
    is_watched: bool,
) -> bool:
    given = memory_padding if padding is None else padding
    if given is None or tokens is None or not can_count(given):
        return False
    if padding is not None and padding.size(1) != tokens.size(1):
        return False
    if not layout.may_pack(stack, arguments):
        return False
    if stack.skip_padding:
        return True
    if padding is None:  # nobody sees the memory's padded rows
        return is_worth_a_sync(arguments["encoder_hidden_states"])
    if is_watched or torch.compiler.is_compiling() or thread.pooled is not stack:
        return False
    if not is_worth_a_sync(padding[..., None].expand(-1, -1, stack.config.hidden_size)):
        return False
    return not _pools_padding(stack, layout, arguments, padding)


def _pools_padding(stack: Any, layout: Layout, arguments: Arguments, padding: Tensor) -> bool:
    """A classifier reads the first position, or a decoder's last that is not the padding token."""
    if not layout.is_causal(stack):
        return bool(padding[:, 0].any())
    ids, pad = arguments.get("input_ids"), stack.config.pad_token_id
    if ids is None or pad is None:
        return bool(padding[:, -1].any())
    last = (torch.arange(ids.size(1), device=ids.device) * (ids != pad)).argmax(1, keepdim=True)
    return bool(padding.gather(1, last).any())


def _layer_forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    run: Pass | None = kwargs.pop(KEYWORD, None)
    if run is None or run.layers[layer][0].obstacle is not None:
        return type(layer).forward(layer, *args, **kwargs)
    # Some releases checkpoint a layer in `__call__`, and others in the `forward` that we stand for.
    if (
        _checkpoints(layer)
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
