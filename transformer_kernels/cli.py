"""The `transformer-kernels` command. Each subcommand is a thin call into the Python API."""

import argparse
import dataclasses
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import diagnostics
from .errors import ArgumentError, InputError
from .seq2seq import text
from .seq2seq.settings import Settings

_EXTRA_MODULES = ("tokenizers", "safetensors", "sacrebleu", "rouge_score", "matplotlib", "tqdm")
_COPY_TASK_SETTINGS = {
    "epochs": 6.0,
    "d_model": 64,
    "num_layers": 2,
    "dim_feedforward": 128,
    "batch_tokens": 800,
    "dropout": 0.0,
}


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


def _pairs(args: Namespace, prefix: str = "") -> list[text.Pair] | None:
    source, target, data = (getattr(args, prefix + name) for name in ("source", "target", "data"))
    flag = "--" + prefix.replace("_", "-")
    if bool(source) != bool(target) or (source and data):
        raise ArgumentError(f"give both {flag}source and {flag}target, or else {flag}data")
    if source:
        return text.read_parallel(source, target)
    return text.read_pairs(data, (args.source_field, args.target_field)) if data else None


def _given(args: Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _print_scores(hypotheses: list[str], pairs: list[text.Pair]) -> None:
    from .seq2seq.scores import score

    for name, value in score(hypotheses, pairs).items():
        print(f"{name:8} {value:6.2f}")


def _train(args: Namespace) -> None:
    from .seq2seq.training import train

    options = _given(args, [field.name for field in dataclasses.fields(Settings)])
    files = _pairs(args)
    pairs = files or text.noisy_copy_pairs(20_000, args.difficulty)
    if not files and not args.resume:
        options = _COPY_TASK_SETTINGS | options
    options |= _given(args, ("resume", "overwrite", "device"))
    translator = train(pairs, args.output, _pairs(args, "valid_"), **options)
    if not files and os.environ.get("RANK", "0") == "0":
        unseen = text.noisy_copy_pairs(200, args.difficulty, seed=1)
        found = translator.translate([pair.source for pair in unseen])
        print("The task is to copy the words and drop the digits:")
        print(unseen[0].source.text, "->", found[0])
        _print_scores(found, unseen)


def _translator(args: Namespace) -> Any:
    from .seq2seq.translator import Translator

    return Translator.load(args.model, args.device)


def _generated(args: Namespace, lines: list[text.Line]) -> list[str]:
    names = (
        "truncate",
        "num_beams",
        "max_new_tokens",
        "length_penalty",
        "temperature",
        "top_k",
        "top_p",
    )
    options = _given(args, names)
    options["do_sample"] = bool(options.keys() & names[-3:])
    return getattr(_translator(args), args.task)(lines, **options)


def _generate(args: Namespace) -> None:
    lines = text.read_lines(args.input)
    if args.field:
        lines = [
            line._replace(text=" ".join(text.field_of(line, args.field)))
            if line.text.strip()
            else line
            for line in lines
        ]
    sys.stdout.buffer.write("".join(line + "\n" for line in _generated(args, lines)).encode())


def _evaluate(args: Namespace) -> None:
    pairs = _pairs(args)
    if not pairs:
        raise ArgumentError("give --source and --target, or --data")
    _print_scores(_generated(args, [pair.source for pair in pairs]), pairs)


def _attention(args: Namespace) -> None:
    from .seq2seq.analysis import attention_maps

    if args.output.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise ArgumentError(f"--output must end in .png, .svg, .pdf or .jpg, not {args.output}")
    maps = attention_maps(_translator(args), args.text, args.target)
    maps[args.kind].plot(args.output, args.layer, args.head)
    print(f"{'kind':8} layer  entropy  sparsity  disagreement")
    for kind, found in maps.items():
        for layer, row in enumerate(zip(*found.statistics().values(), strict=True), 1):
            print("{:8} {:5} {:8.3f} {:9.3f} {:13.3f}".format(kind, layer, *row))


def _profile(args: Namespace) -> None:
    from .seq2seq.analysis import profile

    translator = _translator(args)
    lengths = args.lengths or [n for n in (8, 32, 128, 512) if n <= translator.model.max_length]
    timings = profile(translator, lengths, args.batch_size, args.new_tokens, args.num_beams)
    print("input length  latency, ms  tokens/s  peak MB")
    for timing in timings:
        print("{:12} {:12.1f} {:9.0f} {:8.1f}".format(*timing))


def _add_pair_options(parser: argparse.ArgumentParser, *prefixes: str) -> None:
    for prefix in prefixes:
        parser.add_argument(f"--{prefix}source", metavar="FILE", help="one sentence a line")
        parser.add_argument(f"--{prefix}target", metavar="FILE", help="their translations")
        parser.add_argument(f"--{prefix}data", metavar="FILE", help="both, as .tsv or .jsonl")
    parser.add_argument("--source-field", default="source", metavar="NAME", help="in --data")
    parser.add_argument("--target-field", default="target", metavar="NAME", help="in --data")


def _add_search_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--beams", dest="num_beams", type=int, help="default 5; 1 is greedy")
    parser.add_argument("--max-new-tokens", type=int)
    parser.add_argument("--length-penalty", type=float, help="above 1 favours longer output")
    for flag, kind in (("--temperature", float), ("--top-k", int), ("--top-p", float)):
        parser.add_argument(flag, type=kind, help="sample instead of searching")
    parser.add_argument("--truncate", action="store_true", help="cut input past the model's limit")


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    _add_pair_options(parser, "", "valid-")
    parser.add_argument("--output", default="model", metavar="DIR", help="default: model")
    parser.add_argument(
        "--difficulty", default="easy", choices=text.COPY_TASKS, help="with no files"
    )
    parser.add_argument("--device")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run in DIR")
    existing.add_argument("--overwrite", action="store_true", help="replace the model in DIR")
    for field in dataclasses.fields(Settings):
        how: dict[str, Any] = {"type": field.type, "choices": field.metadata.get("choices")}
        how = {"action": "store_true", "default": None} if field.type is bool else how
        help = field.metadata["help"] + (f" (default {field.default})" if field.default else "")
        parser.add_argument("--" + field.name.replace("_", "-"), help=help, **how)


def _parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser("transformer-kernels")
    commands = root.add_subparsers(required=True, metavar="command")

    def command(
        name: str, run: Callable[[Namespace], int | None], help: str, loads: bool = True
    ) -> Any:
        parser = commands.add_parser(name, help=help, description=help)
        parser.set_defaults(run=run, task=name)
        if loads:
            parser.add_argument("model", metavar="DIR", help="the folder that train wrote")
            parser.add_argument("--device")
        return parser

    command("info", _info, "say which back ends run here, and why", loads=False)
    command("check", _check, "compare every kernel with the reference on this machine", loads=False)
    _add_training_options(
        command(
            "train", _train, "train a model; with no files, on a made-up copying task", loads=False
        )
    )
    for name in ("translate", "summarize"):
        parser = command(name, _generate, f"{name} each line of the input")
        parser.add_argument("--input", metavar="FILE", help="default: standard input")
        parser.add_argument("--field", metavar="NAME", help="read JSON Lines, and take this field")
        _add_search_options(parser)
    parser = command("evaluate", _evaluate, "score a model by BLEU, chrF and ROUGE")
    parser.add_argument("--task", default="translate", choices=("translate", "summarize"))
    _add_pair_options(parser, "")
    _add_search_options(parser)
    parser = command("attention", _attention, "draw heat maps of one sentence's attention")
    parser.add_argument("--text", required=True)
    parser.add_argument("--target", help="default: the model's own translation")
    parser.add_argument("--kind", default="cross", choices=("encoder", "decoder", "cross"))
    parser.add_argument("--layer", type=int, help="from 1; default: all")
    parser.add_argument("--head", type=int, help="from 1; default: all")
    parser.add_argument("--output", type=Path, default=Path("attention.png"), metavar="FILE")
    parser = command("profile", _profile, "measure latency, speed and memory by input length")
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--beams", dest="num_beams", type=int, default=1)
    return root


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(args) or 0
    except (InputError, ArgumentError) as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] not in _EXTRA_MODULES:
            raise
        message = f"this command needs {error.name}: install the package with its extra [seq2seq]"
    except KeyboardInterrupt:
        return 130
    print(f"transformer-kernels: {message}", file=sys.stderr)
    return 1
