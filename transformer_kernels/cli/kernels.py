"""The subcommands about this machine's kernels."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import torch

from .. import diagnostics
from ..errors import ArgumentError
from .commands import add_command


def _info(args: Namespace) -> None:
    for name, value in diagnostics.info().items():
        print(f"{name:20} {value}")


def _check(args: Namespace) -> int:
    _info(args)
    print(
        "\n| device | op | dtype | back end | error in roundings | result |",
        "|---" * 6 + "|",
        sep="\n",
    )
    failures = 0
    for device in diagnostics.devices()[:2]:
        for op, dtype, backend, roundings, failure in diagnostics.check(device):
            cells = (
                device,
                op,
                str(dtype).removeprefix("torch."),
                backend,
                f"{roundings:.1f}",
                failure or "ok",
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            failures += failure is not None
    return min(failures, 1)


def add_device_option(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu or cuda:N; default: the first GPU, or else the CPU")


def chosen_device(option: str | None) -> torch.device:
    known = {str(device): device for device in diagnostics.devices()}
    name = option or ("cuda" if torch.cuda.is_available() else "cpu")
    device = known.get("cuda:0" if name == "cuda" else name)
    if device is None:
        raise ArgumentError(f"--device must be one of {', '.join(known)}, not {name!r}")
    return device


def _tune(args: Namespace) -> None:
    from ..tuning.measure import tune

    device = chosen_device(args.device)
    path = tune(device, args.minutes, args.output, lambda line: print(line, file=sys.stderr))
    print(f"Saved {path}")


def add_commands(commands: Any) -> None:
    add_command(commands, "info", _info, "say which back ends run here, and why")
    add_command(
        commands, "check", _check, "compare every kernel with the reference on this machine"
    )
    tune = add_command(commands, "tune", _tune, "measure which kernels and tiles are fastest here")
    add_device_option(tune)
    tune.add_argument(
        "--minutes", type=float, default=5.0, help="starts nothing new after this; default: 5"
    )
    tune.add_argument("--output", type=Path, help="default: your cache folder, where calls find it")
