"""A Hugging Face encoder-decoder, with the methods that we call on a `Seq2SeqTransformer`."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..errors import ArgumentError
from ..integrations.accelerate import accelerate
from . import search

# What a model was set to write suits its old data, and would pad or cut the outputs for new data.
_LENGTH_OPTIONS = ("min_length", "min_new_tokens", "max_length", "max_new_tokens", "length_penalty")


class PretrainedModel(nn.Module):
    """Ids are padded with `pad_id`, which is no token: many models start or end with their own."""

    pad_id = -100

    def __init__(self, network: Any, max_length: int) -> None:
        super().__init__()
        self.network, self.max_length = accelerate(network), max_length
        # Nobody reads the padded rows. A family with no layout would warn of `skip_padding=True`.
        if any(hasattr(module, "skip_padding") for module in network.modules()):
            accelerate(network, skip_padding=True)
        config = network.generation_config
        start = config.decoder_start_token_id
        self.bos_id: int = config.bos_token_id if start is None else start
        self.end_ids: list[int] = torch.as_tensor(config.eos_token_id).view(-1).tolist()
        self.eos_id = self.end_ids[0]
        self.d_model: int = network.get_input_embeddings().embedding_dim
        self._dropouts = _dropout_rates(network)

    @property
    def encoder(self) -> nn.Module:
        return self.network.get_encoder()

    def set_dropout(self, rate: float) -> None:
        for path, name in self._dropouts:
            setattr(self.network.get_submodule(path), name, rate)

    def forget_task(self) -> None:
        self.network.config.task_specific_params = None
        for name in _LENGTH_OPTIONS:
            setattr(self.network.generation_config, name, None)

    def task_prefixes(self) -> dict[str, str]:
        """Those that the model's config lists, as T5's does, by the name of their task."""
        tasks = getattr(self.network.config, "task_specific_params", None) or {}
        return {task: options["prefix"] for task, options in tasks.items() if options.get("prefix")}

    def usual_beams(self) -> int:
        return self.network.generation_config.num_beams or 1

    def summary_room(self) -> int:
        """The tokens that its makers allow a summary, or 0."""
        config = self.network.generation_config
        tasks = getattr(self.network.config, "task_specific_params", None) or {}
        listed = tasks.get("summarization", {}).get("max_length")
        return config.max_new_tokens or config.max_length or listed or 0

    def _inputs(self, ids: Tensor, side: str = "") -> dict[str, Tensor]:
        is_token = ids != self.pad_id
        filled = ids.where(is_token, self.network.config.pad_token_id or 0)
        return {f"{side}input_ids": filled, f"{side}attention_mask": is_token.long()}

    def forward(self, src_ids: Tensor, tgt_ids: Tensor) -> Tensor:
        inputs = self._inputs(src_ids) | self._inputs(tgt_ids, "decoder_")
        return self.network(**inputs, use_cache=False).logits

    def _losses(self, src_ids: Tensor, tgt_ids: Tensor, **options: Any) -> Tensor:
        labels = tgt_ids[:, 1:]
        logits = self(src_ids, tgt_ids[:, :-1].where(labels != self.pad_id, self.pad_id))
        return ops.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)

    def log_probabilities(self, src_ids: Tensor, tgt_ids: Tensor) -> Tensor:
        return -self._losses(src_ids, tgt_ids, reduction="none").view(len(tgt_ids), -1)

    def loss(
        self,
        src_ids: Tensor,
        tgt_ids: Tensor,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        if label_smoothing:
            options = {"label_smoothing": label_smoothing, "reduction": reduction}
            return self._losses(src_ids, tgt_ids, **options)
        # The model's own loss has no smoothing, but it is fused with the output layer.
        labels = tgt_ids[:, 1:].contiguous()
        mean = self.network(**self._inputs(src_ids), labels=labels, use_cache=False).loss
        return mean * (labels != self.pad_id).sum() if reduction == "sum" else mean

    def generate(
        self,
        src_ids: Tensor,
        max_new_tokens: int | Tensor = 64,
        min_new_tokens: int = 0,
        num_beams: int = 1,
        *,
        prefix_ids: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """By transformers' search. Options that are left out are the generation config's."""
        search.check_options(num_beams, **options)
        limits = search.checked_limits(max_new_tokens, src_ids, self.max_length)
        if prefix_ids is None:
            prefix_ids = src_ids[:, :0]
        given = (prefix_ids != self.pad_id).sum(1)
        if (given >= self.max_length).any():
            raise ArgumentError(f"prefix_ids must be shorter than max_length, {self.max_length}")
        limits = (limits + given).clamp(max=self.max_length)
        options = {"do_sample": False, "num_return_sequences": 1} | options
        if options["do_sample"]:
            options = {"top_k": 0} | options
        if min_new_tokens:
            options["min_new_tokens"] = min_new_tokens
        if given.any():
            options["logits_processor"] = [partial(self._force_prefixes, prefix_ids)]
        ids = self.network.generate(
            **self._inputs(src_ids),
            num_beams=num_beams,
            max_new_tokens=int(limits.max()),
            max_length=None,
            stopping_criteria=[partial(_is_at_limit, limits)],
            forced_eos_token_id=None,  # it would hide that an output was cut
            **options,
        )[:, 1:]
        limits = _for_each_row(limits, ids)[:, None]
        ends = torch.isin(ids, ids.new_tensor(self.end_ids))
        is_over = ends.cumsum(1) > ends.long()
        is_over |= torch.arange(ids.size(1), device=ids.device) >= limits
        return ids.masked_fill(ends, self.eos_id).masked_fill(is_over, self.pad_id)

    def _force_prefixes(self, prefix_ids: Tensor, written: Tensor, scores: Tensor) -> Tensor:
        position = written.size(1) - 1
        if position >= prefix_ids.size(1):
            return scores
        forced = _for_each_row(prefix_ids[:, position], written)[:, None]
        only = torch.full_like(scores, -math.inf).scatter_(1, forced.clamp(min=0), 0.0)
        # A prefix is written whole, even where another rule has ruled its token out.
        return scores.where(forced == self.pad_id, only + scores.nan_to_num(neginf=0.0))


def _for_each_row(values: Tensor, rows: Tensor) -> Tensor:
    """Each source has as many rows as the others, in turn."""
    return values.repeat_interleave(len(rows) // len(values))


def _is_at_limit(limits: Tensor, written: Tensor, *_: Any, **__: Any) -> Tensor:
    return _for_each_row(limits, written) < written.size(1)


def _dropout_rates(network: nn.Module) -> list[tuple[str, str]]:
    """Each as a module's path and an attribute. Attention that has no dropout is given none."""
    found = []
    for path, module in network.named_modules():
        name = "p" if isinstance(module, nn.Dropout) else "dropout"
        rate = getattr(module, name, None)
        if isinstance(rate, float | int) and (rate or "Attention" not in type(module).__name__):
            found.append((path, name))
    return found
