"""Times several ways to do the same work, in turns, after checking that they agree."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transformer_kernels.memory import peak_bytes

from . import machine

Call = Callable[[], Any]

OURS, EAGER, COMPILED, NUMPY = "ours", "torch", "torch.compile", "NumPy"
_SECONDS_A_TURN = 0.02
_CYCLES_A_SECOND = 2e9
_ROUNDS_ON_A_GPU = 5  # it is far steadier than a shared CPU
_TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}


def with_backward(forward: Call, inputs: Sequence[Tensor]) -> Call:
    """Forward and backward, under upstream gradients that every contender shares."""
    upstream: list[Tensor] = []

    def call() -> Any:
        out = forward()
        if not upstream:
            generator = torch.Generator(inputs[0].device).manual_seed(1)
            upstream.extend(
                torch.randn(each.shape, generator=generator, device=each.device, dtype=each.dtype)
                for each in _flat(out)
            )
        return out, *torch.autograd.grad(out, inputs, upstream)

    return call


def _flat(result: Any) -> list[Tensor]:
    if isinstance(result, (tuple, list)):
        return [tensor for part in result for tensor in _flat(part)]
    return [torch.as_tensor(np.asarray(result) if np.isscalar(result) else result).detach()]


def assert_agree(calls: Mapping[str, Call], dtype: torch.dtype) -> None:
    """Relative to the norm of each result. A contender may give only the first few results."""
    ours = _flat(calls[OURS]())
    for name, call in calls.items():
        for expected, found in zip(ours, _flat(call()) if name != OURS else (), strict=False):
            found = found.to(expected.device)
            if expected.is_floating_point():
                error = (found.float() - expected.float()).norm() / expected.float().norm()
                assert error <= _TOLERANCES[dtype], f"{name} differs from ours by {error:.2g}"
            else:
                assert torch.equal(found, expected), f"{name} gives other tokens than ours"


class Comparison:
    def __init__(self, benchmark: Any, device: torch.device, full: bool, compiles: bool) -> None:
        self.benchmark, self.device, self.full, self.compiles = benchmark, device, full, compiles
        self.on_gpu = device.type == "cuda"
        self.record: dict[str, Any] | None = None

    def randn(self, *shape: int, dtype: torch.dtype, grad: bool = False) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype, requires_grad=grad)

    def torch_forms(self, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        """A function of torch's operators, as it is and compiled."""
        return {EAGER: function} | (
            {COMPILED: torch.compile(function, dynamic=False)} if self.compiles else {}
        )

    def _seconds(self, call: Call, repeats: int) -> float:
        torch.cuda.synchronize() if self.on_gpu else None
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize() if self.on_gpu else None
        return (time.perf_counter() - start) / repeats

    def _device_seconds(self, call: Call, wall_seconds: float) -> float:
        """The GPU sleeps while the host queues the work, and then runs it with no gaps."""
        repeats = max(1, min(5, int(1e-3 / wall_seconds)))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int((2 * repeats * wall_seconds + 1e-3) * _CYCLES_A_SECOND))
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / repeats

    def __call__(
        self,
        group: str,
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
    ) -> None:
        """`checked` stands in for `calls` in the agreement check, such as without dropout.

        `flops`, and `passes` times `bytes_moved`, are the least that the work needs. The slower of
        the two at the machine's own rates, which are measured in the same turns, is the limit.
        """
        first_calls = {name: self._seconds(call, 1) for name, call in calls.items()}
        assert_agree(checked or calls, dtype)
        limits = {}
        if flops:
            limits["arithmetic"] = (*machine.arithmetic(self.device, dtype), flops)
        if bytes_moved:
            limits["memory"] = (*machine.traffic(self.device, bytes_moved), bytes_moved * passes)
        timed = {**calls, **{name: limit[0] for name, limit in limits.items()}}
        warm = {
            name: first_calls[name]
            if first_calls.get(name, 0) > 0.3 and name != COMPILED
            else self._seconds(call, 1)
            for name, call in timed.items()
        }
        samples: dict[str, list[float]] = {name: [] for name in timed}

        def take_turns() -> None:
            for name, call in timed.items():
                if name == NUMPY and samples[name] and warm[name] > 0.1:
                    continue  # slow, and no target depends on it
                if warm[name] < _SECONDS_A_TURN:
                    self._seconds(call, 1)  # brings its data and its threads back
                samples[name].append(self._seconds(call, max(1, int(_SECONDS_A_TURN / warm[name]))))
                if not self.on_gpu and name not in (OURS, EAGER, COMPILED, *limits):
                    time.sleep(0.15)  # a peer's own thread pool spins for a while after its call

        a_round = sum(max(_SECONDS_A_TURN, seconds) for seconds in warm.values()) + 0.15 * (
            NUMPY in calls
        )
        most = _ROUNDS_ON_A_GPU if self.on_gpu else 15
        rounds = min(most, max(3, int((2.0 if self.full else 0.8) / a_round)))
        self.benchmark.pedantic(take_turns, rounds=rounds)
        seconds = {name: statistics.median(found) for name, found in samples.items()}
        floors = {
            name: min(samples[name]) * needed / done for name, (_, done, needed) in limits.items()
        }
        self.record = {
            "group": group,
            "case": f"{case}, {str(dtype).removeprefix('torch.')}",
            "rounds": rounds,
            "seconds": {name: seconds[name] for name in calls},
            "first_call_seconds": first_calls,
            "floor_seconds": floors,
            "peak_bytes": {
                name: peak_bytes(calls[name], self.device)
                for name in (OURS, EAGER)
                if memory and name in calls
            },
            **(notes or {}),
        }
        if self.on_gpu:
            self.record["device_seconds"] = {
                name: min(self._device_seconds(call, seconds[name]) for _ in range(2))
                for name, call in calls.items()
            }
        self.benchmark.extra_info.update(self.record)
