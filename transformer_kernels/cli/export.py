"""The subcommand that takes a trained model out of Python."""

from argparse import Namespace
from typing import Any

from .commands import add_command

# The command imports these late, so that the others run without them.
EXTRA_MODULES = ("onnx", "safetensors", "tokenizers")


def _export(args: Namespace) -> None:
    from ..seq2seq.export import export_onnx

    for path in export_onnx(args.model, args.output, overwrite=args.overwrite):
        print(f"{path.stat().st_size / 1e6:8.2f} MB  {path}")


def add_commands(commands: Any) -> None:
    help = "write a model as ONNX, for ONNX Runtime or a browser"
    parser = add_command(commands, "export", _export, help)
    parser.set_defaults(extra=("export", EXTRA_MODULES))
    parser.add_argument("model", metavar="MODEL", help="the folder that train wrote")
    parser.add_argument("--output", required=True, metavar="FOLDER")
    parser.add_argument("--overwrite", action="store_true", help="replace the export in FOLDER")
