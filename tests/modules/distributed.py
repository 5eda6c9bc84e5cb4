"""Run by torchrun: under DDP and FSDP, gradients equal stock torch's on the whole batch."""

import copy
import importlib.util
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import transformer_kernels as tk

from .comparison import padding, randomized


def shard(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    first = model.layers[0]
    for module in (first.linear1, first.self_attn, *model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    theirs = randomized(nn.TransformerEncoder(layer, 2))
    x, upstream, pad = torch.randn(4, 6, 16), torch.randn(4, 6, 16), padding([6, 2, 3, 5], 6)
    (theirs(x, None, pad) * upstream)[~pad].sum().div(2).backward()
    mine = slice(dist.get_rank(), None, 2)
    for wrap in (nn.parallel.DistributedDataParallel, shard):
        ours = wrap(tk.accelerate(copy.deepcopy(theirs), skip_padding=True))
        (ours(x[mine], None, pad[mine]) * upstream[mine]).sum().backward()
        for found, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
            grad = found.grad.full_tensor() if wrap is shard else found.grad
            torch.testing.assert_close(grad, expected.grad, atol=1e-4, rtol=1e-4)
        print(wrap.__name__, "agrees", flush=True)
    if importlib.util.find_spec("transformers"):
        from .distributed_encoder import check_encoder
        from .distributed_loss import check_fused_loss

        check_fused_loss()
        check_encoder()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
