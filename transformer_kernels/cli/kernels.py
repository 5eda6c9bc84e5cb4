"""The subcommands about this machine's kernels."""

from argparse import Namespace
from typing import Any

from .. import diagnostics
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


def add_commands(commands: Any) -> None:
    add_command(commands, "info", _info, "say which back ends run here, and why")
    add_command(
        commands, "check", _check, "compare every kernel with the reference on this machine"
    )
