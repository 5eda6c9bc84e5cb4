"""`compare`: what `accelerate` does for one model on its own inputs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..integrations.accelerate import accelerate_with_report, restore
from ..nn.override import is_installed, is_overridden, module_of
from .differences import Difference, Padding, difference, equal_share, tensors_in
from .profile import time_shares
from .report import aligned, duration
from .sandbox import Sandbox, State, kept_random_states
from .timing import EAGER, OURS, Call, Record, Staged, Timer, upstream_gradient

_SECONDS = 2.0  # for the timed rounds, of which there are at least three
_IGNORED_LABEL = -100


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. Print it, read its fields, or take `as_dict()`."""

    work: str  # such as "BertModel, forward, on cpu"
    stock_seconds: float
    accelerated_seconds: float
    speedup: float
    stock_peak_bytes: int | None  # None where memory cannot be measured
    accelerated_peak_bytes: int | None
    largest_difference: float | None  # of the floating-point outputs
    largest_output: float | None
    largest_gradient_difference: float | None  # of a training step's
    largest_gradient: float | None
    equal_tokens: float | None  # the share of the integer outputs that are equal
    time_shares: dict[str, float]  # of the accelerated call
    report: list[str]  # what `accelerate` replaced, and what it left and why

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        times = (self.stock_seconds, self.accelerated_seconds)
        rows = [["", "stock", "accelerated"], ["time", *map(duration, times)]]
        if self.stock_peak_bytes is not None and self.accelerated_peak_bytes is not None:
            peaks = (self.stock_peak_bytes, self.accelerated_peak_bytes)
            rows.append(["peak memory", *(f"{size / 1e6:,.1f} MB" for size in peaks)])
        return f"{self.work}: {self.speedup:.2f}x as fast\n{aligned(rows)}\n{self.details()}"

    def details(self) -> str:
        """The differences, where the time goes, and what was left as it was."""
        lines = [
            f"largest difference in the {what}: {gap:.1e}, among values up to {scale:.3g}"
            for what, gap, scale in (
                ("outputs", self.largest_difference, self.largest_output),
                ("gradients", self.largest_gradient_difference, self.largest_gradient),
            )
            if gap is not None
        ]
        if self.equal_tokens is not None:
            share = "all" if self.equal_tokens == 1 else f"{min(self.equal_tokens, 0.999):.1%}"
            lines.append(f"equal tokens: {share}")
        lines = lines or ["the outputs hold no tensor to compare"]
        lines.append("where the accelerated time goes:")
        lines += [f"  {x:4.0%}  {name}" for name, x in self.time_shares.items() if x >= 0.005]
        done = ("replaced", "fused", "skipped")
        lines += [f"accelerate: {line}" for line in self.report if not line.startswith(done)]
        return "\n".join(lines)


def compare(
    model: nn.Module | Callable[..., Any],
    /,
    *args: Any,
    training_step: bool = False,
    loss_fn: Callable[[Any], Tensor] | None = None,
    skip_padding: bool = False,
    **kwargs: Any,
) -> Comparison:
    """Time `model(*args, **kwargs)` as stock and accelerated, and compare the results.

    `model` may be a method of a module, such as `model.generate`. The call runs in eval mode with
    no gradients, or with `training_step` in train mode and with a backward pass. That starts from
    `loss_fn(output)`, which implies a training step, or else from the output's `loss`, or else from
    its first tensor. `skip_padding` is `accelerate`'s.

    The model, its gradients, the inputs and the random states are left as they were, and no weight
    is copied. No other thread may use the model meanwhile.
    """
    trial = Trial(model, args, kwargs, training_step or loss_fn is not None, loss_fn, skip_padding)
    return trial.run()[0]


