"""Two ways to advance a batch of hypotheses by one token: with a cache, and without."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.attention import attention_branch
from ..nn.drop_in import is_stock
from ..nn.layers import Parts
from ..ops.branches import AttentionBranch, Norm, Visibility
from ..ops.decoder import Sizes
from ..ops.kept_decoders import Loan, room_for
from ..ops.network import Network


class CachedDecoding:
    """The model on the decoder of `ops/decoder.py`."""

    def __init__(self, model: Any, src_ids: Tensor, beams: int, capacity: int) -> None:
        memory, packing = model.encode(src_ids)
        sentences, network = src_ids.size(0), _network(model, memory)
        rooms = [room_for(n - 1) if src_ids.is_cuda else n for n in (capacity, packing.length)]
        sizes = Sizes(sentences * beams, rooms[0], sentences, rooms[1])
        loan = Loan(model, network, sizes, model.position_table)
        weakref.finalize(self, loan.give_back).atexit = False
        self.model, self.decoder = model, loan.decoder
        # The memory without holes, so that a length describes each sentence's keys.
        places = torch.arange(packing.length, device=src_ids.device)
        compact = (packing.offsets[:-1, None] + places).clamp(max=memory.size(0))
        memory = F.pad(memory, (0, 0, 0, 1))  # a row to read even if every source is empty
        for index, layer in zip(network.attentions(True), model.decoder.layers, strict=True):
            projected = layer.multihead_attn.project_memory(memory)
            for cache, rows in zip(self.decoder.caches[index], projected, strict=True):
                cache[:, :, : packing.length] = rows[compact].transpose(1, 2)
        sources = torch.arange(sizes.rows, device=src_ids.device) % max(1, sentences)
        self.decoder.memory_rows.copy_(sources)
        self.decoder.memory_lengths.copy_(packing.offsets.diff()[sources])
        self.decoder.count = sentences

    def step(self, tokens: Tensor) -> Tensor:
        model, decoder = self.model, self.decoder
        positions = decoder.lengths[: decoder.count]
        out = decoder.step(model.embed(model.target_embedding, tokens, positions))
        if decoder.network.head is not None:
            return out
        return model.output(out if model.decoder.norm is None else model.decoder.norm(out))

    def select(self, parents: Tensor) -> None:
        self.decoder.select(parents)


def _network(model: Any, memory: Tensor) -> Network:
    blocks: list[tuple[Any, Any]] = []
    layers, seen = model.decoder.layers, Visibility.of()
    for layer in layers:
        own = attention_branch(layer.self_attn, seen, None)._replace(recorded=None)
        across = _for_queries(attention_branch(layer.multihead_attn, seen, memory))
        steps = Parts(layer).steps(own, across, is_whole=False)
        attentions = (own, layer.dropout1), (across, layer.dropout2)
        for (branch, dropout), (step, _, norm) in zip(attentions, steps, strict=False):
            # A module in the place of the dropout is called on the branch's output.
            blocks.append(
                (branch if step is branch else branch._replace(output_norm=dropout), norm)
            )
        blocks.append((steps[2][0], steps[2][2]))
    network, norm, head = Network(blocks, layers[0].norm_first), model.decoder.norm, model.output
    if not is_stock(head, nn.Linear):
        return network
    if network.norm_first and is_stock(norm, nn.LayerNorm):
        network = network._replace(final_norm=Norm(norm.weight, norm.bias, norm.eps))
    elif norm is not None:
        return network
    return network._replace(head=(head.weight, head.bias))


def _for_queries(branch: AttentionBranch) -> AttentionBranch:
    """Without the projections of keys and values, which are applied once."""
    (joint, last), (bias, last_bias), width = (
        branch.weights,
        branch.biases,
        branch.weights[1].size(1),
    )
    biases = None if bias is None else bias[:width], last_bias
    return branch._replace(weights=(joint[:width], last), biases=biases, recorded=None)


class RepeatedDecoding:
    """Runs the whole model again for each token: slow, and plainly right."""

    def __init__(self, model: Any, src_ids: Tensor) -> None:
        self.model, self.sources, self.prefixes = model, src_ids, src_ids[:, :0]

    def step(self, tokens: Tensor) -> Tensor:
        self.prefixes = torch.cat([self.prefixes, tokens[:, None]], 1)
        return self.model(self.sources, self.prefixes)[:, -1]

    def select(self, parents: Tensor) -> None:
        self.sources, self.prefixes = self.sources[parents], self.prefixes[parents]
