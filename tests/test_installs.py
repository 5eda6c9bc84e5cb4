"""Each extra, installed alone from the wheel into a new environment, does its main job.

The other tests run beside every extra at once, where one can supply or cap what another forgot.
"""

import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
WHEEL = os.environ.get("TK_WHEEL")
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

pytestmark = pytest.mark.skipif(not WHEEL, reason="run by `make installs`")

TRITON_ATTENTION = """
import torch, transformer_kernels as tk
inputs = torch.randn(3, 1, 2, 20, 16, device="cuda" if torch.cuda.is_available() else "cpu")
with tk.use_backend("triton"):
    out = tk.scaled_dot_product_attention(*inputs)
torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(*inputs))
"""
QUICK_BENCH = """
from transformer_kernels import bench, cli
bench.kernels._SECONDS_A_CASE = bench.timing._SECONDS_OF_SPINNING = 0
raise SystemExit(cli.main(["bench"]))
"""


def with_requirements(name, extras=()):
    distribution = importlib.metadata.distribution(name)
    yield distribution
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield from with_requirements(needed.name, needed.extras)


@pytest.fixture(scope="module")
def only_torch(tmp_path_factory):
    """A folder of links to torch and what it requires, which take too long to install again."""
    folder = tmp_path_factory.mktemp("only_torch")
    tops = {
        top: distribution.locate_file(top)
        for distribution in with_requirements("torch")
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    }
    for top, target in tops.items():
        (folder / top).symlink_to(target)
    return folder


class Environment:
    """Commands run outside the clone, so that they import the installed package."""

    def __init__(self, folder, extra, only_torch):
        self.folder, self.home = folder, folder / "venv"
        venv.create(self.home, symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", {"base": self.home})
        Path(packages, "torch.pth").write_text(str(only_torch))
        wanted = f"{ROOT / WHEEL}[{extra}]" if extra else ROOT / WHEEL
        pip = [sys.executable, "-m", "pip", "--python", self.home]
        self._call([*pip, "install", "--no-compile", wanted])

    def run(self, command):
        program, *arguments = shlex.split(command)
        return self._call([self.home / "bin" / program, *arguments])

    def _call(self, command):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout


def accelerates(environment):
    assert "| cpp |" in environment.run("transformer-kernels check")
    shutil.copy(ROOT / "examples" / "quickstart.py", environment.folder)
    assert "the outputs agree" in environment.run("python quickstart.py")
    # With the fewest rounds, since the figures do not matter here.
    assert "attention, forward" in environment.run(f"python -c {shlex.quote(QUICK_BENCH)}")


def runs_triton(environment):
    environment.run(f"python -c {shlex.quote(TRITON_ATTENTION)}")


def trains_and_translates(environment):
    (environment.folder / "a.txt").write_text("".join(f"a dog {n}\n" for n in range(60)))
    (environment.folder / "b.txt").write_text("".join(f"un chien {n}\n" for n in range(60)))
    pairs = "--source a.txt --target b.txt"
    environment.run(f"transformer-kernels train {pairs} --output model --epochs 1 --d-model 32")
    translated = environment.run("transformer-kernels translate model --input a.txt --beams 1")
    assert translated.count("\n") == 60
    assert (
        "bleu" in environment.run(f"transformer-kernels evaluate model {pairs} --beams 1").lower()
    )
    environment.run("transformer-kernels attention model --text 'a dog' --target chien --layer 1")
    assert (environment.folder / "attention.png").read_bytes().startswith(b"\x89PNG")
    environment.run("transformer-kernels attention model --text 'a dog' --output page.html")
    assert "<canvas" in (environment.folder / "page.html").read_text()


def exports(environment):
    model = shlex.quote(str(ROOT / "tests" / "seq2seq" / "format-1"))
    environment.run(f"transformer-kernels export {model} --output exported")
    environment.run("python -c \"import onnx; onnx.checker.check_model('exported/decoder.onnx')\"")


def benchmarks(environment):
    for name in ("benchmarks", "examples"):
        shutil.copytree(ROOT / name, environment.folder / name)
    environment.run("python -m benchmarks -k bench_masked_softmax --no-compile --results .")
    assert "masked softmax" in (environment.folder / "latest.json").read_text()
    # These peers are imported only by the cases that need a download or take long.
    environment.run(
        "python -c 'import ctranslate2, onnxruntime.transformers.optimizer, onnxscript'"
    )


JOBS = {
    None: accelerates,
    "triton": runs_triton,
    "seq2seq": trains_and_translates,
    "export": exports,
    "bench": benchmarks,
}


# The main job of `dev` is the test suite itself.
@pytest.mark.parametrize("extra", [None, *(extra for extra in EXTRAS if extra != "dev")])
def test_extra_alone(extra, only_torch, tmp_path):
    JOBS[extra](Environment(tmp_path, extra, only_torch))
