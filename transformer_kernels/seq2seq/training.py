"""`train`: from sentence pairs to a model's folder, in one process or several under torchrun."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..errors import ArgumentError, InputError
from . import checkpoint, fine_tuning, loading
from .checkpoint import Bundle
from .lengths import TargetLengths
from .model import Seq2SeqTransformer
from .settings import ARCHITECTURE, Settings
from .text import Pair
from .trainer import Trainer
from .translator import Translator, choose_device
from .vocabulary import Vocabulary, bounded_text


@contextlib.contextmanager
def _process_group(device: torch.device) -> Iterator[torch.device]:
    """Joins torchrun's group if there is one, and yields this process's device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _claimed(folder: Path, may_hold_model: bool) -> Iterator[None]:
    """The first process locks the folder for the whole group, and all hear of a refusal."""
    refusal: list[Exception | None] = [None]
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized() or dist.get_rank() == 0:
            try:
                stack.enter_context(checkpoint.sole_writer(folder))
                if checkpoint.exists(folder) and not may_hold_model:
                    raise InputError(
                        f"{folder}: holds a model already; pass --resume or --overwrite"
                    )
            except (InputError, OSError) as error:
                refusal = [error]
        if dist.is_initialized():
            dist.broadcast_object_list(refusal, 0)
        if refusal[0]:
            raise refusal[0]
        yield


def _hold_out(pairs: Sequence[Pair], seed: int) -> tuple[list[Pair], list[Pair]]:
    """One pair in fifty, up to 300, to validate on."""
    count = min(300, len(pairs) // 50)
    held = set(np.random.default_rng(seed).choice(len(pairs), count, replace=False).tolist())
    return [p for i, p in enumerate(pairs) if i not in held], [pairs[i] for i in sorted(held)]


def _new_model(pairs: Sequence[Pair], settings: Settings) -> Bundle:
    limit = (settings.max_length, settings.truncate)
    texts = [bounded_text(line, *limit) for pair in pairs for line in (pair.source, pair.target)]
    vocabulary = Vocabulary.learn(texts, settings.vocabulary_size)
    options = {name: getattr(settings, name) for name in (*ARCHITECTURE, "dropout", "max_length")}
    torch.manual_seed(settings.seed)
    size = len(vocabulary)
    model = Seq2SeqTransformer(size, size, tie_embeddings=True, shared_vocabulary=True, **options)
    return Bundle(model, vocabulary, TargetLengths(), None)


def train(
    pairs: Sequence[Pair],
    output: Path | str,
    validation: Sequence[Pair] | None = None,
    *,
    start_from: Path | str | None = None,
    prefix: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> Translator:
    """Train a model into the folder `output`. `options` are the fields of `Settings`.

    `start_from` is a model to fine-tune: a folder that `train` wrote, or a Hugging Face
    encoder-decoder's folder or name. `prefix` goes before each source, and is saved with the model.

    With no `validation`, a few of `pairs` are held out. A resumed run keeps the settings that it
    began with, except those given again; a longer budget continues a finished run. Ctrl-C or
    SIGTERM saves the run before it takes effect.
    """
    started, folder = time.monotonic(), Path(output)
    if not pairs:
        raise ArgumentError("pairs is empty")
    with _process_group(choose_device(device)) as place, _claimed(folder, resume or overwrite):
        saved = checkpoint.Checkpoint(folder) if resume else None
        settings, bundle = Settings(**options), None
        if saved:
            settings, bundle = Settings(**_resumed_options(saved, options, prefix)), saved.bundle()
        elif start_from is not None:
            bundle = loading.load(start_from)
            settings = fine_tuning.prepare(bundle, options)
        if validation is None:
            pairs, validation = _hold_out(pairs, settings.seed)
        bundle = bundle or _new_model(pairs, settings)
        bundle = bundle._replace(model=bundle.model.to(place), prefix=prefix or bundle.prefix)
        checkpoint.check_names_are_free(folder, bundle)
        trainer = Trainer(bundle, pairs, validation, settings)
        if saved:
            trainer.restore(saved)
        trainer.run(folder, started, quiet)
        if dist.is_initialized():
            dist.barrier()
        return Translator.load(folder, str(place))


def _resumed_options(
    saved: checkpoint.Checkpoint, given: dict[str, Any], prefix: str | None
) -> dict[str, Any]:
    if not saved.training:
        raise InputError(f"{saved.folder}: holds no training state to resume")
    before = saved.training["settings"]
    if prefix not in (None, saved.prefix):
        raise ArgumentError(f"prefix was {saved.prefix!r}, and cannot change when resuming")
    fixed = {
        *ARCHITECTURE,
        "max_length",
        "vocabulary_size",
        "batch_tokens",
        "seed",
        "curriculum_epochs",
    }
    for name in fixed & given.keys():
        if given[name] != before[name]:
            raise ArgumentError(f"{name} was {before[name]}, and cannot change when resuming")
    return before | ({"minutes": 0.0} if "epochs" in given else {}) | given
