"""The private names of torch that we depend on. Each has a test in `test_torch_internals.py`.

Those that run on every call are bound directly, which saves a Python frame.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

assert_async = torch._assert_async
autocast_disabled = torch._C._DisableAutocast
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
copy_each = torch._foreach_copy_
current_function_mode = torch.overrides._get_current_function_mode
dispatch_disabled = torch._C._DisableTorchDispatch
dispatch_mode_count = torch._C._len_torch_dispatch_stack
fused_encoder_layer: Callable[..., Tensor] = torch._transformer_encoder_layer_fwd
forbid_data_pointer = torch._C._set_throw_on_mutable_data_ptr
function_mode_count = torch._C._len_torch_function_stack
has_storage = torch._C._has_storage
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
is_zero_tensor = Tensor._is_zerotensor
legacy_reduction = torch.nn._reduction.legacy_get_string
map_only = _pytree.tree_map_only
pop_function_mode = torch._C._pop_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
subclass_functions_disabled = torch._C.DisableTorchFunctionSubclass
wrapper_subclass = Tensor._make_wrapper_subclass

REPLICATE = "_replicate_for_data_parallel"
_NO_CHILDREN: dict[str, Any] = {"_modules": {}}


def mode_obstacle() -> str | None:
    """Why no fused kernel can run now, be it ours or torch's, if so."""
    # Under torch 2.11, `is_exporting()` is True in all compiled code.
    if torch.compiler._is_exporting_flag or torch._C._get_tracing_state():
        return "the model is being exported"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd is active"
    return None


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def writes_to_an_argument(op: Any) -> bool:
    return op._schema.is_mutable


def constant_under_compile(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its 3 µs of torch.func handling."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def autocast_handles(op: str, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key)


def saved_tensor_hooks() -> Any:
    """The innermost pair of pack and unpack hooks, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether torch's CPU products have hardware for this 16-bit dtype."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def name_backward(function: type[torch.autograd.Function]) -> None:
    """After renaming `function`, rename its node in the autograd graph."""
    function._backward_cls.__name__ = f"{function.__name__}Backward"  # type: ignore[attr-defined]


def is_exporting() -> bool:
    """Under torch 2.11, `torch.compiler.is_exporting()` is True in all compiled code."""
    return torch.compiler._is_exporting_flag


@constant_under_compile
def is_in_subgraph() -> bool:
    """Whether Dynamo is tracing the body of a checkpoint or of `torch.cond`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.is_root_tracer()


@constant_under_compile
def may_break_graph() -> bool:
    """While compiling: whether Dynamo would run a part eagerly, and not raise an error."""
    from torch._dynamo.symbolic_convert import InstructionTranslator, tls
    from torch._dynamo.utils import _get_error_on_graph_break

    if is_exporting() or getattr(tls, "current_tx", None) is None or is_in_subgraph():
        return False
    return not (InstructionTranslator.current_tx().one_graph or _get_error_on_graph_break())


def call_after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_under_fsdp(module: torch.nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """Those that calling it would run."""
    forward = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return [*forward, *module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def registries_of(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """Where it keeps its children, its parameters, and the hooks that calling it would run."""
    hooks = module._forward_pre_hooks, module._forward_hooks
    hooks += module._backward_pre_hooks, module._backward_hooks  # type: ignore[assignment]
    return [module._modules, module._parameters, *hooks]


def without_hooks(modules: Sequence[Any]) -> list[Any]:
    """Each, or None in its place if calling it would run a hook. One call serves a whole layer."""
    if has_global_hooks():
        return [None] * len(modules)
    found = []
    for module in modules:
        is_hooked = not isinstance(module, torch.nn.Module) or (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
        )
        found.append(None if is_hooked else module)
    return found


def original_class(module: torch.nn.Module) -> type:
    """Its class, or the one that it had before `fully_shard`."""
    cls = type(module)
    is_sharded = cls.__bases__[0].__name__ == "FSDPModule"
    return cls.__bases__[1] if is_sharded else cls


def plain_descendants(root: torch.nn.Module, slots: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """The root and the module in each slot, and the indices of those that need a closer look.

    A slot is the parent's index, a name, a class, that one's `forward`, and a count of children.
    A module is plain if it has the last three and no hook. One call serves a whole layer.
    """
    modules, children, unusual = [root], [root._modules], []
    for parent, name, cls, forward, count in slots:
        module = children[parent].get(name)
        state = _NO_CHILDREN if module is None else module.__dict__
        if (
            type(module) is not cls
            or cls.forward is not forward
            or len(state["_modules"]) != count
            or state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
        ):
            unusual.append(len(modules))
        modules.append(module)
        children.append(state["_modules"])
    return modules, unusual


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """By name. Unlike `named_children`, it has a child under each of its names."""
    return module._modules


def parameters_of(*modules: Any, names: tuple[str, str] = ("weight", "bias")) -> list[Any]:
    """Two parameters of each, without `Module.__getattr__`, which takes a microsecond a name."""
    first, second = names
    found = []
    for module in modules:
        parameters = module._parameters
        if first in parameters and second in parameters:
            found.append((parameters[first], parameters[second]))
        else:  # pruned, say, or sharded
            found.append((getattr(module, first), getattr(module, second, None)))
    return found


def replicate(module: torch.nn.Module) -> torch.nn.Module:
    """The replica that the module's class makes for `DataParallel`."""
    return getattr(type(module), REPLICATE)(module)