@dataclasses.dataclass
class Trial:
    """One use of `compare`."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    trains: bool
    loss_fn: Callable[[Any], Tensor] | None
    skip_padding: bool

    def __post_init__(self) -> None:
        self.model, self.method = self.target, "__call__"
        if isinstance(self.target, MethodType):
            self.model, self.method = module_of(self.target.__self__), self.target.__name__
        if not (isinstance(self.model, nn.Module) and hasattr(self.model, self.method)):
            kind = type(self.target).__name__
            raise TypeError(f"model must be a torch.nn.Module or a method of one, not {kind}")
        self.padding = Padding()
        self._upstream: Tensor | None = None

    def run(self, case: str = "", group: str = "") -> tuple[Comparison, Record]:
        """The record is for a table, under the names `case` and `group`."""
        tensors = [*self.model.parameters(), *tensors_in((self.args, self.kwargs))]
        devices = {tensor.device for tensor in tensors}
        device = max(devices, key=lambda d: (d.type != "cpu", str(d)), default=torch.device("cpu"))
        if device.type == "meta":
            raise ArgumentError("the model or an input is on the meta device, and has no values")
        dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)
        with (
            kept_random_states(devices),
            torch.inference_mode(False) if self.trains else contextlib.nullcontext(),
            torch.set_grad_enabled(self.trains),
            torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
            Sandbox(self.model) as self.sandbox,
        ):
            states, report = self._states()
            outputs, gradients, equal_tokens = self._differences(states, devices)
            calls = {name: Staged(partial(self._stage, state)) for name, state in states.items()}
            timer = Timer(device, _SECONDS, group)
            record = timer(case, calls, dtype, checked={})
            seconds, peaks = record["seconds"], record["peak_bytes"]
            shares = time_shares(calls[OURS], device, min(timer.samples[OURS]))
        work = "forward" if self.method == "__call__" else self.method
        comparison = Comparison(
            f"{type(self.model).__name__}, {work}{' and backward' * self.trains}, on {device}",
            seconds[EAGER],
            seconds[OURS],
            seconds[EAGER] / seconds[OURS],
            peaks.get(EAGER),
            peaks.get(OURS),
            *outputs,
            *gradients,
            equal_tokens,
            shares,
            report,
        )
        return comparison, record

    def _states(self) -> tuple[dict[str, State], list[str]]:
        """Both contenders, and `accelerate`'s report. An accelerated model keeps `skip_padding`."""
        states, skips = {}, self.skip_padding or bool(self._skipping_stacks())
        # Where another tool has wrapped our forward, `accelerate` could not put it back.
        is_wrapped = any(is_installed(m) and not is_overridden(m) for m in self.sandbox.modules)
        for name in (EAGER, OURS):
            states[name] = self.sandbox.new_state()
            if name == EAGER or not is_wrapped:
                restore(self.model)
            if not (self.trains and self.model.training):  # or some parts may be in eval by design
                self.model.train(self.trains)
        report = accelerate_with_report(self.model, skips)
        return states, ["the model was accelerated already"] if is_wrapped else report

    def _skipping_stacks(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if vars(module).get("skip_padding")]

    def _stage(self, state: State) -> Call:
        self.sandbox.use(state)
        self.model.zero_grad()
        torch.clear_autocast_cache()  # a real call casts its weights anew
        return partial(self._step, *self.sandbox.inputs((self.args, self.kwargs)))

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = getattr(self.model, self.method)(*args, **kwargs)
        if self.trains:
            self._backward(output)
        return output

    def _backward(self, output: Any) -> None:
        start: Tensor | None
        if self.loss_fn is not None:
            start = self.loss_fn(output)
            if not (isinstance(start, Tensor) and start.numel() == 1):
                raise ArgumentError("loss_fn must return a tensor with one element")
        else:
            loss = (
                output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
            )
            start = next((t for t in tensors_in((loss, output)) if t.requires_grad), None)
        if start is None or not start.requires_grad:
            raise ArgumentError("a training step needs an output that requires a gradient")
        if start.numel() == 1:
            start.backward()
            return
        if self._upstream is None or self._upstream.shape != start.shape:
            self._upstream = self.padding.zeroed(upstream_gradient(start))
        start.backward(self._upstream)

    def _differences(
        self, states: dict[str, State], devices: set[torch.device]
    ) -> tuple[Difference, Difference, float | None]:
        """Each runs once with no dropout, and from the same random state."""
        stacks, outputs, gradients = self._skipping_stacks(), {}, {}
        labels, config = self.kwargs.get("labels"), getattr(self.model, "config", None)
        if stacks and isinstance(labels, Tensor) and getattr(config, "is_encoder_decoder", False):
            self.padding.masks.append(labels == _IGNORED_LABEL)
        for name, state in states.items():
            self.sandbox.use(state)
            self.model.zero_grad()
            args, kwargs = self.sandbox.inputs((self.args, self.kwargs))
            watching = self.padding.watching(stacks if name == EAGER else ())
            with kept_random_states(devices), _without_dropout(self.model), watching:
                found = tensors_in(self._step(args, kwargs))
            outputs[name] = [self.padding.zeroed(_dense(t.detach())).cpu() for t in found]
            leaves = [*self.model.parameters(), *tensors_in((args, kwargs))]
            gradients[name] = [_gradient(t) for t in leaves if self.trains and t.requires_grad]
        if self.method == "generate":
            prompts = tensors_in((self.args, self.kwargs))
            outputs = {name: [_new_tokens(t, prompts) for t in outputs[name]] for name in outputs}
        pair = outputs[EAGER], outputs[OURS]
        return difference(*pair), difference(gradients[EAGER], gradients[OURS]), equal_share(*pair)


def _dense(tensor: Tensor) -> Tensor:
    return torch.nested.to_padded_tensor(tensor, 0) if tensor.is_nested else tensor


def _new_tokens(output: Tensor, inputs: list[Tensor]) -> Tensor:
    """A decoder returns its prompt too, which would count as equal tokens."""
    for prompt in inputs:
        if output.dim() == prompt.dim() == 2 and output[:, : prompt.size(1)].equal(prompt.cpu()):
            return output[:, prompt.size(1) :]
    return output


def _gradient(leaf: Tensor) -> Tensor:
    """On the CPU, so that a GPU need not hold two sets of them."""
    return torch.zeros_like(leaf, device="cpu") if leaf.grad is None else leaf.grad.cpu()


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Eval mode, but for recurrent layers: cuDNN's have no backward pass in it."""
    modes = {module: module.training for module in model.modules()}
    rates = {module: module.dropout for module in modes if isinstance(module, nn.RNNBase)}
    for module in modes:
        module.training &= module in rates
    for module in rates:
        module.dropout = 0.0
    yield
    for module, training in modes.items():
        module.training = training
    for module, rate in rates.items():
        module.dropout = rate
