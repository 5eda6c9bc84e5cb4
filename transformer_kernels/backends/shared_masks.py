"""Lets the calls of one pass through a stack, and their backward passes, prepare a mask once.

What a back end works out is kept on a view that is made for that pass alone. The caller's tensor
holds nothing, so refilling it for the next pass, or for a graph's replay, leaves nothing stale.
"""

from typing import Any

from torch import Tensor


def share(mask: Tensor) -> Tensor:
    view: Any = mask.view_as(mask)
    view.prepared = {}
    return view


def prepared(mask: Tensor) -> dict[str, Any]:
    """Where a back end keeps its work. For a mask that is not shared, that lasts for no time."""
    return getattr(mask, "prepared", {})
