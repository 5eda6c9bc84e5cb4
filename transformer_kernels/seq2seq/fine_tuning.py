"""The settings of a run that starts from a trained model."""

from typing import Any

import torch

from ..errors import ArgumentError
from .checkpoint import Bundle
from .pretrained import PretrainedModel
from .settings import ARCHITECTURE, Settings

_OURS: dict[str, Any] = {
    "epochs": 10.0,
    "learning_rate": 0.001,
    "warmup_steps": 20,
    "dropout_epochs": 0.0,
}
_PRETRAINED = _OURS | {
    "epochs": 3.0,
    "dropout": 0.1,
    "label_smoothing": 0.0,
    "weight_decay": 0.0,
    "average": 1,  # each checkpoint in the mean costs a copy of the weights, in memory and on disk
}
# Adam moves a weight by about the learning rate, whatever the weight's size. T5's weights are
# several times BART's, and so is the rate that suits them.
_RATE_FOR_UNIT_WEIGHTS = 0.001


def prepare(bundle: Bundle, given: dict[str, Any]) -> Settings:
    """Readies the model for new data. What is not `given` has a default that suits fine-tuning."""
    model, vocabulary = bundle.model, bundle.vocabulary
    fixed = {*ARCHITECTURE, "vocabulary_size"}
    if not isinstance(model, PretrainedModel):
        fixed.add("max_length")
    if names := sorted(fixed & given.keys()):
        raise ArgumentError(f"{names[0]} is that of the model to start from, and cannot be set")
    if not isinstance(model, PretrainedModel):
        own = {name: model.options[name] for name in (*ARCHITECTURE, "max_length")}
        return Settings(**_OURS | own | given)
    from .pretrained_files import set_max_length

    rate = float(f"{_RATE_FOR_UNIT_WEIGHTS * _weight_size(model):.1g}")
    defaults: dict[str, Any] = _PRETRAINED | {"learning_rate": rate, "max_length": model.max_length}
    settings = Settings(**defaults | given)
    set_max_length(model, vocabulary, settings.max_length)
    model.forget_task()
    return settings


def _weight_size(model: PretrainedModel) -> float:
    """The median, over its matrices, of their root mean square."""
    matrices = [weight.detach() for weight in model.parameters() if weight.dim() == 2]
    return torch.stack([m.norm() / m.numel() ** 0.5 for m in matrices]).median().item()
