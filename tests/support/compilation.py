"""Compiles what the Triton launchers would launch on a given card, with no GPU.

    python -m tests.support.compilation 90 [--all-tiles] [--only TEXT]

prints one JSON line a kernel. The public ops run on CPU tensors with Triton's own argument
handling; only the launch itself is left out. It needs a process without TRITON_INTERPRET.
"""

import argparse
import functools
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import transformer_kernels as tk
from transformer_kernels import backends
from transformer_kernels.backends import gpu

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SHARED_MEMORY = {80: 166_912, 86: 101_376, 90: 232_448, 100: 232_448}  # bytes a block


def leaf(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def train(*outputs):
    torch.autograd.backward(outputs, [torch.zeros_like(out) for out in outputs])


def attention(dtype=BF16, dim=64, length=512, padded=False, masked=False, **options):
    inputs = [leaf(2, heads, length, dim, dtype=dtype) for heads in (4, *[2 if masked else 4] * 2)]
    if padded or masked:
        options |= {"dropout_p": 0.1, "key_padding_mask": torch.zeros(2, length, dtype=torch.bool)}
    if masked:
        options |= {"attn_mask": leaf(4, length, length, dtype=F32), "need_weights": True}
    result = tk.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
    train(*result) if masked else train(result)


def varlen(length):
    x, offsets = leaf(2 * length, 4, 64), torch.tensor([0, length, 2 * length])
    train(tk.varlen_attention(x, x, x, offsets, offsets, length, length, 0.1, True))


def softmax(width, dtype=BF16):
    mask = torch.ones(2, 1, 1, width, dtype=torch.bool)
    train(tk.softmax(leaf(2, 2, 4, width, dtype=dtype), mask=mask, scale=0.5, is_causal=True))


def add_layer_norm(width):
    operands = (leaf(64, width), leaf(64, width), leaf(width), leaf(width))
    train(*tk.add_layer_norm(*operands, dropout_p=0.1, return_sum=True))


def linear(activation):
    train(tk.linear(leaf(64, 16), leaf(256, 16), leaf(256), activation=activation, dropout_p=0.1))


def cross_entropy():
    target = torch.zeros(8, dtype=torch.int64)
    train(tk.cross_entropy(leaf(8, 10_000), target, torch.ones(10_000), label_smoothing=0.1))


def decode(dtype, dim, beams):
    cache, token = torch.zeros(2, 2, 2048, dim, dtype=dtype), torch.zeros(2, 2, dim, dtype=dtype)
    index = torch.zeros(2, 2048, dtype=torch.int32) if beams else None
    lengths = torch.zeros(2, dtype=torch.int32)
    tk.decode_attention(token, cache, cache, lengths, key=token, value=token, cache_index=index)


def varying_lengths():
    for length in range(100, 201):
        attention(length=length, padded=True, is_causal=True)
        softmax(length)


case = functools.partial
# Those named "main" must not spill on sm_90.
CASES = {
    "attention main plain": attention,
    "attention main training": case(attention, padded=True, is_causal=True),
    "attention main short": case(attention, length=100, padded=True, is_causal=True),
    "attention masked": case(attention, masked=True),
    "attention float32": case(attention, F32, length=48, padded=True),
    "attention packed": case(varlen, 48),
    "decode main": case(decode, BF16, 128, beams=True),
    "rows main softmax": case(softmax, 512),
    "rows main add_layer_norm": case(add_layer_norm, 1024),
    "rows main gelu": case(linear, "gelu"),
    "rows main cross_entropy": cross_entropy,
}
HOPPER_CASES = {
    "attention main head 128": case(attention, dim=128),
    "attention odd": case(attention, F16, 72, 43, attn_mask=torch.ones(43, 43, dtype=torch.bool)),
    "attention long packed": case(varlen, 300),
    "decode float32": case(decode, F32, 256, beams=False),
    "rows wide softmax": case(softmax, 65_536, F32),
    "rows wide add_layer_norm": case(add_layer_norm, 65_536),
    "rows main rms_norm": lambda: train(tk.rms_norm(leaf(64, 128, dtype=F32), 128)),
    "rows main relu": case(linear, "relu"),
    "rows main gelu_tanh": case(linear, "gelu_tanh"),
    "lengths": varying_lengths,
}
ALL_TILES = {
    f"attention {dtype} {dim} {length} {'masked' if masked else 'plain'}": case(
        attention, dtype, dim, length, padded=True, masked=masked
    )
    for dtype in (BF16, F32)
    for dim in (64, 128, 256)
    for length in (16, 100, 512)
    for masked in (False, True)
}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": sorted(set(re.findall(r"wgmma|tcgen05\.mma|mma\.sync", ptx))),
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64|v8\.b32)", ptx)),
    }


def compile_instead_of_launching(architecture, compiled):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    gpu._INTERPRETER = gpu.Card(architecture, 132, SHARED_MEMORY[architecture])
    backends.why_not_on = lambda *args: None
    run = JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, choices=SHARED_MEMORY)
    parser.add_argument("--all-tiles", action="store_true", help="every entry of the tile table")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    args = parser.parse_args()
    cases = (
        ALL_TILES if args.all_tiles else CASES | (HOPPER_CASES if args.architecture == 90 else {})
    )
    compiled = {}
    compile_instead_of_launching(args.architecture, compiled)
    for name, run_case in cases.items():
        if re.search(args.only, name):
            with tk.use_backend("triton"):
                run_case()
            for kernel in compiled.values():
                print(json.dumps({"case": name, **describe(kernel)}), flush=True)
            compiled.clear()


if __name__ == "__main__":
    main()
