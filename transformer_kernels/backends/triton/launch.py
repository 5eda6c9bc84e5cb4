"""The one way in which kernels are launched. Nothing here or in a launcher waits for the GPU.

Triton's public path binds, classifies and hashes every argument of every launch, which takes longer
than most of our kernels run. `Kernel` takes that path once for each binary, and afterwards hands
addresses straight to the binary's own launcher. So that the lookup is cheap, and lengths never
cause a compilation, every kernel orders its parameters in the same way:

1. pointers, either one by one or as one named tuple;
2. optionally `strides`, a tuple of integers or of such tuples, on which Triton specialises;
3. scalars annotated with a type, such as `tl.int32`, on which it does not;
4. constants.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

Pointer: TypeAlias = tl.tensor

TESTED_VERSIONS = ("3.6", "3.7", "3.8", "3.9")
"""The Tritons on which the direct launch is known to equal the public one."""

_ALIGNMENT = 16  # Triton specialises on addresses and integers that are multiples of this
_launches_directly = triton.__version__.rsplit(".", 1)[0] in TESTED_VERSIONS
_runtime = triton.knobs.runtime


def kernel(function: Callable[..., None], name: str | None = None) -> Any:
    """`triton.jit` for a function that `Kernel` launches. Profilers show `name`, if given."""
    scalars = [key for key, kind in function.__annotations__.items() if isinstance(kind, tl.dtype)]
    # Seeds are elements of a longer tensor, so every other one is not aligned.
    return triton.jit(
        function,
        do_not_specialize=scalars,
        do_not_specialize_on_alignment=["seed_ptr"],
        repr=None if name is None else lambda _: name,
    )


def _integer_class(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({''.join(map(_integer_class, value))})"
    if value is None or value == 1:
        return str(value)
    return "abcd"[2 * (-(2**31) <= value < 2**31) + (value % _ALIGNMENT == 0)]


_stride_class = functools.lru_cache(maxsize=4096)(_integer_class)


class Kernel:
    """A kernel with its constants and options fixed, and the binaries that it has needed so far."""

    def __init__(self, function: Any, *, asserts: bool = False, **constants: Any) -> None:
        """`constants` may include Triton's options. `asserts` turns on `tl.device_assert`."""
        self.function, self.constants = function, constants
        self.options = {
            **constants,
            "debug": asserts,
            "sanitize_overflow": False,  # debugging would trap the dropout hash, which wraps
            "enable_fp_fusion": True,  # Triton 3.9 warns that this will stop being the default
        }
        self._binaries: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def launch(self, programs: int, tensors: Any, strides: Any, *scalars: float) -> None:
        """Run on the device of the first tensor, and on its current stream.

        Grids have one dimension, because the other two stop at 65,535.
        """
        device = tensors[0].get_device()
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        key: tuple[Any, ...] = (
            device,
            strides and _stride_class(strides),
            math.gcd(_ALIGNMENT, *addresses) == _ALIGNMENT
            or tuple([address % _ALIGNMENT == 0 for address in addresses]),
            *[None if tensor is None else tensor.dtype for tensor in tensors],
        )
        rest = (strides, *scalars) if strides else scalars
        pointers: Any = addresses if type(tensors) is tuple else (tuple(addresses),)
        if binary := self._binaries.get(key):
            run, handles, constants, current_device, current_stream = binary
            # A hook is a chain of calls, unless a program has assigned a function or None to it.
            on_enter, on_exit = _runtime.launch_enter_hook, _runtime.launch_exit_hook
            has_hooks = getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit)
            if current_device() == device and not has_hooks:
                run(programs, 1, 1, current_stream(device), *handles, *pointers, *rest, *constants)
                return
        self._launch_publicly(key, programs, tensors, rest)

    def _launch_publicly(
        self, key: tuple[Any, ...], programs: int, tensors: Any, rest: tuple[Any, ...]
    ) -> None:
        pointers = tensors if type(tensors) is tuple else (tensors,)
        try:
            with torch.cuda.device_of(tensors[0]):
                binary = self.function.run(
                    *pointers, *rest, grid=(programs,), warmup=False, **self.options
                )
        except triton.OutOfResources:
            # Tiles are measured on a few calls, and one with a wider mask needs more for a stage.
            if self.options.get("num_stages", 1) == 1:
                raise
            self.options["num_stages"] -= 1
            return self._launch_publicly(key, programs, tensors, rest)
        if _launches_directly and binary is not None:  # the interpreter has no binary
            driver = triton.runtime.driver.active
            names = self.function.arg_names[len(pointers) + len(rest) :]
            self._binaries[key] = (
                binary.run,
                (binary.function, binary.packed_metadata, None, None, None),  # no hooks
                tuple(self.constants[name] for name in names),
                driver.get_current_device,
                driver.get_current_stream,
            )


# Triton's own versions of these two are JIT functions, which take microseconds to call.
def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def broadcast_strides(tensor: Tensor | None) -> tuple[int, ...] | None:
    """Of all dimensions but the last, and zero where the size is 1."""
    if tensor is None:
        return None
    pairs = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return tuple([0 if size == 1 else stride for size, stride in pairs])
