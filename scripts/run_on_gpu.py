"""Everything that a machine with a GPU should run, offline, on the packages it has.

    python scripts/run_on_gpu.py [build] [quick] [tests] [tune] [benchmarks] [--output FOLDER]

The default is `build quick`: in five minutes, what fails and then what is fast. A failure does not
stop the next stage, and each writes its results as it goes. Without a GPU it rehearses on the CPU.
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
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
HAS_GPU = torch.cuda.is_available()
WORKERS = min(16, os.cpu_count() or 1)
PYTEST = ["-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider", "--backends=triton"]
PYTEST += [f"--numprocesses={WORKERS}", "--dist=worksteal"]  # most of the time is compilation


class Step(NamedTuple):
    """Commands that run together. They are interrupted after `seconds`."""

    name: str
    seconds: float
    commands: list[list[str]]
    shows_log: bool = False
    may_fail: bool = False


def build(output: Path) -> list[Step]:
    return [Step("build", 300, [["setup.py", "build_ext", "--inplace"]])]


def quick(output: Path) -> list[Step]:
    main_tests = ["tests/gpu", "tests/kernels", "-k", "(bf16 or gpu) and not sanitizer"]
    return [
        Step("quick-tests", 100, [[*PYTEST, *main_tests]]),
        *benchmark_steps(output, "quick", [], seconds=(80, 120)),
    ]


def tests(output: Path) -> list[Step]:
    paths = ["tests/gpu", "tests/kernels"]
    if HAS_GPU:
        paths += ["tests/test_operators.py", "tests/test_dropout.py", "tests/modules"]
        paths += ["tests/seq2seq/test_model.py"]
    return [Step("tests", 480, [[*PYTEST, *paths]])]


def tune(output: Path) -> list[Step]:
    command = ["-m", "transformer_kernels", "tune", f"--output={output}/table.json"]
    return [Step("tune", 480, [command])]


def benchmarks(output: Path) -> list[Step]:
    return benchmark_steps(output, "full", ["--full"], seconds=(200, 400))


def benchmark_steps(
    output: Path, name: str, options: list[str], seconds: tuple[float, float]
) -> list[Step]:
    """On a GPU, a first round in parallel fills the compilers' caches; its timings are dropped."""
    command = ["-m", "benchmarks", "-k", "not pretrained", *options]
    shards = [
        [*command, f"--shard={n}/{WORKERS}", f"--results={ROOT}/build", f"--name=warm-{n}"]
        for n in range(WORKERS)
    ]
    timed = [*command, f"--results={output}", f"--name={name}"]
    warm_up = Step(f"{name}-warm-up", seconds[0], shards, may_fail=True)
    return [*[warm_up] * HAS_GPU, Step(f"{name}-benchmarks", seconds[1], [timed], shows_log=True)]


def run(step: Step, output: Path) -> bool:
    """An interrupt, unlike a kill, lets pytest and the benchmarks report what they have."""
    is_parallel = len(step.commands) > 1 or "pytest" in step.commands[0]
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if is_parallel else {})
    path, start = output / f"{step.name}.log", time.monotonic()
    with path.open("w") as log:
        options = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
        running = [
            subprocess.Popen([sys.executable, "-u", *command], cwd=ROOT, **options)
            for command in step.commands
        ]
    is_late = False
    for grace, stop in ((0, signal.SIGINT), (10, signal.SIGKILL)):
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, start + step.seconds + grace - time.monotonic()))
            if process.poll() is None:
                is_late = True
                os.killpg(process.pid, stop)
    statuses = [process.wait() for process in running]
    passed = not any(statuses) or step.may_fail
    outcome = "out of time" if is_late else "ok" if passed else "FAILED"
    print(f"{step.name}: {outcome} after {time.monotonic() - start:.0f} s", flush=True)
    lines = [] if step.may_fail else path.read_text().strip().splitlines()
    wanted = ("FAILED", "ERROR", "|") if step.shows_log else ("FAILED", "ERROR")
    for line in [line for line in lines[:-1] if line.startswith(wanted)] + lines[-1:]:
        print(line[:240], flush=True)
    return passed


def main() -> int:
    stages = {stage.__name__: stage for stage in (build, quick, tests, tune, benchmarks)}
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
        os.environ.setdefault("TK_CUDA", "1")
        capability = "{}.{}".format(*torch.cuda.get_device_capability())
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", capability)
    needed = ("setuptools", "pybind11", "pytest", "pytest_benchmark", "xdist", "hypothesis")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.error(f"{', '.join(missing)} not found; docs/gpu.md says how to bring them offline")
    steps = [step for name in args.stages or ("build", "quick") for step in stages[name](output)]
    outcomes = [run(step, output) for step in steps]
    print(f"Logs and results are in {output}")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
