"""What can be known of the GPU kernels from their binaries."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from json import loads
from pathlib import Path

import pytest

pytest.importorskip("triton")

import triton

from .support.compilation import SHARED_MEMORY

ROOT = Path(__file__).parents[1]
TRITON = triton.__version__.rsplit(".", 1)[0]
ALL_TILES = os.environ.get("TK_ALL_TILES") == "1"
TENSOR_MEMORY = 512  # columns, on sm_100
HELPERS = ("summarize_mask", "merge_splits", "column_sums", "split_heads_kernel")  # no products
HELPERS += ("scan_rows", "split_rows", "int8_rotate_kernel")
# Bytes. The main kernels should not spill, and this one does in Triton 3.9.
SPILLED = {("attention main head 128", "attention_keys"): 32}
# The lengths from 100 to 200 should take at most 8 binaries of a kernel. This one is above that:
# it has two block sizes, four alignments of its rows, and Triton's own of the mask's stride.
BINARIES = {"softmax_forward_kernel": 10}
# Even tiles of 16 by 16 do not fit sm_86 here, so `head_size_obstacle` sends these calls to torch.
TOO_LARGE = "float32 256 512"
TIGHTEST = {86: "float32 (64|128) 512 masked", 100: "float32 64 512 masked"}

# Instructions for each score on sm_90, in the loop over clear tiles and in that over edge tiles.
# At head size 64 the tensor cores take as long as 8 of them. None means that there is no budget.
BUDGETS = {
    "forward: plain": (9, 13),
    "forward: mask": (9, None),
    "forward: dropout": (15, None),
    "forward: dropout and padding": (19, None),
    "forward: bias": (None, None),
    "forward: float32": (19.5, None),
    "queries: plain": (9, None),
    "queries: learned bias": (20, None),
    "queries: float32": (28, None),
    "bias: learned bias": (20,),
    "keys: plain": (12, None),
    "keys: dropout": (21, None),
    "keys: float32": (41.5, None),
    "one_pass: plain": (15, None),
}
# Loops that miss their budget, by Triton version, case and loop. They must not grow further.
ABOVE_BUDGET = {
    ("3.6", "forward: plain", 1): 13.1,
    ("3.6", "forward: dropout", 0): 15.6,
    ("3.9", "forward: plain", 1): 13.3,
    ("3.9", "forward: dropout", 0): 15.3,
    ("3.9", "queries: float32", 0): 28.5,
}
# The budget for these is zero. The bias kernel's loop does not meet it.
SYNCHRONOUS_LOADS = {"bias: learned bias": 5}
# Two blocks of 8 warps share a multiprocessor at 128 registers. A cap reaches that by spilling if
# it must, so the clear loop's reloads are counted too. The budget is zero, and these miss it.
CAPPED = ("forward: plain", "forward: mask", "forward: dropout", "forward: dropout and padding")
CAPPED += ("queries: plain",)
SPILL_LOADS = {("3.9", "forward: dropout and padding"): 7, ("3.9", "queries: plain"): 5}


def compiled(architecture, *arguments):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compilation", str(architecture), *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [loads(line) for line in done.stdout.splitlines()]


def fits(kernel, architecture):
    has_room = kernel["shared"] <= SHARED_MEMORY[architecture]
    return has_room and kernel["tensor_memory"] <= TENSOR_MEMORY


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_triton_kernels(architecture):
    if architecture == 80 and not ALL_TILES:
        pytest.skip("sm_86 has the same instructions and less room; set TK_ALL_TILES=1")
    kernels = compiled(architecture)
    names = {kernel["kernel"] for kernel in kernels}
    forms = ("forward", "short", "queries", "keys", "one_pass", "bias")
    assert names >= {*(f"attention_{form}" for form in forms), "split_product"}
    assert "int8_linear_kernel" in names
    for kernel in kernels:
        case, is_helper = kernel["case"], kernel["kernel"] in HELPERS
        assert fits(kernel, architecture), kernel
        if "main" in case and architecture == 90:
            assert kernel["spilled"] <= SPILLED.get((case, kernel["kernel"]), 0), kernel
        if case.startswith(("attention main", "product")) and architecture == 90 and not is_helper:
            assert "wgmma" in kernel["tensor_cores"], kernel
        if case.startswith(("attention", "decode", "product", "int8")) and not is_helper:
            assert kernel["tensor_cores"], kernel
        if case.startswith("rows") and not is_helper:
            assert kernel["wide_loads"], kernel
    by_length = Counter(kernel["kernel"] for kernel in kernels if kernel["case"] == "lengths")
    for name, count in by_length.items():
        assert count <= BINARIES.get(name, 8), by_length


@pytest.mark.skipif(TRITON not in ("3.6", "3.9"), reason="counted for Triton 3.6 and 3.9")
def test_attention_loops_keep_their_budgets():
    kernels = compiled(90, "--cases=loops")
    assert [kernel["case"] for kernel in kernels] == list(BUDGETS)
    for kernel in kernels:
        case, loops = kernel["case"], kernel["loops"]
        # Padding adds a last loop, for keys with holes. That is rare, so it has no budget.
        assert len(loops) == len(BUDGETS[case]) + ("padding" in case), kernel
        for index, (loop, budget) in enumerate(zip(loops, BUDGETS[case], strict=False)):
            bound = ABOVE_BUDGET.get((TRITON, case, index), budget)
            assert bound is None or loop["per_score"] <= bound, kernel
            assert loop["synchronous_loads"] <= SYNCHRONOUS_LOADS.get(case, 0), kernel
            assert loop["atomics"] == 0 or case.startswith("one_pass"), kernel
        if case in CAPPED:
            assert kernel["registers"] <= 128, kernel
            assert 2 * kernel["shared"] <= SHARED_MEMORY[90], kernel
            assert loops[0]["spill_loads"] <= SPILL_LOADS.get((TRITON, case), 0), kernel


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_safe_tiles_fit(architecture):
    cases = "" if ALL_TILES else TIGHTEST.get(architecture)
    if cases is None:
        pytest.skip("set TK_ALL_TILES=1")
    kernels = compiled(architecture, "--cases=tiles", f"--only={cases}")
    assert kernels
    misfits = [kernel for kernel in kernels if not fits(kernel, architecture)]
    if architecture == 86:
        misfits = [kernel for kernel in misfits if TOO_LARGE not in kernel["case"]]
    assert misfits == []


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_cuda_decode_kernel(architecture, tmp_path):
    source = ROOT / "csrc" / "cuda" / "decode_attention.cu"
    command = ["nvcc", "-std=c++17", "-O3", f"-arch=sm_{architecture}", "-cubin", "-Xptxas=-v"]
    command += ["--keep", "--keep-dir", tmp_path, source, "-o", tmp_path / "decode.cubin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}
    entries = (tmp_path / "decode_attention.ptx").read_text().split(".entry ")[1:]
    wide = [entry for entry in entries if re.match(r"\S*decode_kernel\S*Lb1", entry)]
    assert len(wide) == 9  # three dtypes, and three sizes of head group
    assert all(re.search(r"ld\.global\S*\.(v4\.[ubf]32|v2\.[ub]64)", entry) for entry in wide)
