"""An encoder's inference on a CPU, as a list of launches that serves any number of rows.

For a sentence or two, checking and routing each block takes longer than its kernels do. So the
launches are recorded once, on matrices with no rows. A run allocates a few buffers, which the
blocks then share, and calls the kernels.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from ..backends import load, products
from ..backends.torch_internals import dispatch_mode_count
from . import autocast, routing
from .block_attention import inference_call
from .blocks import attention_fits, fits
from .branches import AttentionBranch, FeedForwardBranch, Norm, Visibility
from .network import Network, project
from .step_ops import Prepared

_PLAIN = AttentionBranch((), (), 0, 0, Visibility.of())


class _Kernel(NamedTuple):
    name: str


class _Product(NamedTuple):
    depth: int
    columns: int


class _Buffer(NamedTuple):
    width: int
    number: int  # among those of its width


class _Recording:
    """Takes the place of `replay.Launches`."""

    def __init__(self) -> None:
        self.launches: list[tuple[Any, ...]] = []

    def add(self, kernel: str, *args: Any) -> None:
        self.launches.append((_Kernel(kernel), *args))

    def add_product(self, out: Tensor, left: Tensor, right: Tensor, *rest: Any) -> None:
        self.launches.append((_Product(*right.shape), out, left, right, *rest))


def is_suited(input: Tensor) -> bool:
    """Whether a call on this input would now run on the extension, in the input's own dtype."""
    return (
        type(input) is Tensor
        and input.is_cpu
        and input.dtype in routing.KERNEL_DTYPES
        and autocast.lowered_dtype(input) == input.dtype
        and not dispatch_mode_count()
        and routing.choose("residual_block", input) == "cpp"
    )


def can_record(network: Network, input: Tensor) -> bool:
    for branch, norm in network.blocks:
        if not (_is_plain(branch) and type(norm) is Norm):
            return False
        if not fits(branch, input, input, 0.0, norm, None, False):
            return False
    return network.obstacle(input) is None


def _is_plain(branch: Any) -> bool:
    """Whether it takes no view of a matrix, and no tensor but its own weights."""
    if type(branch) is AttentionBranch:
        options = _PLAIN._replace(scale=branch.scale)[5:]
        return branch.visibility.mask is None and branch[5:] == options
    if type(branch) is not FeedForwardBranch or branch.adapters or branch.dropout_p:
        return False
    return len(branch.weights[0]) == branch.weights[-1].size(1)


class Encoder:
    """It reads the weights where they lie, so it is right for as long as they stay there."""

    def __init__(self, network: Network, like: Tensor) -> None:
        self.dtype, self.width = like.dtype, like.size(-1)
        ops = Prepared(recording := _Recording())

        def attend(_: int, branch: AttentionBranch, input: Tensor) -> Tensor:
            projected = [project(ops, branch, i, input) for i in range(len(branch.weights) - 1)]
            out = input.new_empty(0, branch.weights[-1].size(1))
            recording.launches.append((branch, out, *projected))
            return out

        input = like.new_empty(0, self.width)
        out = network.run(ops, input, attend)
        buffers = _shared_buffers(recording.launches, input, out)
        # A launch picks its kernel and its arguments from one table, whose first entries each run
        # fills in: the input, the buffers, the kernels, and each attention's output and call.
        places: dict[Any, int] = {(_Buffer, buffers[id(input)]): 0}
        self._table: list[Any] = [None]
        self._attentions: list[tuple[int, AttentionBranch, Callable[..., Any]]] = []
        self._launches = []

        def place(value: Any) -> int:
            value = buffers.get(id(value), value)
            is_filled = type(value) in (_Kernel, _Product, _Buffer)
            key = (type(value), value) if is_filled else (None, id(value))
            if key not in places:
                places[key] = len(self._table)
                self._table.append(value)
            return places[key]

        for kernel, *args in recording.launches:
            indices = list(map(place, args))
            if type(kernel) is AttentionBranch:
                key = (kernel.heads, kernel.kv_heads, kernel.scale, *indices)
                if key not in places:
                    places[key] = len(self._table)
                    branch = kernel._replace(visibility=_PLAIN.visibility)
                    self._attentions.append((places[key], branch, itemgetter(*indices)))
                    self._table += None, None
                first = places[key]
                kernel = _Kernel("attention_forward")
                indices = [first, place(None), place(None), first + 1]
            self._launches.append((place(kernel), itemgetter(*indices)))
        self._out = place(out)
        self._filled: list[tuple[int, Any]] = [
            (i, x) for i, x in enumerate(self._table) if isinstance(x, tuple)
        ]

    def run(self, input: Tensor, seen: Visibility) -> Tensor | None:
        """`seen` has no dense mask. None if the input or its padding is unlike those recorded."""
        shape, table, kernels = input.shape, self._table.copy(), load("cpp")
        if input.dtype is not self.dtype or shape[-1] != self.width:
            return None
        rows = input.numel() // self.width
        table[0] = input.reshape(rows, self.width).contiguous()
        for index, entry in self._filled:
            if type(entry) is _Buffer:
                table[index] = input.new_empty(rows, entry.width)
            elif type(entry) is _Kernel:
                table[index] = getattr(kernels, entry.name)
            else:
                is_ours = products.extension_is_faster(rows, entry.depth, entry.columns, self.dtype)
                table[index] = (kernels if is_ours else products).activated_product
        for first, branch, matrices in self._attentions:
            branch = branch._replace(visibility=seen)
            if not attention_fits(branch, input, False):
                return None
            table[first : first + 2] = inference_call(branch, shape, matrices(table))
        for kernel, arguments in self._launches:
            table[kernel](*arguments(table))
        return table[self._out].view(shape)


def _shared_buffers(
    launches: list[tuple[Any, ...]], input: Tensor, out: Tensor
) -> dict[int, _Buffer]:
    """By the id of each recorded matrix. A buffer serves again after its matrix's last use."""
    uses = [{id(x): x for x in args if type(x) is Tensor and not x.numel()} for args in launches]
    last_use = {key: index for index, used in enumerate(uses) for key in used}
    last_use[id(input)] = last_use[id(out)] = len(launches)
    buffers = {id(input): _Buffer(input.size(1), 0)}
    busy = set(buffers.values())
    for index, used in enumerate(uses):
        for key, matrix in used.items():
            if key not in buffers:
                choices = (_Buffer(matrix.size(1), number) for number in range(len(busy) + 1))
                buffers[key] = next(buffer for buffer in choices if buffer not in busy)
                busy.add(buffers[key])
        busy -= {buffers[key] for key in used if last_use[key] == index}
    return buffers
