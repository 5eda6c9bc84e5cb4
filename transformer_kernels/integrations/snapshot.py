"""Tells, in a few calls that loop in C, whether anything about some modules has changed."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from ..backends.torch_internals import registries_of
from ..ops.int8_weight import Int8Weight

_FORWARD, _DTYPE = attrgetter("forward"), attrgetter("dtype")


class Snapshot:
    """Of their classes, attributes, children and hooks, and of where their parameters lie.

    The parameters' values are not part of it.
    """

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.modules = [module for root in roots for module in root.modules()]
        self.types = list(map(type, self.modules))
        self.classes = list(set(self.types))
        self.forwards = list(map(_FORWARD, self.classes))
        parameters = [weight for root in roots for weight in root.parameters()]
        dicts = [d for module in self.modules for d in (vars(module), *registries_of(module))]
        dicts += [vars(weight) for weight in parameters if type(weight) is Int8Weight]
        self.empty = [each for each in dicts if not each]
        self.views = [each.values() for each in dicts if each]  # these follow their dicts
        self.values: list[Any] = list(chain.from_iterable(self.views))
        self.floats = [weight for weight in parameters if type(weight) is not Int8Weight]
        self.aliases = [weight.detach() for weight in self.floats]
        self.dtypes = list(map(_DTYPE, self.floats))

    def is_current(self) -> bool:
        values = list(chain.from_iterable(self.views))
        return (
            not any(self.empty)
            and len(values) == len(self.values)
            and all(map(is_, values, self.values))
            and list(map(type, self.modules)) == self.types
            and list(map(_FORWARD, self.classes)) == self.forwards
            and list(map(_DTYPE, self.floats)) == self.dtypes
            and all(map(Tensor.is_set_to, self.floats, self.aliases))
        )
