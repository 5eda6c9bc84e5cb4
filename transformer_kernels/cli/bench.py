"""The subcommand that times the kernels, or a Hugging Face model, on this machine."""

import importlib.util
import itertools
import sys
import tempfile
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..bench import kernels, report
from ..bench.inputs import made_up_sentences
from ..bench.machine import describe_machine, hardware
from ..bench.timing import EAGER, NUMPY, Disagreement, Record
from ..errors import ArgumentError, InputError
from ..seq2seq.text import read_sources
from .commands import add_command
from .kernels import add_device_option, chosen_device

_BATCH_SIZES = {"inference": (1, 32), "training": (8,), "generation": (1, 8)}
_NEW_TOKENS = 32
_MOST = 2**16  # of any count
_MODEL_OPTIONS = "work text field batch_size max_length new_tokens dtype keep_padding".split()  # noqa: SIM905
_EXTRA = "`pip install {}`, or install this package with its extra [bench]"

Case = Callable[[], Record]


def _bench(args: Namespace) -> int:
    from tqdm import tqdm

    for name in _MODEL_OPTIONS:
        if getattr(args, name) and not args.model:
            raise ArgumentError(f"--{name.replace('_', '-')} needs --model")
    device, path = chosen_device(args.device), _output_path(args.output, args.overwrite)
    if args.threads:
        torch.set_num_threads(args.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    details: list[str] = []
    cases = _model_cases(args, device, details) if args.model else kernels.cases(device)
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if not can_plot:
        print(f"There will be no plot. For one, {_EXTRA.format('matplotlib')}.", file=sys.stderr)
    machine = describe_machine(device)
    records: list[Record] = []
    try:
        for case in tqdm(cases, "Timing", unit="case", leave=False):
            record = case()
            report.save(path, machine, record, keeps_others=bool(records))
            records.append(record)
    except Disagreement as error:
        print(f"transformer-kernels: {error}; run `transformer-kernels check`", file=sys.stderr)
        return 1
    finally:  # what was measured before an interrupt or an error is shown too
        if records:
            print(hardware(machine), report.text_table(records), sep="\n")
            print("A peer's column is its time over ours, so a figure under 1 is a loss.")
            print(*details, sep="", end="")
            if can_plot:
                _plot(records, hardware(machine), path.with_suffix(".png"))
            print(f"\nSaved {path}" + f" and {path.with_suffix('.png')}" * can_plot)
    return 0


def _output_path(path: Path | None, overwrites: bool) -> Path:
    """Fails now, and not after the first case, if the results cannot be saved."""
    path = path or Path(time.strftime("bench-%Y%m%d-%H%M%S.json"))
    if path.suffix != ".json":
        raise ArgumentError(f"--output must name a .json file, not {path}")
    for file in (path, path.with_suffix(".png")):
        if file.is_dir():
            raise InputError(f"{file} is a folder")
        if file.exists() and not overwrites:
            raise InputError(f"{file} exists; choose another --output, or pass --overwrite")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return path


def _lines(args: Namespace, count: int) -> list[str]:
    """A short file is repeated to fill the batch."""
    if args.text is None:
        if args.field:
            raise ArgumentError("--field needs --text")
        return made_up_sentences(count)
    lines = [line.text for line in read_sources(args.text, args.field) if not line.is_blank]
    if not lines:
        raise InputError(f"{args.text} has no text")
    return list(itertools.islice(itertools.cycle(lines), count))


def _model_cases(args: Namespace, device: torch.device, details: list[str]) -> list[Case]:
    """Each adds its own paragraph to `details`."""
    sizes = {work: args.batch_size or _BATCH_SIZES[work] for work in args.work or ["inference"]}
    if args.new_tokens and "generation" not in sizes:
        raise ArgumentError("--new-tokens needs --work generation")
    lines, new_tokens = _lines(args, max(map(max, sizes.values()))), args.new_tokens or _NEW_TOKENS
    if importlib.util.find_spec("transformers") is None:
        raise InputError(f"--model needs transformers: {_EXTRA.format('transformers')}")
    from ..bench.pretrained import Pretrained

    model = Pretrained.load(args.model, device, args.dtype and getattr(torch, args.dtype))
    longest = {work: model.longest_input(work, new_tokens, args.max_length) for work in sizes}

    def measure(work: str, size: int) -> Record:
        skips = not args.keep_padding
        comparison, record = model.measure(work, lines[:size], longest[work], new_tokens, skips)
        details.append(f"\n{record['group']}, {record['case']}\n{comparison.details()}\n")
        return record

    return [partial(measure, work, size) for work in sizes for size in dict.fromkeys(sizes[work])]


def _plot(records: list[Record], device: str, path: Path) -> None:
    from ..bench import plots

    rows = {}
    for record in records:
        ratios = report.speedups(record)
        rows[f"{record['group']}\n{record['case']}"] = {
            f"over {label}": (ratios[name], "")
            for name, label in ((EAGER, "eager torch"), (NUMPY, NUMPY))
            if name in ratios
        }
    plots.bars(rows, f"Speed-up on {device}", path)


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= _MOST):
        raise ArgumentTypeError(f"must be a whole number from 1 to {_MOST}, not {text!r}")
    return int(text)


def add_commands(commands: Any) -> None:
    help = "time the kernels against NumPy and torch, or a Hugging Face model against itself"
    bench = add_command(commands, "bench", _bench, help)
    add_device_option(bench)
    bench.add_argument("--threads", type=_count, metavar="N", help="default: torch's own")
    bench.add_argument(
        "--output",
        type=Path,
        metavar="FILE.json",
        help="the plot goes beside it; default: bench-DATE-TIME.json",
    )
    bench.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    add = bench.add_argument_group("a Hugging Face model, stock beside accelerated").add_argument
    add("--model", metavar="NAME_OR_FOLDER", help="one that reads text")
    add("--work", nargs="+", choices=_BATCH_SIZES, help="one or several; default: inference")
    add(
        "--text",
        type=Path,
        metavar="FILE",
        help="a text a line, or JSON, CSV or TSV; a batch is its first ones; default: made-up text",
    )
    add("--field", help="the field or column of --text that holds the texts")
    add(
        "--batch-size",
        type=_count,
        nargs="+",
        metavar="N",
        help="default: 1 and 32 for inference, 8 for training, 1 and 8 for generation",
    )
    add("--max-length", type=_count, metavar="N", help="cut texts to N tokens; default: up to 512")
    add("--new-tokens", type=_count, metavar="N", help=f"to generate; default: {_NEW_TOKENS}")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the saved one")
    add("--keep-padding", action="store_true", help="accelerate without skip_padding=True")
