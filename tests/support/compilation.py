"""Compiles what the Triton launchers would launch on a given card, with no GPU.

    python -m tests.support.compilation 90 [--cases loops|tiles] [--only TEXT]

prints one JSON line a kernel. The public ops run on CPU tensors with Triton's own argument
handling; only the launch itself is left out. It needs a process without TRITON_INTERPRET.
"""

import argparse
import functools
import json
import re
import subprocess
import tempfile
from collections import Counter
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler
from triton.runtime.jit import JITFunction

import transformer_kernels as tk
from transformer_kernels import backends
from transformer_kernels.backends import gpu, tables
from transformer_kernels.backends.triton.attention.tile_table import STYLES, entry_name
from transformer_kernels.backends.triton.product import product
from transformer_kernels.ops.int8_weight import Int8Weight

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SHARED_MEMORY = {80: 166_912, 86: 101_376, 90: 232_448, 100: 232_448}  # bytes a block


def leaf(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def train(*outputs):
    torch.autograd.backward(outputs, [torch.zeros_like(out) for out in outputs])


def attention(dtype=BF16, dim=64, length=512, padded=False, masked=False, **options):
    inputs = [leaf(2, heads, length, dim, dtype=dtype) for heads in (4, *[2 if masked else 4] * 2)]
    if padded or masked:
        options = {"dropout_p": 0.1} | options
        options["key_padding_mask"] = torch.zeros(2, length, dtype=torch.bool)
    if masked:
        options |= {"attn_mask": leaf(4, length, length, dtype=F32), "need_weights": True}
    result = tk.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
    train(*result) if masked else train(result)


def attention_in_tf32(*args, **options):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    attention(F32, *args, **options)
    torch.backends.cuda.matmul.fp32_precision = "none"


def attention_kernel(name, tiles, dtype=BF16, **options):
    """One kernel of attention, at head size 64 and with the given tiles."""
    entries = {entry_name(name, dtype.itemsize, 64, style, 0): tiles for style in STYLES}
    tables.install(-1, tables.Table(entries))
    compilation.only = f"attention_{name}"
    attention(dtype, **options)
    compilation.only = None
    tables.install(-1, tables.Table())


def score_options():
    options = {"softcap": 50.0, "alibi_slopes": torch.ones(4), "sinks": leaf(4)}
    attention(attn_mask=torch.ones(512, 512, dtype=torch.bool), **options)
    cache, lengths = torch.zeros(2, 1, 2048, 64, dtype=BF16), torch.zeros(2, dtype=torch.int32)
    with torch.no_grad():
        tk.decode_attention(leaf(2, 4, 64), cache, cache, lengths, **options)


def float32_product(rows, depth, width, accumulates=False):
    left, right = torch.zeros(rows, depth), torch.zeros(depth, width)
    bias = None if accumulates else torch.zeros(width)
    product(torch.zeros(rows, width), left, right, bias, accumulates)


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


def int8_linear(rows, dtype, depth=2048, width=512):
    x, weight = torch.zeros(rows, depth, dtype=dtype), Int8Weight.of(torch.zeros(width, depth))
    tk.linear(x, weight, torch.zeros(width, dtype=dtype), activation="gelu")


def add_rms_norm(width):
    train(*tk.add_rms_norm(leaf(64, width), leaf(64, width), leaf(width), return_sum=True))


def gated_activation(activation, width, dtype=BF16):
    train(tk.gated_activation(*leaf(64, 2 * width, dtype=dtype).chunk(2, -1), activation))


def rotary(dim, width, dtype=BF16, table_dtype=BF16, interleaved=False):
    query, key, _ = leaf(2, 50, 12, dim, dtype=dtype).transpose(1, 2).split([6, 3, 3], 1)
    table = torch.zeros(1, 50, width, dtype=table_dtype)
    train(*tk.rotary(query, key, table, table, interleaved=interleaved))


def cross_entropy():
    target = torch.zeros(8, dtype=torch.int64)
    train(tk.cross_entropy(leaf(8, 10_000), target, torch.ones(10_000), label_smoothing=0.1))
    train(tk.linear_cross_entropy(leaf(8, 16), leaf(10_000, 16), target, softcap=30.0))


def odd_classes():
    train(tk.linear_cross_entropy(leaf(256, 16), leaf(4099, 16), torch.zeros(256).long()))


def decode(dtype, dim, beams):
    cache, token = torch.zeros(2, 2, 2048, dim, dtype=dtype), torch.zeros(2, 2, dim, dtype=dtype)
    index = torch.zeros(2, 2048, dtype=torch.int32) if beams else None
    lengths = torch.zeros(2, dtype=torch.int32)
    tk.decode_attention(token, cache, cache, lengths, key=token, value=token, cache_index=index)


def paged_decode():
    cache, new = torch.zeros(9, 2, 16, 64, dtype=BF16), torch.zeros(2, 2, 5, 64, dtype=BF16)
    starts, table = torch.zeros(2, dtype=torch.int32), torch.zeros(2, 64, dtype=torch.int32)
    options = {"block_table": table, "starts": starts, "bias": torch.zeros(8, 9)}
    tk.decode_attention(new.repeat(1, 4, 1, 1), cache, cache, starts, key=new, value=new, **options)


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
    "attention one pass": case(attention_kernel, "one_pass", [64, 64, 4, 1, None], padded=True),
    "product main": case(float32_product, 128, 4096, 256),
    "int8 main one row": case(int8_linear, 1, BF16),
    "int8 main many rows": case(int8_linear, 512, BF16),
    "decode main": case(decode, BF16, 128, beams=True),
    "rows main softmax": case(softmax, 512),
    "rows main add_layer_norm": case(add_layer_norm, 1024),
    "rows main gelu": case(linear, "gelu"),
    "rows main swiglu": case(gated_activation, "silu", 11_008),
    "rows main rotary": case(rotary, 128, 128),
    "rows main cross_entropy": cross_entropy,
    "odd classes": odd_classes,
}
HOPPER_CASES = {
    "attention main head 128": case(attention, dim=128),
    "attention odd": case(attention, F16, 72, 43, attn_mask=torch.ones(43, 43, dtype=torch.bool)),
    "attention score options": score_options,
    "attention long packed": case(varlen, 300),
    "int8 main float32": case(int8_linear, 512, F32),
    "int8 odd": case(int8_linear, 3, F16, 131, 70),
    "decode paged": paged_decode,
    "decode float32": case(decode, F32, 256, beams=False),
    "rows wide softmax": case(softmax, 65_536, F32),
    "rows wide add_layer_norm": case(add_layer_norm, 65_536),
    "rows main rms_norm": lambda: train(tk.rms_norm(leaf(64, 128, dtype=F32), 128)),
    "rows main relu": case(linear, "relu"),
    "rows main gelu_tanh": case(linear, "gelu_tanh"),
    "rows main silu": case(linear, "silu"),
    "rows main add_rms_norm": case(add_rms_norm, 4096),
    "rows main geglu": case(gated_activation, "gelu_tanh", 2048, F32),
    "rows main rotary interleaved": case(rotary, 96, 64, F16, F32, interleaved=True),
    "lengths": varying_lengths,
}

