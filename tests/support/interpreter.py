"""Mends what Triton's interpreter gets wrong, so that the kernels need no workarounds."""

import contextlib
import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def _from_bfloat16(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    widened = (handle.data.astype(np.uint32) << 16).view(np.float32)
    return interpreter.TensorHandle(widened, tl.float32)


@contextlib.contextmanager
def mended(monkeypatch):
    builder = interpreter.InterpreterBuilder
    cast, dot, patch_tensor = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor
    splat = builder.create_splat

    def rounding_cast(self, source, target):  # it truncates to bf16, where a GPU rounds
        source = _from_bfloat16(source)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        rounded = torch.from_numpy(np.array(source.data, dtype=np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(self, left, right, *rest):  # it multiplies bf16's bits as integers
        return dot(self, _from_bfloat16(left), _from_bfloat16(right), *rest)

    def indexable(tensor, scope):  # 3.6 relies on a conversion that NumPy 2.4 removed
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def typed_splat(self, kind, value):  # a scalar comparison keeps the type of its operands
        is_flag = value.data.dtype == bool
        return splat(
            self, kind, interpreter.TensorHandle(value.data, tl.int1) if is_flag else value
        )

    def real_assert(self, condition, message):  # its own can never fail
        if not condition.data.all():
            raise RuntimeError(message)

    _patch_the_language_once_a_launch(monkeypatch)
    monkeypatch.setattr(builder, "cast_impl", rounding_cast)
    monkeypatch.setattr(builder, "create_dot", widening_dot)
    monkeypatch.setattr("transformer_kernels.backends.triton.dot.MULTIPLIES_BFLOAT16", True)
    monkeypatch.setattr(builder, "create_splat", typed_splat)
    monkeypatch.setattr(builder, "create_assert", real_assert)
    monkeypatch.setattr(builder, "get_bf16", _bfloat16_constant, raising=False)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", indexable)
    instance = interpreter.interpreter_builder
    options = dataclasses.replace(instance.options, debug=True, sanitize_overflow=False)
    monkeypatch.setattr(instance, "options", options)
    with np.errstate(all="ignore"):  # lanes past an edge may overflow, and are never stored
        yield


def _patch_the_language_once_a_launch(monkeypatch):
    """It does so again for each call of a helper, which is half of a test's time."""
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)


def _bfloat16_constant(self, value):
    bits = np.array([value], np.float32).view(np.uint32) >> 16
    return interpreter.TensorHandle(bits.astype(np.uint16), tl.bfloat16)
