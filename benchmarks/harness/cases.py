"""Ways to choose a benchmark's cases and inputs."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

F32, BF16 = torch.float32, torch.bfloat16
_WORDS = (
    "a the man woman dog child red small two people on in with street ball water runs sits holds"
)


def sizes(names: str, quick: list[Any], full: list[Any]) -> pytest.MarkDecorator:
    """Parametrizes a benchmark; the `full` cases run only with --full."""

    def case(values: Any, *marks: Any) -> Any:
        values = values if "," in names else (values,)
        label = (
            "-".join(map(str, values))
            .replace("torch.", "")
            .replace(", ", "x")
            .translate({40: None, 41: None})
        )
        return pytest.param(*values, marks=marks, id=label)

    return pytest.mark.parametrize(
        names, [*map(case, quick), *(case(v, pytest.mark.full) for v in full)]
    )


def main_dtype(device: torch.device) -> torch.dtype:
    return BF16 if device.type == "cuda" else F32


def arrays(*tensors: Tensor) -> list[np.ndarray[Any, Any]]:
    """For the NumPy reference, which has no 16-bit arithmetic to speak of."""
    return [(t.float() if t.is_floating_point() else t).detach().cpu().numpy() for t in tensors]


def sentences(path: Path | None, count: int) -> tuple[list[str], str]:
    """The first lines of a file, or made-up ones as long as image captions; and which it was."""
    if path:
        return path.read_text(encoding="utf-8-sig").splitlines()[:count], path.name
    draw, words = random.Random(0), _WORDS.split()
    lengths = [max(3, round(draw.lognormvariate(2.5, 0.3))) for _ in range(count)]
    return [" ".join(draw.choices(words, k=length)) for length in lengths], "made-up text"


def padding_mask(lengths: Tensor, length: int) -> Tensor:
    return torch.arange(length, device=lengths.device) >= lengths[:, None]
