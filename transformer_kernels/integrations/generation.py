"""`generate` on an accelerated Hugging Face model runs its steps on our decoder.

Transformers' own loop runs, with its processors, stopping criteria, streamers and beams. While it
does, each call of a fused stack that adds one token to a cache is answered by a `ReplayedStack`.
"""

import contextlib
import functools
import logging
import weakref
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin

from ..nn import override
from ..ops.replay import drawing_between_steps
from . import fused_stack
from .layout import Arguments
from .replayed_stack import Refusal, ReplayedStack

logger = logging.getLogger("transformer_kernels")

# The cache has room for `max_new_tokens`, within these bounds, and grows when it is full.
_USUAL_STEPS, _MOST_EXPECTED_STEPS = 256, 1024


def install(model: Any) -> tuple[str, str] | None:
    """Returns a verb and the rest of the report's line, if `model` generates with a fused stack."""
    if not isinstance(model, GenerationMixin) or not any(map(_is_decoder, model.modules())):  # type: ignore[attr-defined]
        return None
    what = f"the generation of {type(model).__name__}"
    if "generate" in vars(model):
        is_ours = isinstance(getattr(model.generate, "__self__", None), override.Override)
        return None if is_ours else ("left", f"{what}: another tool has replaced its generate")
    if reason := override.obstacle(model):  # type: ignore[arg-type]
        return "left", f"{what}: {reason}"
    override.add_method(model, "generate", _generate_like(type(model).generate))  # type: ignore[arg-type]
    return "fused", what


def _is_decoder(module: nn.Module) -> bool:
    fusion = vars(module).get("_fusion")
    return fusion is not None and fusion.layout.is_causal(module)


@functools.cache
def _generate_like(stock: Any) -> Any:
    @functools.wraps(stock)
    def generate(bound: Any, /, *args: Any, **kwargs: Any) -> Any:
        model = override.module_of(bound)
        config = kwargs.get("generation_config") or model.generation_config
        steps = kwargs.get("max_new_tokens") or getattr(config, "max_new_tokens", None)
        thread, call = fused_stack.thread, _Call(steps if type(steps) is int else _USUAL_STEPS)
        outer, thread.generation = thread.generation, call
        try:
            with (
                drawing_between_steps() if model.device.type == "cuda" else contextlib.nullcontext()
            ):
                return type(model).generate(model, *args, **kwargs)
        finally:
            thread.generation = outer
            call.close()

    return generate


class _Call:
    """One call of `generate`. It may have several caches, as with guidance or long audio."""

    def __init__(self, expected_steps: int) -> None:
        self.expected_steps = min(max(expected_steps, 1), _MOST_EXPECTED_STEPS)
        self.replays: list[tuple[weakref.ref[Any], ReplayedStack]] = []
        self.refused: weakref.WeakSet[Any] = weakref.WeakSet()

    def step(self, stack: Any, arguments: Arguments, args: Any, kwargs: Arguments) -> Any:
        """The stack's output, or None if the call is not a step that our decoder takes."""
        cache, ids = arguments.get("cache"), arguments.get("input_ids")
        if not stack._fusion.layout.is_causal(stack):
            return None
        if cache is None:
            if arguments.get("use_cache") is False:
                _log_refusal(type(stack).__name__, "use_cache is False")
            return None
        replay = next((r for held, r in self.replays if held() is cache and r.stack is stack), None)
        is_step = isinstance(ids, Tensor) and ids.dim() == 2 and ids.size(1) == 1 and len(ids) > 0
        if replay is None and not (
            is_step and cache not in self.refused and cache.get_seq_length()
        ):
            return None
        try:
            if replay is not None:
                assert replay.borrower is not None
                if not (is_step and replay.borrower.is_open):
                    raise Refusal("its cache is read or changed between steps")
                if reason := replay.obstacle(arguments):
                    raise Refusal(reason)
                if not replay.is_full():
                    return replay.step(args, kwargs)
                self.expected_steps = max(self.expected_steps, _USUAL_STEPS)
            self._close_unwanted(cache)
            replay = ReplayedStack(stack, arguments, self.expected_steps)
            self.replays.append((weakref.ref(cache), replay))
            return replay.step(args, kwargs)
        except Refusal as refusal:
            _log_refusal(type(stack).__name__, str(refusal))
            self._close_unwanted(cache)
            self.refused.add(cache)
            return None

    def _close_unwanted(self, cache: Any) -> None:
        """Those that serve this cache, or one that is gone."""
        for held, replay in list(self.replays):
            if held() is None or held() is cache:
                replay.close()
                self.replays.remove((held, replay))

    def close(self) -> None:
        for _, replay in self.replays:
            replay.close()


@functools.lru_cache(maxsize=256)
def _log_refusal(name: str, reason: str) -> None:
    logger.info("%s does not generate with a replayed step in some calls: %s", name, reason)
