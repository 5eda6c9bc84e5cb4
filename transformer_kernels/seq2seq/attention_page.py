"""Attention maps as one web page, which needs no network and no other file."""

import base64
import hashlib
import json
import unicodedata
import zlib
from collections import Counter
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import ArgumentError, InputError
from .analysis import AttentionMap, chosen, printable
from .checkpoint import write_whole

MOST_WEIGHTS = 150_000_000  # three maps of 12 layers, 16 heads and 510 tokens
_STEPS = 1000  # a weight is stored as the page shows it, in tenths of a percent


def write_page(
    maps: Mapping[str, AttentionMap],
    path: Path | str,
    kind: str = "cross",
    layer: int | None = None,
    head: int | None = None,
) -> None:
    """The page holds every map, and opens at `kind`, `layer` and `head`, counted from 1.

    By default it opens at the first layer, and the mean of its heads.
    """
    if kind not in maps:
        raise ArgumentError(f"kind must be one of {tuple(maps)}, not {kind!r}")
    chosen("layer", layer, maps[kind].weights.size(0))
    chosen("head", head, maps[kind].weights.size(1))
    count = sum(each.weights.numel() for each in maps.values())
    if count > MOST_WEIGHTS:
        raise InputError(
            f"these maps have {count:,} weights, and a page holds {MOST_WEIGHTS:,}; "
            "shorten the text, or draw one layer and head as an image"
        )
    data = {
        "first": {"kind": kind, "layer": (layer or 1) - 1, "head": head or 0},
        "steps": _STEPS,
        "maps": {name: _described(name, each) for name, each in maps.items()},
    }
    files = resources.files(__package__) / "page"
    html, style, script = (
        (files / f"attention.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    page = Template(html).substitute(
        style=style,
        script=script,
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
        data=json.dumps(data).replace("<", "\\u003c"),  # only "<" can end or confuse the element
    )
    write_whole(Path(path), page.encode())


def _digest(source: str) -> str:
    """How a content security policy names the one style or script that it allows."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _described(name: str, found: AttentionMap) -> dict[str, Any]:
    counts = (len(found.query_tokens), len(found.key_tokens))
    if found.weights.shape[2:] != counts or not found.weights.numel():
        raise ArgumentError(
            f"the {name} map has weights of shape {tuple(found.weights.shape)}, "
            "for {} queries and {} keys".format(*counts)
        )
    layers = []
    for heads in found.weights.detach():
        heads = heads.float().cpu()
        mean = heads.mean(0)
        if not mean.isfinite().all():
            raise InputError(f"the {name} map has weights that are not finite")
        layers.append([_packed(weights) for weights in (mean, *heads)])
    return {"queries": _text(found.query_tokens), "keys": _text(found.key_tokens), "layers": layers}


def _text(tokens: list[str]) -> dict[str, Any]:
    directions = Counter(map(unicodedata.bidirectional, "".join(tokens)))
    is_rtl = directions["R"] + directions["AL"] > directions["L"]
    return {"tokens": list(map(printable, tokens)), "direction": "rtl" if is_rtl else "ltr"}


def _packed(weights: Tensor) -> str:
    """All low bytes and then all high bytes, deflated. Most weights round to 0 and come in runs."""
    steps = (weights * _STEPS).round().numpy().astype("<u2").reshape(-1, 1)
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    packed = deflate.compress(steps.view(np.uint8).T.tobytes()) + deflate.flush()
    return base64.b64encode(packed).decode()
