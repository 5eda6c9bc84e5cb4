"""Builds `transformer_kernels._C` with ninja. The extension links neither torch nor Python."""

import importlib.util
import json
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
BUILD = CSRC.parent / "build" / f"ninja-{sys.implementation.cache_tag}"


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
# The names that torch takes in TORCH_CUDA_ARCH_LIST: a family of cards, or a set that nvcc knows.
CUDA_FAMILIES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
NVCC_SETS = {"native": "native", "Auto": "native", "Common": "all-major", "All": "all"}
NVCC_LOG = "nvcc.log"


def find_ninja() -> str:
    """pip's before the system's, since each version rebuilds all that another has built."""
    folder = importlib.import_module("ninja").BIN_DIR if importlib.util.find_spec("ninja") else ""
    return shutil.which("ninja", path=folder) or "ninja"


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc", path=f"{home}/bin") or shutil.which("nvcc")


def cuda_architecture_flags() -> list[str]:
    listed = re.findall(r"[^;,\s]+", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    flags = []
    for entry in listed or DEFAULT_CUDA_ARCHITECTURES.split():
        if entry in NVCC_SETS:
            flags.append(f"-arch={NVCC_SETS[entry]}")
            continue
        name = entry.removesuffix("+PTX")
        for architecture in CUDA_FAMILIES.get(name, name).split() or [entry]:
            match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", architecture)
            if not match:
                raise SystemExit(
                    f"TORCH_CUDA_ARCH_LIST: {entry!r} is neither of the form 9.0 or 9.0+PTX, "
                    f"nor one of {', '.join(CUDA_FAMILIES | NVCC_SETS)}"
                )
            number = match[1] + match[2]
            flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            if match[3] or name != entry:
                flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return list(dict.fromkeys(flags))


def config_header(instruction_sets: list[InstructionSet], why_no_cuda: str) -> str:
    entries = []
    for isa in reversed(instruction_sets):
        test = " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in isa.features)
        entries.append(f"X({isa.name}, {test or 'true'})")
    # For ASCII text, a JSON string is also a C++ one.
    literal = json.dumps(why_no_cuda.encode("ascii", "backslashreplace").decode())
    return f"#define TK_INSTRUCTION_SETS(X) {' '.join(entries)}\n#define TK_WHY_NO_CUDA {literal}\n"


def ninja_file(instruction_sets: list[InstructionSet], nvcc: str | None) -> str:
    def path(source: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(source))

    compiler = os.environ.get("CXX", "c++")
    common = "-std=c++20 -fPIC -fvisibility=hidden -fopenmp -O2 -ffp-contract=fast -fno-math-errno"
    extra = os.environ.get("CXXFLAGS", "")
    logged_nvcc = f"2>{NVCC_LOG} {shlex.quote(nvcc)}" if nvcc else ""
    # nvcc knows where its own static runtime lies.
    linker = f"{logged_nvcc} -forward-unknown-to-host-compiler" if nvcc else compiler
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
        lines += ["rule nvcc", f"  command = {logged_nvcc} {options} $flags -c $in -o $out"]
        lines += ["  depfile = $out.d"]
        source = CSRC / "cuda" / "decode_attention.cu"
        flags = " ".join(cuda_architecture_flags())
        compile_object("nvcc", "decode_attention_cuda.o", source, flags)
    for isa in instruction_sets:
        features = " ".join(f"-m{feature}" for feature in isa.features)
        flags = f"-DTK_ISA={isa.name} -DTK_LANES={isa.lanes} {features} {isa.flags}"
        for source in sorted((CSRC / "cpu").glob("*.cpp")):
            compile_object("cxx", f"{isa.name}/{source.stem}.o", source, flags)
    lines += [f"build _C.so: link {' '.join(objects)}", ""]
    return "\n".join(lines)


def run_ninja(folder: Path, nvcc: str | None, why_no_cuda: str = "") -> Path:
    instruction_sets = INSTRUCTION_SETS[platform.machine()]
    folder.mkdir(parents=True, exist_ok=True)
    header, text = folder / "config.h", config_header(instruction_sets, why_no_cuda)
    if not header.exists() or header.read_text() != text:
        header.write_text(text)
    (folder / "build.ninja").write_text(ninja_file(instruction_sets, nvcc))
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    subprocess.run([find_ninja(), "-C", str(folder), "-j", jobs], check=True)
    return folder / "_C.so"


def first_error(log: str) -> str:
    lines = log.strip().splitlines() or ["it gave no message"]
    error = next((line for line in lines if re.search("error|fatal", line)), lines[0])
    return " ".join(error.split())


def build(folder: Path) -> Path:
    """With the CUDA kernel if nvcc can build it; otherwise without it, and with the reason."""
    if os.environ.get("TK_CUDA") == "0":
        return run_ninja(folder, None, "TK_CUDA=0 was set")
    reason = "nvcc was not found"
    if nvcc := find_nvcc():
        log = folder / NVCC_LOG
        log.unlink(missing_ok=True)
        try:
            return run_ninja(folder, nvcc)
        except subprocess.CalledProcessError:
            # If the C++ compiler was at fault instead, the second build fails too.
            output = log.read_text(errors="replace") if log.exists() else ""
            print(output, file=sys.stderr)
            reason = f"{nvcc} failed: {first_error(output)}"
    if os.environ.get("TK_CUDA") == "1":
        raise SystemExit(f"TK_CUDA=1 asks for the CUDA kernel, but {reason}")
    return run_ninja(folder, None, reason)


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if platform.machine() not in INSTRUCTION_SETS:
            raise CompileError(
                f"there are no CPU kernels for {platform.system()} {platform.machine()}"
            )
        try:
            built = build(BUILD)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error
        # Python started in the clone imports the clone's package, so that gets a copy too.
        in_clone = CSRC.parent / self.get_ext_filename(extension.name)
        for target in (Path(self.get_ext_fullpath(extension.name)), in_clone):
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
