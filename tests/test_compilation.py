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

from .support.compilation import SHARED_MEMORY

ROOT = Path(__file__).parents[1]
HELPERS = ("summarize_mask", "merge_splits", "column_sums", "split_heads_kernel")  # no products


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_triton_kernels(architecture):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compilation", str(architecture)]
    command += ["--all-tiles"] * (os.environ.get("TK_ALL_TILES") == "1")
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [loads(line) for line in done.stdout.splitlines()]
    assert len(kernels) > 20
    for kernel in kernels:
        case, is_helper = kernel["case"], kernel["kernel"] in HELPERS
        assert kernel["shared"] <= SHARED_MEMORY[architecture], kernel
        if "main" in case and architecture == 90:
            assert kernel["spilled"] == 0, kernel
        if case.startswith("attention main") and architecture == 90 and not is_helper:
            assert "wgmma" in kernel["tensor_cores"], kernel
        if case.startswith(("attention", "decode")) and not is_helper:
            assert kernel["tensor_cores"], kernel
        if case.startswith("rows") and not is_helper:
            assert kernel["wide_loads"], kernel
    by_length = Counter(kernel["kernel"] for kernel in kernels if kernel["case"] == "lengths")
    assert max(by_length.values(), default=0) <= 8, by_length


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
