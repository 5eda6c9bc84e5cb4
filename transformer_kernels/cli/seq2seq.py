"""The subcommands that train and run an encoder-decoder model."""

import argparse
import dataclasses
import json
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import ArgumentError
from ..seq2seq import text
from ..seq2seq.fields import DEFAULT_FIELDS
from ..seq2seq.settings import Settings
from .commands import Run, add_command

# The commands import these late, so that the others run without them.
EXTRA_MODULES = (
    "tokenizers",
    "safetensors",
    "sacrebleu",
    "rouge_score",
    "regex",
    "matplotlib",
    "transformers",
)
_MODEL_HELP = "a folder that train wrote, or a Hugging Face encoder-decoder's name or folder"
_TRUNCATE_HELP = "cut input past the model's limit"
_COPY_TASK_SETTINGS = {
    "epochs": 6.0,
    "d_model": 64,
    "num_layers": 2,
    "dim_feedforward": 128,
    "batch_tokens": 800,
    "dropout": 0.0,
}


def _pairs(args: Namespace, prefix: str = "", keep_blanks: bool = False) -> list[text.Pair] | None:
    source, target, data = (getattr(args, prefix + name) for name in ("source", "target", "data"))
    flag = "--" + prefix.replace("_", "-")
    if bool(source) != bool(target) or (source and data):
        raise ArgumentError(f"give both {flag}source and {flag}target, or else {flag}data")
    if source:
        return text.read_parallel(source, target, keep_blanks)
    fields = (args.source_field, args.target_field)
    return text.read_pairs(data, fields, keep_blanks) if data else None


