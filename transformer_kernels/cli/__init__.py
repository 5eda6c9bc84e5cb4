"""The `transformer-kernels` command. Each subcommand is a thin call into the Python API."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence

from ..errors import ArgumentError, InputError
from . import bench, export, kernels, seq2seq


def _parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser("transformer-kernels")
    commands = root.add_subparsers(required=True, metavar="command")
    for group in (kernels, bench, seq2seq, export):
        group.add_commands(commands)
    return root


def _refuse_empty_values(args: argparse.Namespace) -> None:
    """An unset shell variable must not pass for an option that was left out."""
    for name, value in vars(args).items():
        if value == "":
            raise ArgumentError(f"the value given for {name.replace('_', '-')} is empty")


@contextlib.contextmanager
def _whole_output() -> Iterator[None]:
    """UTF-8 through a buffer: Python's unbuffered stdout drops the rest of a short write."""
    if sys.stdout is not sys.__stdout__:
        yield
        return
    with (
        open(1, "w", buffering=1, encoding="utf-8", closefd=False) as stream,
        contextlib.redirect_stdout(stream),
    ):
        yield


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _refuse_empty_values(args)
        with _whole_output():
            return args.run(args) or 0
    except (InputError, ArgumentError) as error:
        message = str(error)
    except BrokenPipeError:
        return 141  # as a shell reports SIGPIPE
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ModuleNotFoundError as error:
        extra, modules = getattr(args, "extra", ("seq2seq", seq2seq.EXTRA_MODULES))
        if (error.name or "").split(".")[0] not in modules:
            raise
        message = f"this command needs {error.name}: install the package with its extra [{extra}]"
    except (MemoryError, RuntimeError) as error:
        # Torch's CPU allocator raises a plain RuntimeError.
        signs = ("out of memory", "DefaultCPUAllocator")
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in signs):
            raise
        message = "out of memory; ask for a smaller model, batch or beam"
    except KeyboardInterrupt:
        return 130
    print(f"transformer-kernels: {message}", file=sys.stderr)
    return 1
