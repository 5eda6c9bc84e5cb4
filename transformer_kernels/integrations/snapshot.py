"""Tells, in a few calls that loop in C, whether anything about some modules has changed."""

from collections.abc import Sequence
from operator import attrgetter, is_

from torch import Tensor, nn

from ..backends.torch_internals import registries_of
from ..ops.int8_weight import Int8Weight

_FORWARD, _DTYPE = attrgetter("forward"), attrgetter("dtype")
# What every module has, and no call reads.
_UNREAD = [name for name in vars(nn.Module()) if "state_dict" in name or "buffers" in name]


class Snapshot:
    """Of their classes, attributes, children and hooks, and of where their parameters lie.

    The parameters' values are not part of it.
    """

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.modules = [module for root in roots for module in root.modules()]
        self.types = list(map(type, self.modules))
        self.classes = list(set(self.types))
        self.forwards = list(map(_FORWARD, self.classes))
        self.dicts = [d for module in self.modules for d in (vars(module), *registries_of(module))]
        parameters = [weight for root in roots for weight in root.parameters()]
        self.dicts += [vars(weight) for weight in parameters if type(weight) is Int8Weight]
        self.sizes = list(map(len, self.dicts))
        entries = [(d, k, v) for d in self.dicts for k, v in d.items() if k not in _UNREAD]
        self.holders, self.keys, self.values = zip(*entries, strict=True)
        self.floats = [weight for weight in parameters if type(weight) is not Int8Weight]
        self.aliases = [weight.detach() for weight in self.floats]
        self.dtypes = list(map(_DTYPE, self.floats))

    def is_current(self) -> bool:
        return (
            list(map(len, self.dicts)) == self.sizes
            and all(map(is_, map(dict.get, self.holders, self.keys), self.values))
            and list(map(type, self.modules)) == self.types
            and list(map(_FORWARD, self.classes)) == self.forwards
            and list(map(_DTYPE, self.floats)) == self.dtypes
            and all(map(Tensor.is_set_to, self.floats, self.aliases))
        )
