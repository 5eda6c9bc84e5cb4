"""Everything that a machine with a GPU should run, offline, on the packages it has.

    python scripts/run_on_gpu.py [build] [tests] [benchmarks] [sweep] [--output FOLDER]

The default is the first three. A stage stops after 8 minutes, a failure does not stop the next, and
each writes its results as it goes. Without a GPU it rehearses the same stages on the CPU.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 480
HAS_GPU = torch.cuda.is_available()
WORKERS = max(1, min(12, (os.cpu_count() or 1) - 1)) if HAS_GPU else os.cpu_count() or 1

Commands = dict[str, list[str]]


def build(output: Path) -> list[Commands]:
    return [
        {"build": ["setup.py", "build_ext", "--inplace"]},
        {"check": ["-m", "transformer_kernels", "check"]},
    ]


def tests(output: Path) -> list[Commands]:
    """In shards, since most of the time is Triton compiling, which one process does serially."""
    command = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "--backends=triton"]
    command += ["tests/gpu", "tests/kernels"]
    if HAS_GPU:
        command += [
            "tests/test_operators.py",
            "tests/test_dropout.py",
            "tests/modules",
            "tests/seq2seq/test_model.py",
        ]
    return [{f"tests-{n}": [*command, f"--shard={n}/{WORKERS}"] for n in range(WORKERS)}]


def benchmarks(output: Path) -> list[Commands]:
    """On a GPU, a first round in parallel fills the compilers' caches; its timings are dropped."""
    command = ["-m", "benchmarks", "-k", "not pretrained"]
    warm = {
        f"warm-{n}": [
            *command,
            f"--shard={n}/{WORKERS}",
            f"--results={ROOT}/build",
            f"--name=warm-{n}",
        ]
        for n in range(WORKERS)
    }
    return [*[warm] * HAS_GPU, {"benchmarks": [*command, f"--results={output}", "--name=quick"]}]


def sweep(output: Path) -> list[Commands]:
    command = ["-m", "benchmarks.sweep_tiles", f"--output={output}/tiles.json"]
    return [
        {f"compile-{n}": [*command, f"--compile={n}/{WORKERS}"] for n in range(WORKERS)},
        {"sweep": command},
    ]


def run_together(commands: Commands, output: Path, deadline: float) -> bool:
    running = {}
    for name, arguments in commands.items():
        environment = os.environ | ({"OMP_NUM_THREADS": "1"} if len(commands) > 1 else {})
        with (output / f"{name}.log").open("w") as log:
            options = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
            running[name] = subprocess.Popen(
                [sys.executable, "-u", *arguments], cwd=ROOT, **options
            )
    for name, process in running.items():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        outcome = {0: "ok", -signal.SIGKILL: "out of time"}.get(process.wait(), "FAILED")
        last = (output / f"{name}.log").read_text().strip().rsplit("\n", 1)[-1]
        print(f"{name}: {outcome}: {last[:160]}", flush=True)
    return all(process.returncode == 0 for process in running.values())


def main() -> int:
    stages = {stage.__name__: stage for stage in (build, tests, benchmarks, sweep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=", ".join(stages))
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-run")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(stages):
        parser.error(f"no stage is named {unknown.pop()}")
    output = args.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    os.environ |= {"TK_REQUIRE_EXTENSION": "1", "HF_HUB_OFFLINE": "1"}
    os.environ.setdefault("TK_EXAMPLES", "4")  # each drawn example is a new compilation
    if HAS_GPU:
        os.environ.setdefault(
            "TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability())
        )
    needed = ("setuptools", "pybind11", "pytest", "pytest_benchmark", "hypothesis")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.error(f"{', '.join(missing)} not found; docs/gpu.md says how to bring them offline")
    passed = True
    for name in args.stages or list(stages)[:3]:
        rounds, deadline = stages[name](output), time.monotonic() + STAGE_SECONDS
        for left, commands in zip(range(len(rounds), 0, -1), rounds, strict=True):
            # A first round may take two thirds of the stage, so that the second always gets a turn.
            passed &= run_together(commands, output, deadline - (left - 1) * STAGE_SECONDS / 3)
    print(f"Logs and results are in {output}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
