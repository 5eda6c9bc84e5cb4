"""setup.py: which cards it builds for, and what it does when nvcc cannot."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import cpp_extension

pytest.importorskip("pybind11")

ROOT = Path(__file__).parents[1]
spec = importlib.util.spec_from_file_location("setup", ROOT / "setup.py")
setup = importlib.util.module_from_spec(spec)
spec.loader.exec_module(setup)

OLD_NVCC = """#!/bin/sh
printf 'nvcc warning : old\\nnvcc fatal   : Unsupported gpu architecture "compute_90" \\377\\n' >&2
exit 1
"""
INFO_WITH_EXTENSION = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("transformer_kernels._C", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
from transformer_kernels.cli import main
main(["info"])
"""


@pytest.fixture
def flags_for(monkeypatch):
    def flags(listed):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        return setup.cuda_architecture_flags()

    return flags


@pytest.fixture
def old_nvcc(tmp_path, monkeypatch):
    nvcc = tmp_path / "old cuda" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(OLD_NVCC)
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(nvcc.parents[1]))
    monkeypatch.delenv("TK_CUDA", raising=False)
    return nvcc


@pytest.fixture
def folder(tmp_path):
    """Starts from the install's objects, so that the CPU kernels are not compiled again."""
    if setup.BUILD.exists():
        shutil.copytree(setup.BUILD, tmp_path / "build")
    return tmp_path / "build"


@pytest.mark.parametrize(
    "listed", [*setup.CUDA_FAMILIES, "Ampere;8.6 Hopper", "8.0 9.0a+PTX;12.0"], ids=str
)
def test_architectures_are_torchs(listed, flags_for):
    assert sorted(flags_for(listed)) == cpp_extension._get_cuda_arch_flags()


@pytest.mark.parametrize(
    ("listed", "same_as"),
    [("8.0, 9.0;", "8.0 9.0"), (" ", "8.0 8.6 9.0+PTX"), ("Ampere+Tegra+PTX", "8.7+PTX")],
)
def test_other_spellings(listed, same_as, flags_for):
    assert flags_for(listed) == flags_for(same_as)


def test_native_is_left_to_nvcc(flags_for):
    assert flags_for("native") == ["-arch=native"]


@pytest.mark.parametrize("entry", ["Amper", "90", "+PTX", "9.0+ptx"])
def test_an_unknown_architecture_is_named(entry, flags_for):
    with pytest.raises(SystemExit, match="nor one of Kepler") as refusal:
        flags_for(f"8.0 {entry}")
    assert repr(entry) in str(refusal.value)


def test_a_failing_nvcc_leaves_the_cpu_kernels(old_nvcc, folder):
    command = [sys.executable, "-c", INFO_WITH_EXTENSION, setup.build(folder)]
    info = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "cpp back end" in info
    reason = f'{old_nvcc} failed: nvcc fatal : Unsupported gpu architecture "compute_90"'
    assert f"built without CUDA, since {reason}" in info


def test_the_cuda_kernel_can_be_required(old_nvcc, tmp_path, monkeypatch):
    monkeypatch.setenv("TK_CUDA", "1")
    monkeypatch.setenv("CXX", "true")
    with pytest.raises(SystemExit, match=r"TK_CUDA=1 .* Unsupported gpu architecture"):
        setup.build(tmp_path / "build")


def test_a_failing_cpp_compiler_still_fails_the_build(old_nvcc, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(subprocess.CalledProcessError):
        setup.build(tmp_path / "build")
