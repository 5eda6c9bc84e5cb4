"""Everything that `train` can be told. Each field is also a flag of the `train` command."""

from dataclasses import dataclass, field, fields
from typing import Any

from ..errors import ArgumentError

ARCHITECTURE = ("d_model", "nhead", "num_layers", "dim_feedforward", "activation")


def _option(
    default: Any, help: str, least: float = 0, most: float = float("inf"), **more: Any
) -> Any:
    return field(default=default, metadata={"help": help, "range": (least, most), **more})


@dataclass(frozen=True)
class Settings:
    """The defaults suit tens of thousands of sentences on a few CPU cores."""

    minutes: float = _option(0.0, "train for this long, instead of for a number of epochs")
    epochs: float = _option(30.0, "passes over the data", 1e-6)
    vocabulary_size: int = _option(5000, "tokens, shared by source and target", 259, 2**22)
    d_model: int = _option(128, "width of the model", 2, 2**16)
    nhead: int = _option(4, "attention heads", 1)
    num_layers: int = _option(3, "layers in the encoder, and again in the decoder", 1, 1000)
    dim_feedforward: int = _option(384, "width of the feed-forward blocks", 1, 2**20)
    activation: str = _option("relu", "of the feed-forward blocks", choices=("relu", "gelu"))
    max_length: int = _option(1024, "the most tokens in a source or a target", 2, 2**20)
    truncate: bool = _option(False, "cut longer texts instead of refusing them")
    batch_tokens: int = _option(2400, "source and target tokens in a step, for each process", 1)
    learning_rate: float = _option(0.003, "at its peak; it then falls evenly to zero")
    warmup_steps: int = _option(200, "steps over which the learning rate rises", 1)
    weight_decay: float = _option(0.05, "AdamW's, on matrices")
    label_smoothing: float = _option(0.1, "share of the loss spread over all tokens", 0, 1)
    dropout: float = _option(0.2, "of the embeddings and residual branches, once risen", 0, 1)
    dropout_epochs: float = _option(12.0, "dropout rises from zero over this many epochs")
    word_dropout: float = _option(0.0, "chance that a source word is left out", 0, 1)
    word_replacement: float = _option(0.0, "chance that a source word becomes a random one", 0, 1)
    curriculum_epochs: int = _option(
        0, "epochs that run from short pairs to long, less so each time"
    )
    checkpoint_steps: int = _option(500, "steps between validating and saving", 1)
    average: int = _option(4, "checkpoints whose mean is kept, if it validates better", 1)
    precision: str = _option(
        "auto", "auto is bf16 where the hardware gains by it", choices=("auto", "fp32", "bf16")
    )
    seed: int = _option(0, "of the weights, the batches and the dropout", 0, 2**32)

    def __post_init__(self) -> None:
        for option in fields(self):
            value, (least, most) = getattr(self, option.name), option.metadata["range"]
            if "choices" in option.metadata:
                if value not in (choices := option.metadata["choices"]):
                    raise ArgumentError(f"{option.name} must be one of {choices}, not {value!r}")
            elif not least <= value <= most:
                raise ArgumentError(f"{option.name} must be from {least} to {most}, not {value}")
