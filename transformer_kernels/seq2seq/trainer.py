"""The training loop, with its validation and its checkpoints.

A step's batch, noise and dropout are functions of the seed and the step's number, so resuming needs
no generator's state. With a budget in epochs, a resumed run repeats an unbroken one bit for bit.
"""

import copy
import dataclasses
import hashlib
import json
import logging
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from ..backends.products import is_emulated
from ..errors import ArgumentError, InputError
from . import checkpoint
from .batches import Ids, WordNoise, epoch_order, padded, split_by_tokens
from .checkpoint import Bundle, Model
from .interrupts import deferred_signals
from .lengths import TargetLengths
from .settings import Settings
from .text import Pair
from .vocabulary import with_prefix

logger = logging.getLogger("transformer_kernels")

Example = tuple[Ids, Ids]

_NARROWEST_FOR_CPU_BF16 = 256  # below it the products are too small to repay the casts


@dataclasses.dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    seconds: float = 0.0


class _SummedLoss(nn.Module):
    """DDP only sees calls of `forward`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Sequence[Example], label_smoothing: float) -> Tensor:
        model, device = self.model, next(self.parameters()).device
        sources = padded([source for source, _ in batch], device, model.pad_id)
        targets = padded([[model.bos_id, *target] for _, target in batch], device, model.pad_id)
        return model.loss(sources, targets, label_smoothing, reduction="sum")


def _lengths(examples: Sequence[Example]) -> list[int]:
    return [len(source) + len(target) for source, target in examples]


class Trainer:
    def __init__(
        self,
        bundle: Bundle,
        pairs: Sequence[Pair],
        validation: Sequence[Pair],
        settings: Settings,
    ) -> None:
        model, vocabulary, _, self.prefix = bundle
        self.model, self.vocabulary, self.settings = model, vocabulary, settings
        self.device = next(model.parameters()).device
        self.examples, self.validation = self._encode(pairs), self._encode(validation)
        self.digest = hashlib.sha256(json.dumps(self.examples).encode()).hexdigest()
        self.target_lengths = TargetLengths.of([*self.examples, *self.validation])
        self.rank, self.processes = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self.loss: nn.Module = _SummedLoss(model)
        if self.processes > 1:
            drops_layers = any(getattr(module, "layerdrop", 0) for module in model.modules())
            self.loss = nn.parallel.DistributedDataParallel(
                self.loss, find_unused_parameters=drops_layers
            )
        self.noise = WordNoise(
            vocabulary.word_starts(), settings.word_dropout, settings.word_replacement
        )
        self.parameters = dict(model.named_parameters())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters.values() if p.dim() > 1]},
            {"params": [p for p in self.parameters.values() if p.dim() == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups, betas=(0.9, 0.98), weight_decay=settings.weight_decay, fused=True
        )
        self.progress = Progress()
        self.snapshots: list[Tensor] = []  # the flattened weights at the last few checkpoints
        self.best: Tensor | None = None  # those that the model's folder holds
        self.saved_step = 0

    def _encode(self, pairs: Sequence[Pair]) -> list[Example]:
        limit = (self.model.max_length, self.settings.truncate)
        lines = with_prefix(self.prefix, [pair.source for pair in pairs])
        sources = self.vocabulary.encode(lines, *limit)
        targets = self.vocabulary.encode([pair.target for pair in pairs], *limit, as_targets=True)
        return list(zip(sources, targets, strict=True))

    def steps_of(self, epoch: int) -> list[list[int]]:
        """The examples of each step, for all processes together."""
        settings, lengths = self.settings, _lengths(self.examples)
        sortedness = (
            max(0.0, 1 - epoch / settings.curriculum_epochs) if settings.curriculum_epochs else 0.0
        )
        order = epoch_order(lengths, np.random.default_rng([settings.seed, 0, epoch]), sortedness)
        return split_by_tokens(order, lengths, settings.batch_tokens * self.processes)

    def _autocast(self) -> torch.autocast:
        pays = self.device.type == "cuda" or (
            not is_emulated(torch.bfloat16) and self.model.d_model >= _NARROWEST_FOR_CPU_BF16
        )
        enabled = {"auto": pays, "bf16": True, "fp32": False}[self.settings.precision]
        return torch.autocast(self.device.type, torch.bfloat16, enabled)

    def step(self, indices: Sequence[int], epochs_done: float, share_done: float) -> Tensor:
        """One update. Returns this process's estimate of the loss."""
        settings, step = self.settings, self.progress.step
        random = np.random.default_rng([settings.seed, 1, step, self.rank])
        torch.manual_seed(int(random.integers(2**63)))
        rise = min(1.0, (step + 1) / settings.warmup_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = settings.learning_rate * rise * (1 - share_done)
        # A model cannot overfit data that it has not seen twice, so early dropout only slows it.
        risen = min(1.0, epochs_done / settings.dropout_epochs) if settings.dropout_epochs else 1.0
        self.model.set_dropout(settings.dropout * risen)
        mine = indices[self.rank :: self.processes]
        batch = [
            (self.noise(self.examples[i][0], random), self.examples[i][1]) for i in mine or indices
        ]
        # DDP averages the gradients; a process left without examples must still take part.
        weight = bool(mine) * self.processes / sum(len(self.examples[i][1]) for i in indices)
        with self._autocast():
            loss = self.loss(batch, settings.label_smoothing) * weight
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters.values(), 1.0, foreach=True)
        self.optimizer.step()
        return loss.detach()

    def _status(self, epochs_done: float, stop: bool) -> tuple[float, bool]:
        """The share of the budget that is spent, and whether to stop. All processes agree."""
        minutes, epochs = self.settings.minutes, self.settings.epochs
        share = self.progress.seconds / 60 / minutes if minutes else epochs_done / epochs
        if self.processes > 1:
            status = torch.tensor([share, stop], dtype=torch.float64, device=self.device)
            dist.all_reduce(status, dist.ReduceOp.MAX)
            share, stop = status.tolist()
        return share, bool(stop)

    def _check_room(self, folder: Path) -> None:
        """A checkpoint holds the weights, the optimizer's two moments, and a snapshot at least."""
        needed = 4 * sum(parameter.nbytes for parameter in self.parameters.values())
        if self.rank == 0 and (disk := shutil.disk_usage(folder)).total and disk.free < needed:
            raise InputError(f"{folder}: its disk has no room for a checkpoint of {needed:,} bytes")

    def _replaces_a_model(self, folder: Path) -> bool:
        return not self.saved_step and checkpoint.exists(folder)

    def run(self, folder: Path, started: float, quiet: bool = False) -> None:
        """`started` is when, by `time.monotonic`, this run began to count against `minutes`."""
        self._check_room(folder)
        progress = self.progress
        bar = tqdm(
            total=1.0,
            bar_format="{percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}",
            disable=quiet or self.rank > 0,
            mininterval=0.5 if sys.stderr.isatty() else 30,
            smoothing=0,
        )
        with deferred_signals() as signals, bar:
            try:
                self._train(folder, started - progress.seconds, bar, signals)
            except KeyboardInterrupt:
                self._save_interrupted(folder, bar)
                raise

    def _save_interrupted(self, folder: Path, bar: tqdm) -> None:
        if self.progress.step > self.saved_step and self.rank == 0:
            # Whoever stops an overwriting run this early may want the old model.
            place = folder / "interrupted" if self._replaces_a_model(folder) else folder
            self.save(place, bar, interrupted=True)
            bar.close()  # or the message would join its line
            logger.warning("%s: saved at step %d; --resume goes on", place, self.progress.step)

    def _train(self, folder: Path, started: float, bar: tqdm, signals: list[int]) -> None:
        progress = self.progress
        steps, lengths = self.steps_of(progress.epoch), _lengths(self.examples)
        first_step, tokens, counted_from = progress.step, 0, time.monotonic()
        # Half of the budget is the least that may replace a model.
        latest_start = 0.5 if self._replaces_a_model(folder) else 1.0
        self.model.train()
        while True:
            progress.seconds = time.monotonic() - started
            epochs_done = progress.epoch + progress.step_in_epoch / len(steps)
            share_done, stop = self._status(epochs_done, bool(signals))
            if progress.step == 0 and share_done >= latest_start:
                raise ArgumentError(
                    f"setting up took {progress.seconds:.1f} seconds, which leaves too little of "
                    f"{self.settings.minutes} minutes to train; raise minutes"
                )
            if share_done >= 1:
                break
            if stop:
                if self.processes > 1:  # torchrun ends all the processes when one exits
                    self._save_interrupted(folder, bar)
                    dist.barrier()
                raise KeyboardInterrupt
            indices = steps[progress.step_in_epoch]
            loss = self.step(indices, epochs_done, share_done)
            progress.step, progress.step_in_epoch = progress.step + 1, progress.step_in_epoch + 1
            if progress.step_in_epoch == len(steps):
                progress.epoch, progress.step_in_epoch = progress.epoch + 1, 0
                steps = self.steps_of(progress.epoch)
            tokens += sum(lengths[index] for index in indices)
            if progress.step % 10 == 0:
                rate = tokens / (time.monotonic() - counted_from)
                status = f"epoch {epochs_done:.1f}, loss {loss:.2f}, {rate:,.0f} tokens/s"
                bar.set_postfix_str(status, refresh=False)
                bar.update(share_done - bar.n)
            if progress.step % self.settings.checkpoint_steps == 0:
                self.save(folder, bar)
        bar.update(1 - bar.n)
        if progress.step > first_step:
            self.save(folder, bar)
        else:
            logger.warning("%s: its budget is spent; give more epochs or minutes to go on", folder)

    @torch.no_grad()
    def validation_loss(self, model: Model) -> float:
        """Without smoothing, for each target token. Zero if there is nothing to validate on."""
        order, loss = range(len(self.validation)), _SummedLoss(model).eval()
        batches = split_by_tokens(order, _lengths(self.validation), 2 * self.settings.batch_tokens)
        total = sum(loss([self.validation[i] for i in batch], 0.0).item() for batch in batches)
        return total / max(1, sum(len(target) for _, target in self.validation))

    def save(self, folder: Path, bar: tqdm, interrupted: bool = False) -> None:
        """Users load what validates best: the latest model, a mean of a few, or an earlier one."""
        latest = nn.utils.parameters_to_vector(self.parameters.values()).detach()
        if not latest.isfinite().all():
            raise ArgumentError("training diverged and was not saved; lower learning_rate")
        snapshots, best_before = self.snapshots, self.best
        self.snapshots = [*snapshots, latest][-self.settings.average :]
        if self.rank > 0:
            return
        candidates = {"latest": latest}
        if len(self.snapshots) > 1:
            candidates[f"mean of {len(self.snapshots)}"] = torch.stack(self.snapshots).mean(0)
        if self.best is not None:
            candidates["best before"] = self.best
        published, losses = copy.deepcopy(self.model), {}
        for name, weights in candidates.items():
            nn.utils.vector_to_parameters(weights, published.parameters())
            losses[name] = self.validation_loss(published)
        self.best = candidates[min(losses, key=losses.__getitem__)]
        nn.utils.vector_to_parameters(self.best, published.parameters())
        tensors = {
            "snapshots": torch.stack([*snapshots, latest] if interrupted else self.snapshots)
        }
        if interrupted and best_before is not None:
            tensors["best"] = best_before.clone()
        for name, parameter in self.parameters.items():
            tensors |= {
                f"{key}/{name}": value for key, value in self.optimizer.state[parameter].items()
            }
        notes = {
            "settings": dataclasses.asdict(self.settings),
            "progress": dataclasses.asdict(self.progress),
            "data_sha256": self.digest,
            "processes": self.processes,
            "interrupted": interrupted,
        }
        bundle = Bundle(published, self.vocabulary, self.target_lengths, self.prefix)
        checkpoint.save(folder, bundle, (notes, tensors))
        self.saved_step = self.progress.step
        if self.validation and not bar.disable:
            found = ", ".join(f"{loss:.3f} ({name})" for name, loss in losses.items())
            bar.write(f"step {self.progress.step}: saved; validation loss {found}", sys.stderr)

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        if saved.training["data_sha256"] != self.digest:
            raise InputError(f"{saved.folder}: was trained on other data, so it cannot be resumed")
        if saved.training["processes"] != self.processes:
            raise InputError(
                f"{saved.folder}: resume it with {saved.training['processes']} processes"
            )
        tensors = {key: value.to(self.device) for key, value in saved.training_tensors().items()}
        self.snapshots = list(tensors.pop("snapshots"))
        # The model was loaded with the best weights, and goes on from the latest.
        self.best = nn.utils.parameters_to_vector(self.parameters.values()).detach()
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        for parameter, values in zip(
            self.parameters.values(), self.snapshots[-1].split(sizes), strict=True
        ):
            parameter.detach().copy_(values.view_as(parameter))
        if saved.training.get("interrupted"):  # an unbroken run has no checkpoint at this step
            self.snapshots, self.best = self.snapshots[:-1], tensors.pop("best", None)
        for key, value in tensors.items():
            entry, name = key.split("/")
            self.optimizer.state[self.parameters[name]][entry] = value.clone()
        self.progress = Progress(**saved.training["progress"])
        self.saved_step = self.progress.step
