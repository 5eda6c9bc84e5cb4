"""Shows that the tests can fail: plants faults in a copy of the source, one at a time.

Arguments name the back ends to try, of cpp, triton and torch. The default is all.
"""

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
# Each makes one gradient 4% too large: five roundings in bfloat16.
CPP_BACKWARD = "csrc/cpu/attention_backward.cpp"
SMALL_FAULTS = [
    ("cpp", "query gradient", CPP_BACKWARD, "lanes, call_.scale)", "lanes, call_.scale * 1.04f)"),
    (
        "cpp",
        "key gradient",
        CPP_BACKWARD,
        "grad_key, keys, scale)",
        "grad_key, keys, scale * 1.04f)",
    ),
    ("cpp", "value gradient", CPP_BACKWARD, "grad_value, values, 1)", "grad_value, values, 1.04f)"),
    (
        "triton",
        "key gradient",
        TRITON + "attention_backward.py",
        "grad_key * scale",
        "grad_key * scale * 1.04",
    ),
    (
        "torch",
        "value gradient",
        "transformer_kernels/backends/torch_fused.py",
        "return attend(query, key, value,",
        "return attend(query, key, value + 0.04 * (value - value.detach()),",
    ),
]
DTYPES = ("f32", "bf16", "f16")


def tests_pass(folder: Path, backend: str, test: str, dtype: str) -> bool:
    if backend == "cpp":
        backend = "avx512-emulated"  # which the tests build for themselves, from the changed source
    tests = ["tests/kernels/test_attention.py", "-k", f"{test} and [{dtype}-"]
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
        trials = [("everything_at_once", *fault) for fault in FAULTS]
        trials += [("head_sizes and 256", *fault) for fault in SMALL_FAULTS]
        for test, backend, fault, name, right, wrong in trials:
            if sys.argv[1:] and backend not in sys.argv[1:]:
                continue
            source = (copy / name).read_text()
            assert right in source, f"{name} no longer holds {right!r}"
            (copy / name).write_text(source.replace(right, wrong))
            missed_in = [dtype for dtype in DTYPES if tests_pass(copy, backend, test, dtype)]
            (copy / name).write_text(source)
            verdict = f"MISSED in {', '.join(missed_in)}" if missed_in else "caught in each dtype"
            print(f"{backend}, wrong {fault}: {verdict}", flush=True)
            missed += len(missed_in)
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
