"""Shows that the tests can fail: plants faults in a copy of the source, one at a time.

Arguments name the back ends to try, of cpp, triton and torch. The default is all.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TRITON = "transformer_kernels/backends/triton/attention/"
TORCH = "transformer_kernels/backends/torch.py"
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
        "(load(grad) * kept - delta)",
        "(load(grad) - delta)",
    ),
    (
        "triton",
        "mask edge",
        TRITON + "scores.py",
        "rows + seq.ahead + 1",
        "rows + seq.ahead",
    ),
    (
        "triton",
        "key mask edge",
        TRITON + "backward_keys.py",
        "columns - seq.ahead",
        "columns - seq.ahead + 1",
    ),
    ("triton", "scale", TRITON + "backward_keys.py", "grad_k * gradient_scale(sizes, C)", "grad_k"),
    (
        "triton",
        "gradient",
        TRITON + "gradients.py",
        "kept_p * grad_p - p",
        "p * grad_p - p",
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
        TRITON + "backward_keys.py",
        "grad_k * gradient_scale",
        "grad_k * 1.04 * gradient_scale",
    ),
    (
        "triton",
        "query gradient",
        TRITON + "backward_queries.py",
        "acc *= gradient_scale",
        "acc *= 1.04 * gradient_scale",
    ),
    (
        "triton",
        "value gradient",
        TRITON + "backward_keys.py",
        "grad_v * sizes",
        "grad_v * 1.04 * sizes",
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
