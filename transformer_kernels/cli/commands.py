"""How a subcommand joins the parser."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

Run = Callable[[Namespace], int | None]  # returns the exit status, or None for success


def add_command(commands: Any, name: str, run: Run, help: str) -> ArgumentParser:
    """`commands` is what `add_subparsers` returned."""
    parser = commands.add_parser(name, help=help, description=help)
    parser.set_defaults(run=run)
    return parser