def _given(args: Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _print_scores(hypotheses: list[str], pairs: list[text.Pair]) -> None:
    from ..seq2seq.scores import score

    for name, value in score(hypotheses, pairs).items():
        print(f"{name:8} {value:6.2f}")


def _train(args: Namespace) -> None:
    from ..seq2seq.training import train

    options = _given(args, [field.name for field in dataclasses.fields(Settings)])
    files, validation = _pairs(args), _pairs(args, "valid_")
    needs_files = validation or args.start_from or args.prefix
    if not files and (needs_files or (args.source_field, args.target_field) != DEFAULT_FIELDS):
        raise ArgumentError("give the pairs to train on: --source and --target, or --data")
    pairs = files or text.noisy_copy_pairs(20_000, args.difficulty)
    if not files and not args.resume:
        options = _COPY_TASK_SETTINGS | options
    options |= _given(args, ("start_from", "prefix", "resume", "overwrite", "device"))
    translator = train(pairs, args.output, validation, **options)
    if not files and os.environ.get("RANK", "0") == "0":
        unseen = text.noisy_copy_pairs(200, args.difficulty, seed=1)
        found = translator.translate([pair.source for pair in unseen])
        print("The task is to copy the words and drop the digits:")
        print(unseen[0].source.text, "->", found[0])
        _print_scores(found, unseen)


def _translator(args: Namespace) -> Any:
    from ..seq2seq.translator import Translator

    return Translator.load(args.model, args.device, int8=args.int8, prefix=args.prefix)


def _search_options(args: Namespace) -> dict[str, Any]:
    names = (
        "truncate",
        "num_beams",
        "max_new_tokens",
        "length_penalty",
        "no_repeat_ngram_size",
        "temperature",
        "top_k",
        "top_p",
    )
    options = _given(args, names)
    options["do_sample"] = bool(options.keys() & names[-3:])
    return options


def _sources_and_prefixes(args: Namespace) -> tuple[list[text.Line], list[text.Line] | str | None]:
    if args.target_prefix_field:
        fields = (args.field or DEFAULT_FIELDS[0], args.target_prefix_field)
        pairs = text.read_pairs(args.input, fields, keep_blanks=True)
        return [pair.source for pair in pairs], [pair.target for pair in pairs]
    lines = text.read_sources(args.input, args.field)
    return lines, text.read_prefixes(
        args.target_prefix_file, lines
    ) if args.target_prefix_file else args.target_prefix


def _print_hypotheses(translator: Any, sources: list[text.Line], found: list[list[Any]]) -> None:
    """As JSON Lines, which any text fits in, and which `--data` reads."""
    from ..seq2seq.vocabulary import bounded_text

    for number, (line, hypotheses) in enumerate(zip(sources, found, strict=True), 1):
        source = bounded_text(line, translator.model.max_length, truncate=True)
        for hypothesis in hypotheses:
            values = hypothesis._asdict()
            record = {"input": number, "source": source, "target": values.pop("text"), **values}
            print(json.dumps(record, ensure_ascii=False))


def _generate(args: Namespace) -> None:
    translator = _translator(args)  # first, so that a wrong folder does not wait for input
    lines, prefixes = _sources_and_prefixes(args)
    options = _search_options(args) | {"prefixes": prefixes}
    if args.n_best is None:
        found = getattr(translator, args.task)(lines, **options)
        print("".join(line + "\n" for line in found), end="")
    else:
        lists = translator.n_best(lines, args.n_best, args.task, **options)
        _print_hypotheses(translator, lines, lists)


def _required_pairs(args: Namespace, keep_blanks: bool = False) -> list[text.Pair]:
    pairs = _pairs(args, keep_blanks=keep_blanks)
    if pairs is None:
        raise ArgumentError("give --source and --target, or --data")
    return pairs


def _score(args: Namespace) -> None:
    pairs, translator = _required_pairs(args, keep_blanks=True), _translator(args)
    sources, targets = [pair.source for pair in pairs], [pair.target for pair in pairs]
    found = translator.score(sources, targets, args.length_penalty, args.truncate)
    _print_hypotheses(translator, sources, [[hypothesis] for hypothesis in found])


def _evaluate(args: Namespace) -> None:
    from ..seq2seq.vocabulary import bounded_text

    pairs, translator = _required_pairs(args), _translator(args)
    limit = (translator.model.max_length, args.truncate)
    for index, (source, target, references) in enumerate(pairs):  # a huge one would stall ROUGE
        lines = [target._replace(text=each) for each in references] or [target]
        pairs[index] = text.Pair(source, target, tuple(bounded_text(x, *limit) for x in lines))
    sources = [pair.source for pair in pairs]
    _print_scores(getattr(translator, args.task)(sources, **_search_options(args)), pairs)


def _attention(args: Namespace) -> None:
    from ..seq2seq.analysis import attention_maps
    from ..seq2seq.attention_page import write_page

    suffix = args.output.suffix.lower()
    if suffix not in (".png", ".svg", ".pdf", ".jpg", ".html"):
        raise ArgumentError(
            f"--output must end in .png, .svg, .pdf, .jpg or .html, not {args.output}"
        )
    maps = attention_maps(_translator(args), args.text, args.target)
    if suffix == ".html":
        write_page(maps, args.output, args.kind, args.layer, args.head)
    else:
        maps[args.kind].plot(args.output, args.layer, args.head)
    print(f"{'kind':8} layer  entropy  sparsity  disagreement")
    for kind, found in maps.items():
        for layer, row in enumerate(zip(*found.statistics().values(), strict=True), 1):
            print("{:8} {:5} {:8.3f} {:9.3f} {:13.3f}".format(kind, layer, *row))


def _profile(args: Namespace) -> None:
    from ..seq2seq.analysis import profile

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
        parser.add_argument(f"--{prefix}data", metavar="FILE", help="both, as TSV, CSV or JSON")
    for field in DEFAULT_FIELDS:
        help = "a field of --data, or a column's number from 1"
        parser.add_argument(f"--{field}-field", default=field, metavar="NAME", help=help)


def _add_search_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--beams", dest="num_beams", type=int, help="default 5; 1 is greedy")
    parser.add_argument("--max-new-tokens", type=int)
    parser.add_argument("--length-penalty", type=float, help="above 1 favours longer output")
    for flag, kind in (("--temperature", float), ("--top-k", int), ("--top-p", float)):
        parser.add_argument(flag, type=kind, help="sample instead of searching")
    help = "write no run of N tokens twice"
    parser.add_argument("--no-repeat-ngram-size", type=int, metavar="N", help=help)
    parser.add_argument("--truncate", action="store_true", help=_TRUNCATE_HELP)


def _add_prefix_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--target-prefix", metavar="TEXT", help="start every output with this")
    group.add_argument(
        "--target-prefix-file", metavar="FILE", help="each output's start, one a line"
    )
    group.add_argument(
        "--target-prefix-field", metavar="NAME", help="the same, from a field of the input"
    )


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    _add_pair_options(parser, "", "valid-")
    parser.add_argument("--output", default="model", metavar="DIR", help="default: model")
    parser.add_argument(
        "--difficulty", default="easy", choices=text.COPY_TASKS, help="with no files"
    )
    help = f"fine-tune {_MODEL_HELP}; docs/pretrained.md lists the defaults that then apply"
    parser.add_argument("--from", dest="start_from", metavar="MODEL", help=help)
    help = "goes before each source, and is saved with the model"
    parser.add_argument("--prefix", metavar="TEXT", help=help)
    parser.add_argument("--device")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run in DIR")
    existing.add_argument("--overwrite", action="store_true", help="replace the model in DIR")
    for field in dataclasses.fields(Settings):
        how: dict[str, Any] = {"type": field.type, "choices": field.metadata.get("choices")}
        how = {"action": "store_true", "default": None} if field.type is bool else how
        help = field.metadata["help"] + (f" (default {field.default})" if field.default else "")
        parser.add_argument("--" + field.name.replace("_", "-"), help=help, **how)


def add_commands(commands: Any) -> None:
    def command(name: str, run: Run, help: str) -> argparse.ArgumentParser:
        parser = add_command(commands, name, run, help)
        parser.set_defaults(task=name)
        parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
        help = "goes before each source, as in 'translate English to French:' for T5"
        parser.add_argument("--prefix", metavar="TEXT", help=help)
        parser.add_argument("--device")
        parser.add_argument("--int8", action="store_true", help="run the linear layers in int8")
        return parser

    help = "train a model; with no files, on a made-up copying task"
    _add_training_options(add_command(commands, "train", _train, help))
    for name in ("translate", "summarize"):
        parser = command(name, _generate, f"{name} each line of the input")
        parser.add_argument("--input", metavar="FILE", help="default: standard input")
        parser.add_argument("--field", metavar="NAME", help="of JSON, CSV or TSV; default: source")
        help = "write N outputs for each text, with their scores, as JSON Lines"
        parser.add_argument("--n-best", type=int, metavar="N", help=help)
        _add_prefix_options(parser)
        _add_search_options(parser)
    parser = command("score", _score, "write how likely the model finds each pair's target")
    _add_pair_options(parser, "")
    help = "the score is the log-probability over tokens to this power (default 1)"
    parser.add_argument("--length-penalty", type=float, default=1.0, help=help)
    parser.add_argument("--truncate", action="store_true", help=_TRUNCATE_HELP)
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
    help = "an image, or a .html page on which to explore every map (default: attention.png)"
    parser.add_argument("--output", type=Path, default="attention.png", metavar="FILE", help=help)
    parser = command("profile", _profile, "measure latency, speed and memory by input length")
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--beams", dest="num_beams", type=int, default=1)
