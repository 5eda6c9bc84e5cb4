"""A `Seq2SeqTransformer`'s weights in other people's implementations."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer_kernels.seq2seq import Seq2SeqTransformer


class StockSeq2Seq(nn.Module):
    """The same model as people write it with `nn.Transformer`."""

    def __init__(self, model: Seq2SeqTransformer) -> None:
        super().__init__()
        options = model.options
        width, layers = options["d_model"], options["num_layers"]
        sizes = (width, options["nhead"], layers, layers, options["dim_feedforward"])
        stacks = nn.Transformer(
            *sizes,
            options["inner_dropout"],
            options["activation"],
            batch_first=True,
            norm_first=options["norm_first"],
        )
        self.encoder, self.decoder = stacks.encoder, stacks.decoder
        if not options["norm_first"]:
            self.encoder.norm = self.decoder.norm = None
        self.source_embedding = nn.Embedding(options["src_vocab_size"], width)
        self.target_embedding = nn.Embedding(options["tgt_vocab_size"], width)
        self.output = nn.Linear(width, options["tgt_vocab_size"], bias=False)
        if options["tie_embeddings"] and options["shared_vocabulary"]:
            self.output.weight = self.source_embedding.weight = self.target_embedding.weight
        self.embedding_dropout = nn.Dropout()
        self.load_state_dict(model.state_dict())
        Seq2SeqTransformer.set_dropout(self, model.embedding_dropout.p)  # type: ignore[arg-type]
        self.to(model.position_table)
        self.positions, self.scale = model.position_table, width**0.5

    def embed(self, embedding: nn.Module, ids: Tensor) -> Tensor:
        return self.embedding_dropout(embedding(ids) * self.scale + self.positions[: ids.size(1)])

    def encode(self, source: Tensor) -> Tensor:
        return self.encoder(self.embed(self.source_embedding, source), None, source == 0)

    def decode(self, target: Tensor, memory: Tensor, source: Tensor) -> Tensor:
        future = target.new_ones((target.size(1),) * 2, dtype=torch.bool).triu(1)
        x = self.embed(self.target_embedding, target)
        return self.decoder(
            x, memory, future, memory_key_padding_mask=source == 0, tgt_is_causal=True
        )

    def loss(self, source: Tensor, target: Tensor) -> Tensor:
        logits = self.output(self.decode(target[:, :-1], self.encode(source), source)).flatten(0, 1)
        return F.cross_entropy(logits, target[:, 1:].flatten(), ignore_index=0, label_smoothing=0.1)

    @torch.inference_mode()
    def greedy(self, source: Tensor, count: int) -> Tensor:
        memory, tokens = self.encode(source), torch.ones_like(source[:, :1])
        for _ in range(count):
            logits = self.output(self.decode(tokens, memory, source)[:, -1])
            tokens = torch.cat([tokens, logits[:, 3:].argmax(1, keepdim=True) + 3], 1)
        return tokens[:, 1:]


def as_marian(model: Seq2SeqTransformer) -> Any:
    """Hugging Face's Marian is this model with post-norm and concatenated positions."""
    from transformers import MarianConfig, MarianMTModel

    options = model.options
    shared = {
        "layers": options["num_layers"],
        "attention_heads": options["nhead"],
        "ffn_dim": options["dim_feedforward"],
    }
    config = MarianConfig(
        vocab_size=options["tgt_vocab_size"],
        d_model=options["d_model"],
        activation_function=options["activation"],
        scale_embedding=True,
        share_encoder_decoder_embeddings=False,
        tie_word_embeddings=False,
        pad_token_id=0,
        decoder_start_token_id=1,
        eos_token_id=2,
        forced_eos_token_id=None,
        **{
            f"{stack}_{name}": value
            for stack in ("encoder", "decoder")
            for name, value in shared.items()
        },
    )
    marian = MarianMTModel(config).eval()
    for side, embedding in (
        ("encoder", model.source_embedding),
        ("decoder", model.target_embedding),
    ):
        stack = getattr(marian.model, side)
        stack.embed_tokens.weight = embedding.weight
        for theirs, ours in zip(stack.layers, getattr(model, side).layers, strict=True):
            attentions = [("self_attn", ours.self_attn, ours.norm1)]
            if side == "decoder":
                attentions.append(("encoder_attn", ours.multihead_attn, ours.norm2))
            pairs = [(theirs.fc1, ours.linear1), (theirs.fc2, ours.linear2)]
            pairs.append((theirs.final_layer_norm, ours.norm3 if side == "decoder" else ours.norm2))
            for name, attention, norm in attentions:
                target = getattr(theirs, name)
                pairs += [
                    (target.out_proj, attention.out_proj),
                    (getattr(theirs, f"{name}_layer_norm"), norm),
                ]
                parts = zip(
                    attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True
                )
                for projection, (weight, bias) in zip(
                    (target.q_proj, target.k_proj, target.v_proj), parts, strict=True
                ):
                    projection.load_state_dict({"weight": weight, "bias": bias})
            for target, source in pairs:
                target.load_state_dict(source.state_dict())
    marian.lm_head.weight = model.output.weight
    return marian.to(model.position_table)


def save_for_ctranslate2(model: Seq2SeqTransformer, folder: Path) -> None:
    """Its tokens are the ids as text. For a post-norm model."""
    import ctranslate2

    def fill(
        spec: Any, weight: Tensor, bias: Tensor, names: tuple[str, str] = ("weight", "bias")
    ) -> None:
        for name, tensor in zip(names, (weight, bias), strict=True):
            setattr(spec, name, tensor.detach().cpu().numpy().copy())

    def fill_attention(spec: Any, attention: Any, norm: Any) -> None:
        sizes = [3 * model.d_model] if len(spec.linear) == 2 else [model.d_model, 2 * model.d_model]
        parts = zip(
            attention.in_proj_weight.split(sizes), attention.in_proj_bias.split(sizes), strict=True
        )
        for linear, part in zip(
            spec.linear, [*parts, tuple(attention.out_proj.parameters())], strict=True
        ):
            fill(linear, *part)
        fill(spec.layer_norm, norm.weight, norm.bias, ("gamma", "beta"))

    options = model.options
    spec = ctranslate2.specs.TransformerSpec.from_config(
        options["num_layers"], options["nhead"], pre_norm=False
    )
    spec.encoder.embeddings[0].weight = model.source_embedding.weight.detach().cpu().numpy()
    spec.decoder.embeddings.weight = model.target_embedding.weight.detach().cpu().numpy()
    spec.decoder.projection.weight = model.output.weight.detach().cpu().numpy()
    for side in ("encoder", "decoder"):
        stack = getattr(spec, side)
        stack.position_encodings.encodings = model.position_table.cpu().numpy()
        for theirs, ours in zip(stack.layer, getattr(model, side).layers, strict=True):
            fill_attention(theirs.self_attention, ours.self_attn, ours.norm1)
            if side == "decoder":
                fill_attention(theirs.attention, ours.multihead_attn, ours.norm2)
            norm = ours.norm3 if side == "decoder" else ours.norm2
            fill(theirs.ffn.layer_norm, norm.weight, norm.bias, ("gamma", "beta"))
            fill(theirs.ffn.linear_0, ours.linear1.weight, ours.linear1.bias)
            fill(theirs.ffn.linear_1, ours.linear2.weight, ours.linear2.bias)
    tokens = [str(id) for id in range(options["tgt_vocab_size"])]
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    spec.config.unk_token, spec.config.bos_token, spec.config.eos_token = "012"
    spec.config.decoder_start_token = "1"
    spec.validate()
    spec.optimize()
    spec.save(str(folder))
