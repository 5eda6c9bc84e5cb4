"""Opens a model from a checkpoint, a Hugging Face folder or a name on the hub."""

import re
from pathlib import Path

from ..errors import InputError
from . import checkpoint
from .checkpoint import Bundle
from .lengths import TargetLengths

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def load(name: Path | str) -> Bundle:
    path = Path(name)
    is_hub_name = not path.exists() and isinstance(name, str) and _HUB_NAME.fullmatch(name)
    if checkpoint.exists(path):
        return checkpoint.Checkpoint(path).bundle()
    if not (is_hub_name or (path / "config.json").exists()):
        raise InputError(f"{name}: holds no model (it has no {checkpoint.INDEX} or config.json)")
    from . import pretrained_files  # transformers takes seconds to import

    return Bundle(*pretrained_files.load(name), TargetLengths(), None)
