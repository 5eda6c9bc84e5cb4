"""Times several ways to do the same work, in turns, after checking that they agree."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..memory import can_measure, peak_bytes
from . import limits

Call = Callable[[], Any]
Record = dict[str, Any]

OURS, EAGER, COMPILED, NUMPY = "ours", "torch", "torch.compile", "NumPy"
HUGGING_FACE, OWN_KERNEL = "Hugging Face", "our kernel, pinned"
_SECONDS_A_TURN = 0.02
_SECONDS_OF_SPINNING = 0.15  # how long another library's threads stay busy after its call
_CYCLES_A_SECOND = 2e9
_ROUNDS_ON_A_GPU = 5  # it is far steadier than a shared CPU
_TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}


class Disagreement(AssertionError):
    """Two contenders give other results, so their times would mean nothing."""


class Staged:
    """A call that needs setting up each time. `stage` is not timed, and returns the call."""

    def __init__(self, stage: Callable[[], Call]) -> None:
        self.stage = stage

    def __call__(self) -> Any:
        return self.stage()()


def _ready(call: Call) -> Call:
    return call.stage() if isinstance(call, Staged) else call


def with_backward(forward: Call, inputs: Sequence[Tensor]) -> Call:
    """Forward and backward, under upstream gradients that every contender shares."""
    upstream: list[Tensor] = []

    def call() -> Any:
        out = forward()
        if not upstream:
            upstream.extend(map(upstream_gradient, _flat(out)))
        return out, *torch.autograd.grad(out, inputs, upstream)

    return call


def upstream_gradient(output: Tensor) -> Tensor:
    """Random, and the same for each output of one shape."""
    generator = torch.Generator(output.device).manual_seed(1)
    return torch.randn(output.shape, generator=generator, device=output.device, dtype=output.dtype)


def _flat(result: Any) -> list[Tensor]:
    if isinstance(result, (tuple, list)):
        return [tensor for part in result for tensor in _flat(part)]
    return [torch.as_tensor(np.asarray(result) if np.isscalar(result) else result).detach()]


def assert_agree(calls: Mapping[str, Call], dtype: torch.dtype) -> None:
    """Relative to the norm of each result. A contender may give only the first few results."""
    ours = _flat(calls[OURS]()) if calls else []
    for name, call in calls.items():
        for expected, found in zip(ours, _flat(call()) if name != OURS else (), strict=False):
            found = found.to(expected.device)
            if expected.is_floating_point():
                error = (found.float() - expected.float()).norm() / expected.float().norm()
                if not error <= _TOLERANCES[dtype]:
                    raise Disagreement(f"{name} differs from ours by {error:.2g}")
            elif not torch.equal(found, expected):
                raise Disagreement(f"{name} gives other tokens than ours")


@dataclasses.dataclass
class Timer:
    """Calling it measures one case, and leaves the figures in `record`."""

    device: torch.device
    seconds: float = 1.0  # for a case's rounds, of which there are at least three
    group: str = ""  # the heading of the case in the table
    compiles: bool = False  # whether torch.compile is a contender
    other_libraries: bool = False  # whether those that are installed are, such as Liger
    with_numpy: bool = True
    record: Record | None = None
    samples: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # of each round

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def randn(self, *shape: int, dtype: torch.dtype, grad: bool = False) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype, requires_grad=grad)

    def torch_forms(self, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        """A function of torch's operators, as it is and compiled."""
        return {EAGER: function} | (
            {COMPILED: torch.compile(function, dynamic=False)} if self.compiles else {}
        )

    def repeat(self, take_turns: Call, rounds: int) -> None:
        for _ in range(rounds):
            take_turns()

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def _seconds(self, call: Call, repeats: int) -> float:
        if isinstance(call, Staged):
            return statistics.mean(self._seconds(call.stage(), 1) for _ in range(repeats))
        self._wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        self._wait()
        return (time.perf_counter() - start) / repeats

    def _device_seconds(self, call: Call, wall_seconds: float) -> float:
        """The GPU sleeps while the host queues the work, and then runs it with no gaps."""
        repeats = 1 if isinstance(call, Staged) else max(1, min(5, int(1e-3 / wall_seconds)))
        call = _ready(call)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int((2 * repeats * wall_seconds + 1e-3) * _CYCLES_A_SECOND))
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / repeats

    def _samples(
        self, calls: Mapping[str, Call], warm: Mapping[str, float], others: set[str]
    ) -> dict[str, list[float]]:
        """`others` are the contenders that may have a thread pool of their own."""
        samples: dict[str, list[float]] = {name: [] for name in calls}

        def take_turns() -> None:
            for name, call in calls.items():
                if name == NUMPY and samples[name] and warm[name] > 0.1:
                    continue  # slow, and far from the fastest peer
                if warm[name] < _SECONDS_A_TURN:
                    self._seconds(call, 1)  # brings its data and its threads back
                repeats = max(1, int(_SECONDS_A_TURN / warm[name]))
                if isinstance(call, Staged):  # setting up may take longer than the call
                    repeats = min(repeats, 3)
                samples[name].append(self._seconds(call, repeats))
                if not self.on_gpu and name in others:
                    time.sleep(_SECONDS_OF_SPINNING)

        a_round = sum(max(_SECONDS_A_TURN, seconds) for seconds in warm.values())
        a_round += _SECONDS_OF_SPINNING * (NUMPY in calls)
        most = _ROUNDS_ON_A_GPU if self.on_gpu else 15
        self.repeat(take_turns, min(most, max(3, int(self.seconds / a_round))))
        return samples

    def __call__(
        self,
        case: str,
        calls: Mapping[str, Call],
        dtype: torch.dtype = torch.float32,
        *,
        flops: float = 0,
        bytes_moved: int = 0,
        passes: int = 1,
        checked: Mapping[str, Call] | None = None,
        memory: bool = True,
        notes: Mapping[str, Any] | None = None,
    ) -> Record:
        """`checked` stands in for `calls` in the agreement check, such as without dropout.

        `flops`, and `passes` times `bytes_moved`, are the least that the work needs. The slower of
        the two at the machine's own rates, which are measured in the same turns, is the limit.
        """
        first_calls = {name: self._seconds(call, 1) for name, call in calls.items()}
        assert_agree(calls if checked is None else checked, dtype)
        peaks = {}
        if flops and (arithmetic := limits.arithmetic(self.device, dtype)):
            peaks["arithmetic"] = (*arithmetic, flops)
        if bytes_moved:
            peaks["memory"] = (*limits.traffic(self.device, bytes_moved), bytes_moved * passes)
        timed = {**calls, **{name: peak[0] for name, peak in peaks.items()}}
        warm = {
            name: first_calls[name]
            if first_calls.get(name, 0) > 0.3 and name != COMPILED and not self.on_gpu
            else self._seconds(call, 1)
            for name, call in timed.items()
        }
        samples = self.samples = self._samples(timed, warm, calls.keys() - {OURS, EAGER, COMPILED})
        seconds = {name: statistics.median(samples[name]) for name in calls}
        self.record = {
            "group": self.group,
            "case": f"{case}, {str(dtype).removeprefix('torch.')}",
            "rounds": len(samples[OURS]),
            "seconds": seconds,
            "first_call_seconds": first_calls,
            "floor_seconds": {
                name: min(samples[name]) * needed / done
                for name, (_, done, needed) in peaks.items()
            },
            "peak_bytes": {
                name: peak_bytes(_ready(calls[name]), self.device)
                for name in (OURS, EAGER)
                if memory and name in calls and can_measure(self.device)
            },
            **(notes or {}),
        }
        if self.on_gpu:
            self.record["device_seconds"] = {
                name: min(self._device_seconds(call, seconds[name]) for _ in range(2))
                for name, call in calls.items()
                if name != NUMPY
            }
        return self.record
