"""The model. It works on packed rows from the embeddings to the loss, so padding costs nothing."""

import torch
from torch import Tensor, nn

from .. import nn as fused
from .. import ops
from ..backends.torch_internals import is_exporting, mode_obstacle
from ..errors import ArgumentError
from ..nn import Packing, blocks
from . import search
from .constraints import Constraints, prefix_lengths
from .decoding import CachedDecoding, RepeatedDecoding


def sinusoidal_positions(length: int, width: int, layout: str = "interleaved") -> Tensor:
    """(length, width). `layout` is "interleaved", or "concatenated" for sines and then cosines."""
    if layout not in ("interleaved", "concatenated"):
        raise ArgumentError(f"positions must be 'interleaved' or 'concatenated', not {layout!r}")
    rates = 10000.0 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.arange(length)[:, None] * rates
    waves = torch.stack([angles.sin(), angles.cos()], 2 if layout == "interleaved" else 1)
    return waves.flatten(1).to(torch.get_default_dtype())


class Seq2SeqTransformer(nn.Module):
    """Token ids are (batch, length), padded with `pad_id`.

    `tie_embeddings` makes the output projection the target embedding, and `shared_vocabulary` makes
    that the source embedding too. `dropout` applies to the embeddings and to each residual branch;
    `inner_dropout` to the attention weights and inside the feed-forward block.
    """

    position_table: Tensor

    def __init__(
        self,
        src_vocab_size: int,
        tgt_vocab_size: int,
        d_model: int = 512,
        nhead: int = 8,
        num_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        *,
        inner_dropout: float = 0.0,
        activation: str = "relu",
        norm_first: bool = True,
        positions: str = "interleaved",
        tie_embeddings: bool = False,
        shared_vocabulary: bool = False,
        max_length: int = 1024,
        pad_id: int = 0,
        bos_id: int = 1,
        eos_id: int = 2,
    ) -> None:
        options = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        for name in ("d_model", "nhead", "num_layers", "dim_feedforward", "max_length"):
            if options[name] < 1:
                raise ArgumentError(f"{name} must be at least 1, not {options[name]}")
        if d_model % 2 or d_model % nhead:
            raise ArgumentError(f"d_model must be even and a multiple of nhead, not {d_model}")
        if shared_vocabulary and src_vocab_size != tgt_vocab_size:
            raise ArgumentError("shared_vocabulary needs equal src_vocab_size and tgt_vocab_size")
        self.options = options
        self.d_model, self.max_length = d_model, max_length
        self.pad_id, self.bos_id, self.eos_id = pad_id, bos_id, eos_id
        self.source_embedding = nn.Embedding(src_vocab_size, d_model)
        self.target_embedding = nn.Embedding(tgt_vocab_size, d_model)
        self.embedding_dropout = nn.Dropout()
        table = sinusoidal_positions(max_length, d_model, positions)
        self.register_buffer("position_table", table, persistent=False)
        layer = (d_model, nhead, dim_feedforward, inner_dropout, activation, 1e-5, True, norm_first)
        norms = [fused.LayerNorm(d_model) if norm_first else None for _ in range(2)]
        self.encoder = fused.TransformerEncoder(
            fused.TransformerEncoderLayer(*layer), num_layers, norms[0], enable_nested_tensor=False
        )
        self.decoder = fused.TransformerDecoder(
            fused.TransformerDecoderLayer(*layer), num_layers, norms[1]
        )
        self.output = fused.Linear(d_model, tgt_vocab_size, bias=False)
        self._initialize()
        self.set_dropout(dropout)
        if tie_embeddings:
            self.output.weight = self.target_embedding.weight
        if shared_vocabulary:
            self.source_embedding.weight = self.target_embedding.weight

    def _initialize(self) -> None:
        for module in (self.source_embedding, self.target_embedding, self.output):
            nn.init.normal_(module.weight, std=self.d_model**-0.5)
        # Small branches at the start let a short run use a high learning rate.
        for name, parameter in (*self.encoder.named_parameters(), *self.decoder.named_parameters()):
            if parameter.dim() > 1:
                ends_branch = name.endswith(("out_proj.weight", "linear2.weight"))
                nn.init.xavier_uniform_(parameter, 0.5 if ends_branch else 1.0)

    def set_dropout(self, rate: float) -> None:
        """Of the embeddings and the residual branches."""
        for name, module in self.named_modules():
            if isinstance(module, nn.Dropout) and not name.endswith(".dropout"):
                module.p = rate

    def embed(self, embedding: nn.Embedding, ids: Tensor, positions: Tensor) -> Tensor:
        places = self.position_table.index_select(0, positions)
        rows = torch.add(places, embedding(ids), alpha=self.d_model**0.5)
        return blocks.dropout(self.embedding_dropout, rows)

    def _check_ids(self, name: str, ids: Tensor) -> None:
        if ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
            raise ArgumentError(f"{name} must be integers of shape (batch, length)")
        # An export would refuse a dynamic length without this bound. Its table lookup checks it.
        if not is_exporting() and ids.size(1) > self.max_length:
            raise ArgumentError(f"{name} is {ids.size(1)} long; max_length is {self.max_length}")

    def _embed_batch(
        self, name: str, embedding: nn.Embedding, ids: Tensor
    ) -> tuple[Tensor, Packing]:
        self._check_ids(name, ids)
        packing = Packing.of(ids == self.pad_id)
        return self.embed(embedding, packing.pack(ids), packing.positions), packing

    def encode(self, src_ids: Tensor) -> tuple[Tensor, Packing]:
        """The memory as (tokens, width), and its packing."""
        tokens, packing = self._embed_batch("src_ids", self.source_embedding, src_ids)
        tokens = self.encoder.forward_packed(tokens, packing)
        return tokens if self.encoder.norm is None else self.encoder.norm(tokens), packing

    def decode(self, tgt_ids: Tensor, memory: Tensor, source: Packing) -> tuple[Tensor, Packing]:
        """The decoder's output as (tokens, width), and its packing."""
        tokens, packing = self._embed_batch("tgt_ids", self.target_embedding, tgt_ids)
        if packing.batch != source.batch:
            raise ArgumentError("src_ids and tgt_ids must have the same batch size")
        tokens = self.decoder.forward_packed(tokens, packing, memory, source, is_causal=True)
        return tokens if self.decoder.norm is None else self.decoder.norm(tokens), packing

    def forward(self, src_ids: Tensor, tgt_ids: Tensor) -> Tensor:
        """The logits of the token after each of `tgt_ids`; zeros at padded positions."""
        if mode_obstacle():
            return self._forward_padded(src_ids, tgt_ids)
        tokens, packing = self.decode(tgt_ids, *self.encode(src_ids))
        return packing.unpack(self.output(tokens))

    def _forward_padded(self, src_ids: Tensor, tgt_ids: Tensor) -> Tensor:
        """For export and `torch.func`, where no shape may depend on the number of real tokens."""

        def embedded(name: str, embedding: nn.Embedding, ids: Tensor) -> tuple[Tensor, Tensor]:
            self._check_ids(name, ids)
            positions = torch.arange(ids.size(1), device=ids.device)
            return self.embed(embedding, ids, positions), ids == self.pad_id

        source, source_padding = embedded("src_ids", self.source_embedding, src_ids)
        target, target_padding = embedded("tgt_ids", self.target_embedding, tgt_ids)
        out = self.decoder(
            target,
            self.encoder(source, src_key_padding_mask=source_padding),
            tgt_key_padding_mask=target_padding,
            memory_key_padding_mask=source_padding,
            tgt_is_causal=True,
        )
        return self.output(out).masked_fill(target_padding[..., None], 0.0)

    def _predict(self, src_ids: Tensor, tgt_ids: Tensor) -> tuple[Tensor, Tensor, Packing]:
        """The decoder's packed output, the token that should follow each row, and their packing."""
        inputs, labels = tgt_ids[:, :-1], tgt_ids[:, 1:].long()
        ends = (labels == self.pad_id) & (inputs == self.eos_id)
        tokens, packing = self.decode(inputs.masked_fill(ends, self.pad_id), *self.encode(src_ids))
        return tokens, packing.pack(labels), packing

    def log_probabilities(self, src_ids: Tensor, tgt_ids: Tensor) -> Tensor:
        """Of each of `tgt_ids[:, 1:]`, where each row starts with `bos_id`; zeros at padding."""
        tokens, labels, packing = self._predict(src_ids, tgt_ids)
        logits = self.output(tokens).float()
        losses = ops.cross_entropy(logits, labels, ignore_index=self.pad_id, reduction="none")
        return packing.unpack(-losses[:, None])[..., 0]

    def loss(
        self,
        src_ids: Tensor,
        tgt_ids: Tensor,
        label_smoothing: float = 0.1,
        reduction: str = "mean",
    ) -> Tensor:
        """Of predicting `tgt_ids[:, 1:]`, where each row runs from `bos_id` to `eos_id`."""
        tokens, labels, _ = self._predict(src_ids, tgt_ids)
        return ops.linear_cross_entropy(
            tokens,
            self.output.weight,
            labels,
            ignore_index=self.pad_id,
            label_smoothing=label_smoothing,
            reduction=reduction,
        )

    def generate(
        self,
        src_ids: Tensor,
        max_new_tokens: int | Tensor = 64,
        min_new_tokens: int = 0,
        num_beams: int = 1,
        *,
        length_penalty: float = 1.0,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        prefix_ids: Tensor | None = None,
        no_repeat_ngram_size: int = 0,
        num_return_sequences: int = 1,
        use_cache: bool = True,
    ) -> Tensor:
        """Token ids, (batch, length): no `bos_id`, and `pad_id` after each row's `eos_id`.

        `max_new_tokens` may give each row its own limit. Beams are ranked by log-probability over
        `length ** length_penalty`. Dropout is off, whatever mode the model is in.

        Each output starts with its row of `prefix_ids`, which is padded on the right and has no
        `bos_id`; the new tokens are those after it. With `num_return_sequences`, each source has
        that many rows in turn: samples, or its best beams in order. If there are not enough
        different outputs, the last rows are all padding.
        """
        limits = search.checked_limits(max_new_tokens, src_ids, self.max_length)
        longest = int(limits.max()) if limits.numel() else 0
        search.check_options(
            *(num_beams, do_sample, num_return_sequences, no_repeat_ngram_size),
            *(length_penalty, temperature, top_k, top_p),
        )
        if prefix_ids is None:
            prefix_ids = src_ids.new_empty(limits.size(0), 0)
        elif limits.numel():
            prefix_ids = prefix_ids.to(src_ids.device)
            limits = limits + prefix_lengths(self, prefix_ids, limits.size(0))
            limits = limits.clamp(max=self.max_length)
            longest = int(limits.max())
        if do_sample and num_return_sequences > 1:
            src_ids, prefix_ids, limits = (
                t.repeat_interleave(num_return_sequences, 0) for t in (src_ids, prefix_ids, limits)
            )
        constraints = None
        if prefix_ids.numel() or no_repeat_ngram_size:
            constraints = Constraints(self, prefix_ids, min_new_tokens, no_repeat_ngram_size)
        choose = search.sampler(temperature, top_k, top_p) if do_sample else search.most_likely
        special = (self.pad_id, self.bos_id, self.eos_id)
        rules = search.Rules(*special, min_new_tokens, limits, longest, constraints)
        training = [module for module in self.modules() if module.training]
        self.eval()
        try:
            with torch.inference_mode():
                decoding: search.Decoding
                if use_cache:
                    decoding = CachedDecoding(self, src_ids, num_beams, longest)
                else:
                    decoding = RepeatedDecoding(self, src_ids)
                if num_beams > 1:
                    ids = search.beam_search(
                        decoding, rules, num_beams, length_penalty, num_return_sequences
                    )
                else:
                    ids = search.single_path(decoding, rules, choose)
        finally:
            for module in training:
                module.training = True
        return ids.clone()  # an ordinary tensor, which autograd accepts
