"""Times candidate tiles for the Triton attention kernels, and writes the tile table.

    python -m benchmarks.sweep_tiles --output tiles.json [--only REGEX]

Copy the output over `transformer_kernels/backends/triton/tiles.json`. Without a GPU, it tries one
entry under the interpreter and writes the table back unchanged.
"""

import argparse
import copy
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import triton  # noqa: E402

import transformer_kernels as tk  # noqa: E402
from transformer_kernels.backends import gpu  # noqa: E402
from transformer_kernels.backends.triton import tiles  # noqa: E402

from .harness.comparison import OURS, assert_agree, with_backward  # noqa: E402


def candidates(entry: str, present: list[int]) -> Iterator[list[int]]:
    """The present tiles and their neighbours. One pass keeps its keys: they decide when it runs."""
    queries, keys, _, _ = present
    yield present
    other_keys = [keys] if entry.startswith("one_pass") else [keys // 2, keys, 2 * keys]
    for option in itertools.product(
        [queries // 2, queries, 2 * queries], other_keys, (4, 8), (2, 3)
    ):
        area = option[0] * option[1] // option[2]  # scores a warp; more spill, and fewer idle
        if min(option[:2]) >= 16 and 256 <= area <= 4096 and list(option) != present:
            yield list(option)


def workloads(entry: str, keys: int) -> list[Callable[[], object]]:
    """An entry serves both plain calls and training with padding and dropout."""
    kernel, size, dim, variant = entry.split("/")
    length = keys if kernel == "one_pass" else 2048 if HAS_GPU else 150
    shape = (16_384 // length, 8, length, int(dim)) if HAS_GPU else (1, 1, length, int(dim))
    dtype = torch.float32 if size == "4" else torch.bfloat16
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=kernel != "forward") for _ in range(3)]
    bias = torch.randn(shape[1], length, length, dtype=dtype) if variant == "masked" else None
    padding = torch.arange(length) >= torch.randint(1, length + 1, (shape[0], 1))

    def train() -> torch.Tensor:
        torch.manual_seed(0)
        return tk.scaled_dot_product_attention(*inputs, bias, 0.1, True, key_padding_mask=padding)

    forwards = [lambda: tk.scaled_dot_product_attention(*inputs, bias), train]
    return forwards if kernel == "forward" else [with_backward(call, inputs) for call in forwards]


def measure(calls: list[Callable[[], object]], expected: list[object], only_compile: bool) -> float:
    """The product of the workloads' milliseconds, or infinity if one fails or disagrees."""
    cost = 1.0
    try:
        for call, result in zip(calls, expected, strict=True):
            assert_agree(
                {OURS: call, "the present tiles": lambda result=result: result}, torch.bfloat16
            )
            if HAS_GPU and not only_compile:
                cost *= triton.testing.do_bench(call, warmup=2, rep=15, return_mode="median")
    except Exception as error:  # such as too much shared memory
        print(f"  {type(error).__name__}: {str(error)[:100]}")
        return float("inf")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--only", default="/2/(64|128)/plain" if HAS_GPU else "forward/4/64/plain")
    parser.add_argument("--compile", metavar="I/N", help="only compile every N-th candidate")
    args = parser.parse_args()
    index, count = map(int, (args.compile or "0/1").split("/"))
    torch.set_default_device("cuda" if HAS_GPU else "cpu")
    architecture = f"sm_{gpu.card(0 if HAS_GPU else -1).architecture}"
    table = tiles.TABLE.setdefault(architecture, copy.deepcopy(tiles.TABLE["sm_86"]))
    for entry in filter(re.compile(args.only).search, list(table)):
        present, costs = table[entry], {}
        calls = workloads(entry, present[1])
        with tk.use_backend("triton"):
            expected = [call() for call in calls]
            for option in list(candidates(entry, present))[index::count]:
                table[entry] = option
                costs[tuple(option)] = measure(calls, expected, bool(args.compile))
                print(entry, option, f"{costs[tuple(option)]:.4g}", flush=True)
        table[entry] = present if args.compile else list(min(costs, key=costs.__getitem__))
        if not args.compile:
            text = json.dumps(tiles.TABLE, indent=1)
            args.output.write_text(
                re.sub(r"\[[^]]*\]", lambda m: str(json.loads(m[0])), text) + "\n"
            )


if __name__ == "__main__" and HAS_GPU:
    main()
elif __name__ == "__main__":
    from pytest import MonkeyPatch

    from tests.support.interpreter import mended

    with mended(MonkeyPatch()):
        main()
