"""Builds `transformer_kernels._C` with ninja. The extension links neither torch nor Python."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"


@dataclass
class InstructionSet:
    name: str
    lanes: int
    features: tuple[str, ...] = ()  # as both -m flags and __builtin_cpu_supports spell them
    flags: str = ""


AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "fma")
# Oldest first: of a template that several share, the linker keeps the first copy it meets.
INSTRUCTION_SETS = {
    "x86_64": [
        InstructionSet("avx2", 8, ("avx2", "fma"), "-mf16c -mtune=haswell"),
        InstructionSet("avx512", 16, AVX512),
        InstructionSet("avx512_bf16", 16, (*AVX512, "avx512bf16"), "-DTK_BF16_DOT"),
    ],
    "aarch64": [InstructionSet("neon", 4)],
}
DEFAULT_CUDA_ARCHITECTURES = "8.0 8.6 9.0+PTX"


def find_nvcc() -> str | None:
    if os.environ.get("TK_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc", path=f"{home}/bin") or shutil.which("nvcc")


def cuda_architecture_flags() -> str:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_CUDA_ARCHITECTURES
    flags = []
    for entry in re.split(r"[;,\s]+", listed.strip()):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST: {entry!r} is not of the form 9.0 or 9.0+PTX")
        number = match[1] + match[2]
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return " ".join(flags)


def support_header(instruction_sets: list[InstructionSet]) -> str:
    entries = []
    for isa in reversed(instruction_sets):
        test = " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in isa.features)
        entries.append(f"X({isa.name}, {test or 'true'})")
    return f"#define TK_INSTRUCTION_SETS(X) {' '.join(entries)}\n"


def ninja_file(instruction_sets: list[InstructionSet], nvcc: str | None) -> str:
    def path(source: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(source))

    compiler = os.environ.get("CXX", "c++")
    common = "-std=c++20 -fPIC -fvisibility=hidden -fopenmp -O2 -ffp-contract=fast -fno-math-errno"
    extra = os.environ.get("CXXFLAGS", "")
    # nvcc knows where its own static runtime lies.
    linker = f"{nvcc} -forward-unknown-to-host-compiler" if nvcc else compiler
    lines = [
        "rule cxx",
        f"  command = {compiler} {common} $flags {extra} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {linker} -shared -fopenmp {extra} $in -o $out",
    ]
    objects = []

    def compile_object(rule: str, name: str, source: Path, flags: str) -> None:
        objects.append(name)
        lines.extend([f"build {name}: {rule} {path(source)}", f"  flags = {flags}"])

    includes = (pybind11.get_include(), sysconfig.get_path("include"), ".")
    flags = " ".join(f"-I{shlex.quote(folder)}" for folder in includes)
    compile_object(
        "cxx", "bindings.o", CSRC / "bindings.cpp", flags + " -DTK_WITH_CUDA" * bool(nvcc)
    )
    if nvcc:
        options = "-std=c++17 -O3 -Xcompiler=-fPIC,-fvisibility=hidden -MMD -MF $out.d"
        lines += ["rule nvcc", f"  command = {nvcc} {options} $flags -c $in -o $out"]
        lines += ["  depfile = $out.d"]
        source = CSRC / "cuda" / "decode_attention.cu"
        compile_object("nvcc", "decode_attention_cuda.o", source, cuda_architecture_flags())
    for isa in instruction_sets:
        features = " ".join(f"-m{feature}" for feature in isa.features)
        flags = f"-DTK_ISA={isa.name} -DTK_LANES={isa.lanes} {features} {isa.flags}"
        for source in sorted((CSRC / "cpu").glob("*.cpp")):
            compile_object("cxx", f"{isa.name}/{source.stem}.o", source, flags)
    lines += [f"build _C.so: link {' '.join(objects)}", ""]
    return "\n".join(lines)


def build(folder: Path, instruction_sets: list[InstructionSet], nvcc: str | None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    header, text = folder / "instruction_sets.h", support_header(instruction_sets)
    if not header.exists() or header.read_text() != text:
        header.write_text(text)
    (folder / "build.ninja").write_text(ninja_file(instruction_sets, nvcc))
    ninja = shutil.which("ninja") or str(Path(sys.executable).with_name("ninja"))
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    subprocess.run([ninja, "-C", str(folder), "-j", jobs], check=True)
    return folder / "_C.so"


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if platform.machine() not in INSTRUCTION_SETS:
            raise CompileError(
                f"there are no CPU kernels for {platform.system()} {platform.machine()}"
            )
        folder = CSRC.parent / "build" / f"ninja-{sys.implementation.cache_tag}"
        try:
            built = build(folder, INSTRUCTION_SETS[platform.machine()], find_nvcc())
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running process may have the old one mapped
        shutil.copy(built, target)


if __name__ == "__main__":
    # Optional: with no compiler the package still installs, and says so on first use.
    required = os.environ.get("TK_REQUIRE_EXTENSION") == "1"
    setup(
        ext_modules=[Extension("transformer_kernels._C", [], optional=not required)],
        cmdclass={"build_ext": NinjaBuild},
    )
