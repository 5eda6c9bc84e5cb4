"""Ways to choose a benchmark's cases and inputs."""

from pathlib import Path
from typing import Any

import pytest

from transformer_kernels.bench.inputs import made_up_sentences


def heading(text: str) -> pytest.MarkDecorator:
    """What the cases stand under in the table. It may name a parameter, in braces."""
    return pytest.mark.heading(text)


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


def sentences(path: Path | None, count: int) -> tuple[list[str], str]:
    """The first lines of a file, or made-up ones; and which it was."""
    if path:
        return path.read_text(encoding="utf-8-sig").splitlines()[:count], path.name
    return made_up_sentences(count), "made-up text"