BY_QUERIES, CAPPED, BY_KEYS = [128, 64, 8, 3, None], [128, 64, 8, 3, 128], [64, 128, 8, 2, None]
LOOPS = {
    f"{kernel}: {name}": case(attention_kernel, kernel, tiles, **options)
    for kernel, name, tiles, options in [
        ("forward", "plain", CAPPED, {}),
        ("forward", "mask", CAPPED, {"length": 500, "attn_mask": torch.ones(500, 500).bool()}),
        ("forward", "dropout", CAPPED, {"dropout_p": 0.1}),
        ("forward", "dropout and padding", CAPPED, {"padded": True}),
        ("forward", "bias", BY_QUERIES, {"length": 500, "attn_mask": leaf(4, 500, 500)}),
        ("forward", "float32", [128, 64, 8, 2, None], {"dtype": F32}),
        ("queries", "plain", CAPPED, {}),
        ("queries", "learned bias", BY_QUERIES, {"attn_mask": leaf(4, 512, 512)}),
        ("queries", "float32", [128, 64, 8, 2, None], {"dtype": F32}),
        ("bias", "learned bias", [128, 64, 8, 2, None], {"attn_mask": leaf(4, 512, 512)}),
        ("keys", "plain", BY_KEYS, {}),
        ("keys", "dropout", BY_KEYS, {"dropout_p": 0.1}),
        ("keys", "float32", BY_KEYS, {"dtype": F32}),
        ("one_pass", "plain", BY_KEYS, {}),
    ]
}

