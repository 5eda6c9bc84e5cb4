"""Part of `distributed.py`: under DDP and FSDP an encoder stays fused and skips its padding."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import transformer_kernels as tk

from .encoders import TOKENS, assert_close, batch_for, build, fused_runs


def shard(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.bert.encoder.layer, model):
        fully_shard(module, mesh=mesh)
    return model


def checkpoint(model):
    layers = model.bert.encoder.layer
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    return model


def check_encoder():
    torch.manual_seed(0)
    theirs = build("bert", "AutoModelForSequenceClassification")
    batches = [batch_for("bert") | {"labels": torch.tensor([0, 1, rank])} for rank in range(2)]
    (sum(theirs(**batch).loss for batch in batches) / 2).backward()
    for tools in (
        (tk.accelerate, nn.parallel.DistributedDataParallel),
        (tk.accelerate, shard),
        (shard, tk.accelerate),
        (tk.accelerate, checkpoint, shard),
    ):
        ours = copy.deepcopy(theirs)
        for tool in tools:
            ours = tool(ours)
        with fused_runs() as runs:
            ours(**batches[dist.get_rank()]).loss.backward()
        assert {rows for rows, _ in runs} == {TOKENS}, (tools, runs)
        for found, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_close(found.grad.full_tensor() if shard in tools else found.grad, expected.grad)
