"""Runs the C++ and CUDA kernels in a child process, built for something the host is not.

`server.cpp` receives each call with a copy of its tensors' storages, and sends the storages back.
So the ordinary kernel tests cover these builds too.
"""

import fcntl
import functools
import os
import platform
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import transformer_kernels as tk
from transformer_kernels.backends import cpp, gpu
from transformer_kernels.backends.interface import Kernels

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CPU_SOURCES = sorted((ROOT / "csrc" / "cpu").glob("*.cpp"))
HOST = "-DTK_LANES=8 -mavx2 -mfma -mf16c" if platform.machine() == "x86_64" else "-DTK_LANES=4"
QUICK = "-O1 -fexpensive-optimizations -ffp-contract=fast"  # fuses multiply-adds, as -O2 does
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
# name: (compiler and flags, sources, what runs the program)
BUILDS = {
    "avx512-emulated": (
        f"c++ {QUICK} -mfma -mf16c -Wno-psabi -I{HERE}/avx512 "
        "-DTK_ISA=tested -DTK_LANES=16 -DTK_BF16_DOT",
        CPU_SOURCES,
        [],
    ),
    "neon-emulated": (
        f"aarch64-linux-gnu-g++ {QUICK} -static -DTK_ISA=tested -DTK_LANES=4",
        CPU_SOURCES,
        ["qemu-aarch64"],
    ),
    "sanitized": (f"c++ {QUICK} -DTK_ISA=tested {HOST} {SANITIZERS}", CPU_SOURCES, []),
    "cuda-emulated": (
        f"c++ -O1 -I{HERE}/cuda -fsanitize=undefined -fno-sanitize-recover=all",
        [ROOT / "csrc" / "cuda" / "decode_attention.cu"],
        [],
    ),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.int32, torch.int64]
DTYPES += [torch.uint8]
ERRORS = {1: tk.ArgumentError, 2: IndexError, 3: RuntimeError}


def _build(name):
    compiler, sources, _ = BUILDS[name]
    command = [*compiler.split(), "-std=c++20", "-fopenmp", f"-I{ROOT}/csrc"]
    sources = [*sources, HERE / "server.cpp"]
    folder = ROOT / "build" / name
    folder.mkdir(parents=True, exist_ok=True)
    program = folder / "server"

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        subprocess.run([*command, "-x", "c++", "-c", source, "-o", target], check=True)
        return target

    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test workers share one build
        inputs = [*(ROOT / "csrc").rglob("*.*"), *HERE.rglob("*.h"), *HERE.glob("*.*")]
        if not program.exists() or program.stat().st_mtime < max(p.stat().st_mtime for p in inputs):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = list(pool.map(compile_one, sources))
            subprocess.run([*command, *objects, "-o", program], check=True)
    return program


@functools.cache
def _server(name):
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    command = [*BUILDS[name][2], _build(name)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment, **pipes)


def _integers(*values):
    return struct.pack(f"<{len(values)}q", *values)


def _encode(value, storages):
    if isinstance(value, tuple):
        return b"".join(_encode(field, storages) for field in value)
    if isinstance(value, str):
        return _integers(len(value)) + value.encode()
    if isinstance(value, float):
        return struct.pack("<d", value)
    if not isinstance(value, torch.Tensor):
        return _integers(-1 if value is None else value)
    storage = value.untyped_storage()
    storages.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
    place = (list(storages).index(storage.data_ptr()), value.storage_offset())
    return _integers(value.dim(), DTYPES.index(value.dtype), *place, *value.shape, *value.stride())


def _call(name, kernel, *args):
    server, storages = _server(name), {}
    arguments = _encode((kernel, *args), storages)
    server.stdin.write(_integers(len(storages)))
    for storage in storages.values():
        server.stdin.write(_integers(storage.size) + storage.tobytes())
    server.stdin.write(arguments)
    server.stdin.flush()
    reply = server.stdout.read(16)
    if not reply:
        _server.cache_clear()
        raise AssertionError(f"the {name} build died in {kernel}: {server.stderr.read().decode()}")
    status, length = struct.unpack("<2q", reply)
    message = server.stdout.read(length).decode()
    for storage in storages.values():
        server.stdout.readinto(storage)
    if status:
        raise ERRORS[status](message)


def redirect(name, monkeypatch):
    """Sends the cpp back end's calls to the named build."""
    if name == "cuda-emulated":

        def decode(out, call):
            _call(name, "decode_attention", out, gpu.decode_partials(out, call), call)

        monkeypatch.setattr(cpp, "decode_attention", decode)
        return
    for kernel in (
        "product",
        "activated_product",
        *(kernel for kernel in vars(Kernels) if not kernel.startswith("_")),
    ):
        monkeypatch.setattr(cpp, kernel, functools.partial(_call, name, kernel))
