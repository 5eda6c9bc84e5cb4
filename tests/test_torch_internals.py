"""Each private name of torch's still means what we take it to mean."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from transformer_kernels.backends import torch_internals as internals


def seen_in_backward(probe, **options):
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda grad: seen.append(probe()))
    (leaf * 2).backward(**options)
    return seen[0]


def test_assert_async():
    internals.assert_async(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="our words"):
        internals.assert_async(torch.tensor(False), "our words")


def test_autocast():
    assert not internals.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert internals.is_any_autocast_enabled()
        with internals.autocast_disabled():
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    assert internals.autocast_handles("softmax.int", "cuda")
    assert not internals.autocast_handles("relu", "cuda")


def test_the_state_of_a_backward_pass():
    assert seen_in_backward(internals.backward_keeps_graph, retain_graph=True)
    assert not seen_in_backward(internals.backward_keeps_graph)
    assert seen_in_backward(internals.is_in_backward)
    assert not internals.is_in_backward()


def test_dispatch_modes():
    assert (internals.dispatch_mode_count(), internals.dispatch_modes()) == (0, [])
    with FlopCounterMode(display=False):
        assert internals.dispatch_mode_count() == len(internals.dispatch_modes()) == 1


def test_a_dispatch_mode_sees_which_operators_write():
    writes = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            writes.append(internals.writes_to_an_argument(op))
            return op(*args, **kwargs or {})

    ones = torch.ones(2)
    with Mode():
        ones.neg().neg_()
    assert writes == [False, True]


def test_tensors_without_memory():
    ones = torch.ones(2)
    assert internals.has_storage(ones)
    assert not internals.has_storage(ones.to_sparse())
    assert internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert not internals.is_zero_tensor(ones)


def test_legacy_reduction():
    with pytest.warns(UserWarning, match="size_average"):
        assert internals.legacy_reduction(False, True) == "sum"


@pytest.mark.filterwarnings("ignore")
def test_mode_obstacles():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + len(internals.mode_obstacle() or "")

    zero = torch.zeros(1)
    assert Probe()(zero) == 0
    assert torch.compile(Probe(), backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(Probe(), (zero,)).module()(zero) > 0
    assert torch.jit.trace(Probe(), zero, check_trace=False)(zero) > 0
    assert torch.vmap(Probe())(zero) > 0
    with forward_ad.dual_level():
        assert Probe()(zero) > 0


def test_a_constant_function_is_not_traced():
    untraceable = internals.constant_under_compile(lambda: torch._dynamo.graph_break() or 3)
    compiled = torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)
    assert compiled(torch.ones(())) == 3


def test_a_renamed_function_applied_directly():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert not internals.is_forward_grad_enabled()
            return 2 * x

    Double.__name__ = "Twice"
    internals.name_backward(Double)
    out = internals.direct_apply(Double)(torch.ones((), requires_grad=True))
    assert (out.item(), out.grad_fn.name()) == (2, "TwiceBackward")
    assert internals.is_forward_grad_enabled()


def test_saved_tensor_hooks():
    assert internals.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert tuple(internals.saved_tensor_hooks()) == (abs, repr)


def test_cpu_multiplies():
    for dtype in (torch.bfloat16, torch.float16):
        assert isinstance(internals.cpu_multiplies(dtype), bool)


def test_copy_each_casts():
    copies = [torch.empty(2, dtype=torch.bfloat16), torch.empty(3, 2, dtype=torch.bfloat16)]
    internals.copy_each(copies, [torch.ones(2), torch.full((3, 2), 2.0)])
    assert [copy.sum() for copy in copies] == [2, 12]


def test_function_modes():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert internals.current_function_mode() is mode
        count = internals.function_mode_count()
        internals.pop_function_mode()
        assert internals.function_mode_count() == count - 1
        internals.push_function_mode(mode)
        assert internals.current_function_mode() is mode


def test_exporting_and_subgraphs():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + internals.is_exporting()

    def probe(x):
        return x + internals.is_in_subgraph()

    def both(x):
        return probe(x), torch.utils.checkpoint.checkpoint(probe, x, use_reentrant=False)

    zero = torch.zeros(())
    assert torch.export.export(Probe(), (zero,)).module()(zero) == 1
    assert torch.compile(Probe(), backend="eager", fullgraph=True)(zero) == 0
    assert torch.compile(both, backend="eager", fullgraph=True)(zero) == (0, 1)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(kind):
    hooked, plain = torch.nn.ReLU(), torch.nn.ReLU()
    getattr(hooked, f"register_{kind}_hook")(print)
    assert internals.without_hooks([hooked, plain, None]) == [None, plain, None]
    if kind.startswith("forward"):  # a global backward hook leaves a flag set for good
        with getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(print):
            assert internals.without_hooks([plain]) == [None]


def test_a_modules_parts():
    linear, norm = torch.nn.Linear(2, 2), torch.nn.RMSNorm(2)
    assert internals.children_of(torch.nn.Sequential(linear, linear)) == {"0": linear, "1": linear}
    found = internals.parameters_of(linear, norm)
    assert found == [(linear.weight, linear.bias), (norm.weight, None)]
    assert internals.replicate(linear).in_features == 2


def test_call_after_backward():
    order = []
    seen_in_backward(
        lambda: (internals.call_after_backward(lambda: order.append(2)), order.append(1))
    )
    assert order == [1, 2]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_may_break_graph(fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: x + internals.may_break_graph(), backend="eager", fullgraph=fullgraph
    )
    assert compiled(torch.zeros(())) == (not fullgraph)


def test_a_wrapper_subclass():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "function"

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return internals.map_only(Wrapper, lambda _: torch.ones(1), args)[0]

    wrapper = internals.wrapper_subclass(Wrapper, (2, 3))
    assert wrapper.sum() == "function"
    with internals.subclass_functions_disabled():
        assert wrapper.sum() == 1
        with internals.dispatch_disabled():
            assert wrapper.t_().shape == (3, 2)
