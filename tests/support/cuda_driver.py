"""Runs Triton's real launcher with no GPU, on `native/libcuda.cpp`, and records each launch.

As the real driver does, it learns the sizes of a kernel's parameters from the binary alone.
It needs a process of its own, without TRITON_INTERPRET.
"""

import contextlib
import ctypes
import hashlib
import re
import struct
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.nvidia import driver as nvidia


class Launch(NamedTuple):
    handle: int
    binary: str  # a digest of the cubin
    loaded_on: int
    device: int
    stream: int
    shape: tuple[int, ...]  # grid, block, shared memory and the number of attributes
    arguments: tuple[bytes, ...]


def _read_elf(address):
    header = struct.unpack("<32x2Q6x4H2x", ctypes.string_at(address, 64))
    programs_at, sections_at, program_size, programs, section_size, sections = header
    end = max(programs_at + programs * program_size, sections_at + sections * section_size)
    return ctypes.string_at(address, end)


class StandIn:
    """Becomes Triton's driver. `device` and `stream` take the place of torch's current ones."""

    def __init__(self, folder):
        self.folder, self.device, self.stream = folder, 0, 0
        self.binaries, self.launches = [], []
        library, source = folder / "libcuda.so.1", Path(__file__).parent / "native" / "libcuda.cpp"
        command = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library]
        subprocess.run([*command, f"-I{nvidia.include_dirs[0]}"], check=True)
        self.library = ctypes.CDLL(library)  # the loader now answers with it for that name
        launch_type = CFUNCTYPE(None, c_size_t, POINTER(c_uint), c_size_t, POINTER(c_void_p))
        self.callbacks = {
            "on_load": CFUNCTYPE(c_size_t, c_void_p)(self._load),
            "on_launch": launch_type(self._launch),
        }
        for name, callback in self.callbacks.items():
            c_void_p.in_dll(self.library, name).value = ctypes.cast(callback, c_void_p).value

        triton.knobs.nvidia.libcuda_path = str(folder)
        triton.knobs.cache.dir = str(folder / "cache")
        driver = nvidia.CudaDriver()
        driver.get_device_capability = lambda device: (9, 0)
        driver.get_current_device = lambda: self.device
        driver.get_current_stream = lambda device: 1000 * (device + 1) + self.stream
        triton.runtime.driver.set_active(driver)
        torch.cuda.device_of = lambda tensor: self.on_device(tensor.get_device())

    @contextlib.contextmanager
    def on_device(self, device):
        before, self.device = self.device, device
        try:
            yield
        finally:
            self.device = before

    def _load(self, address):
        image, path = _read_elf(address), self.folder / "loaded.cubin"
        path.write_bytes(image)
        command = [triton.knobs.nvidia.cuobjdump.path, "-elf", path]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        found = re.findall(r"Ordinal\s*: (0x\w+)\s+Offset\s*: 0x\w+\s+Size\s*: (0x\w+)", text)
        sizes = sorted((int(ordinal, 16), int(size, 16)) for ordinal, size in found)
        self.binaries.append((hashlib.sha256(image).hexdigest(), self.device, sizes))
        return len(self.binaries)

    def _launch(self, handle, shape, stream, parameters):
        digest, loaded_on, sizes = self.binaries[handle - 1]
        arguments = tuple(ctypes.string_at(parameters[index], size) for index, size in sizes)
        launch = Launch(handle, digest, loaded_on, self.device, stream, tuple(shape[:8]), arguments)
        self.launches.append(launch)