# Float16 takes the same room as bfloat16, and other head sizes round up to these.
TILES = {
    f"{dtype} {dim} {length} {style}": case(run, dim, length, **options)
    for style, options in {
        "masked": {"masked": True},
        "plain": {},
        "dropout": {"padded": True},
        "padded": {"padded": True, "dropout_p": 0.0},
    }.items()
    for dtype, run in {
        "bfloat16": case(attention, BF16),
        "float32": case(attention, F32),
        "tf32": attention_in_tf32,
    }.items()
    for dim in (64, 128, 256)
    for length in (512, 112, 48)
}


def cuobjdump(option, kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def score_loops(sass):
    """The innermost loops that have both products and exponentials, in the order of the code.

    A loop is what a backward branch spans. Each score takes one exponential.
    """
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?([A-Z0-9_.]+)([^;]*);"
    code = [(int(at, 16), opcode, operands) for at, opcode, operands in re.findall(pattern, sass)]
    loops, last_end = [], -1
    for end, opcode, operands in code:
        target = opcode.startswith("BRA") and re.search(r"0x[0-9a-f]+", operands)
        if not target or not last_end < (start := int(target[0], 16)) < end:
            continue
        body = [opcode for at, opcode, _ in code if start <= at <= end]
        counts, scores = Counter(opcode.split(".")[0] for opcode in body), body.count("MUFU.EX2")
        if scores and (counts["HGMMA"] or counts["HMMA"]):
            last_end = end
            loops.append(
                {
                    "per_score": round(len(body) / scores, 1),
                    "synchronous_loads": counts["LDG"],
                    "spill_loads": counts["LDL"],
                    "atomics": counts["RED"] + counts["REDG"] + counts["ATOMG"],
                }
            )
    return loops


def describe(kernel, with_loops):
    usage, ptx = cuobjdump("--dump-resource-usage", kernel), kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size or 0,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": sorted(set(re.findall(r"wgmma|tcgen05\.mma|mma\.sync", ptx))),
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64|v8\.b32)", ptx)),
    } | ({"loops": score_loops(cuobjdump("-sass", kernel))} if with_loops else {})


class MemoryIsKnown(Exception):
    """Ends a compilation before LLVM and ptxas, which take most of its time."""


def stop_once_memory_is_known(module, context):
    raise MemoryIsKnown(
        {
            "shared": module.get_int_attr("ttg.shared"),
            "tensor_memory": module.get_int_attr("ttg.tensor_memory_size") or 0,
        }
    )


compilation = SimpleNamespace(only=None, found={})


def compile_instead_of_launching(architecture, cases):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    gpu._INTERPRETER = gpu.Card(architecture, 132, SHARED_MEMORY[architecture])
    backends.why_not_on = lambda *args: None
    tables.install(-1, tables.Table())
    if cases == "tiles":
        compiler.llvm.to_module = stop_once_memory_is_known
    run, found = JITFunction.run, compilation.found

    def compile_only(self, *args, warmup, **options):
        name = self.repr(None)
        if compilation.only not in (None, name):
            return
        try:
            kernel = run(self, *args, warmup=True, **options)
        except MemoryIsKnown as known:
            found[name] = {"kernel": name, **known.args[0]}
        else:
            if kernel.hash not in found:
                found[kernel.hash] = describe(kernel, with_loops=cases == "loops")

    JITFunction.run = compile_only


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, choices=SHARED_MEMORY)
    parser.add_argument(
        "--cases",
        choices=("loops", "tiles"),
        help="attention's inner loops, or the memory that each of its safe tiles takes",
    )
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    args = parser.parse_args()
    usual = CASES | (HOPPER_CASES if args.architecture == 90 else {})
    compile_instead_of_launching(args.architecture, args.cases)
    for name, run_case in {None: usual, "loops": LOOPS, "tiles": TILES}[args.cases].items():
        if re.search(args.only, name):
            with tk.use_backend("triton"):
                run_case()
            for kernel in compilation.found.values():
                print(json.dumps({"case": name, **kernel}), flush=True)
            compilation.found.clear()


if __name__ == "__main__":
    main()
