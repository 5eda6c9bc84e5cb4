"""Shows that the tests can fail: plants faults in a copy of the source, one at a time."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TRITON, TORCH = "transformer_kernels/backends/triton/", "transformer_kernels/backends/torch.py"
# (back end, fault, file, right text, wrong text)
FAULTS = [
    (
        "cpp",
        "mask edge",
        "csrc/cpu/attention.cpp",
        "kLaneIndex > int(latest",
        "kLaneIndex >= int(latest",
    ),
    (
        "cpp",
        "scale",
        "csrc/cpu/attention_backward.cpp",
        "fill(scales, lanes, call_.scale)",
        "fill(scales, lanes, 1)",
    ),
    (
        "cpp",
        "gradient",
        "csrc/cpu/attention_backward.cpp",
        "(load(grad) * kept - mean)",
        "(load(grad) - mean)",
    ),
    (
        "triton",
        "mask edge",
        TRITON + "attention_tiles.py",
        "at[1] <= at[0] + s.ahead",
        "at[1] < at[0] + s.ahead",
    ),
    ("triton", "scale", TRITON + "attention_backward.py", "grad_key * scale", "grad_key"),
    (
        "triton",
        "gradient",
        TRITON + "attention_backward.py",
        "grad_dropped * factors - mean",
        "grad_dropped - mean",
    ),
    ("torch", "mask edge", TORCH, "ahead >= -call.left", "ahead > -call.left"),
    ("torch", "scale", TORCH, "key.mT * call.scale", "key.mT"),
    ("torch", "gradient", TORCH, "query @ key.mT", "query @ key.mT.detach() + 0 * key.sum()"),
]


def tests_pass(folder: Path, backend: str) -> bool:
    if backend == "cpp":
        backend = "avx512-emulated"  # which the tests build for themselves, from the changed source
    tests = ["tests/kernels/test_attention.py", "-k", "everything_at_once and f32"]
    command = [sys.executable, "-m", "pytest", "-qx", *tests, f"--backends={backend}"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode and "allowed" not in done.stdout:
        raise SystemExit(
            f"the tests broke instead of finding a wrong value:\n{done.stdout[-2000:]}"
        )
    return done.returncode == 0


def main() -> int:
    missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(
            shutil.copytree(ROOT, f"{scratch}/copy", ignore=shutil.ignore_patterns(".*", "build"))
        )
        for backend, fault, name, right, wrong in FAULTS:
            source = (copy / name).read_text()
            assert right in source, f"{name} no longer holds {right!r}"
            (copy / name).write_text(source.replace(right, wrong))
            passed = tests_pass(copy, backend)
            (copy / name).write_text(source)
            print(f"{backend}, wrong {fault}: {'MISSED' if passed else 'caught'}", flush=True)
            missed += passed
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
