"""Reads a Hugging Face encoder-decoder from the hub, a folder or a checkpoint, and writes it."""

import contextlib
import io
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

from ..errors import ArgumentError, InputError
from .pretrained import PretrainedModel
from .pretrained_vocabulary import PretrainedVocabulary

_USUAL_LIMIT = 1024  # tokens, for a model that states none
_NO_LIMIT = 10**6  # a tokenizer with no limit states a huge one


@contextlib.contextmanager
def _reading(name: object) -> Iterator[None]:
    """Keeps transformers' progress bar off, and makes one line of its errors."""
    bars = transformers.utils.logging
    had_bars = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        kind = "" if Path(str(name)).is_dir() else "is no folder, and as a model's name it "
        raise InputError(f"{name}: {kind}cannot be loaded ({cause})") from None
    finally:
        if had_bars:
            bars.enable_progress_bar()


def read(
    source: Path | str, weights: Mapping[str, Tensor] | None = None
) -> tuple[PretrainedModel, PretrainedVocabulary]:
    """`source` is a folder or a name on the hub. No code that comes with a model is run."""
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if type(config) not in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING or not config.is_encoder_decoder:
        raise InputError(
            f"{source}: is a {config.model_type} model, not an encoder-decoder of text"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    family: Any = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
    network, report = family.from_pretrained(
        source if weights is None else None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        output_loading_info=True,
    )
    if weights is not None:
        network.generation_config = transformers.GenerationConfig.from_pretrained(source)
    # Transformers fills in what a folder lacks: random weights, and a tokenizer with no words.
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{source}: lacks {len(missing)} weights, such as {missing[0]}")
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{source}: has no tokenizer for its model; save one in the same folder")
    stated = tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else None
    limit = min(filter(None, (stated, _positions(config))), default=_USUAL_LIMIT)
    return PretrainedModel(network, limit), PretrainedVocabulary(tokenizer)


def load(name: Path | str) -> tuple[PretrainedModel, PretrainedVocabulary]:
    with _reading(name):
        return read(name)


def _positions(config: Any) -> int | None:
    """How many the model has embeddings for. Relative positions have no end."""
    return getattr(config, "max_position_embeddings", None)


def set_max_length(model: PretrainedModel, vocabulary: Any, length: int) -> None:
    if length > (most := _positions(model.network.config) or length):
        raise ArgumentError(f"max_length must be at most this model's {most}, not {length}")
    model.max_length = vocabulary.tokenizer.model_max_length = length


def weights_of(model: PretrainedModel) -> dict[str, Tensor]:
    """A tied weight has its first name alone."""
    tensors = model.network.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensors[name] for name in first_names.values()}


def small_files(model: PretrainedModel, vocabulary: Any) -> dict[str, bytes]:
    """All that `save_pretrained` would write for both, but for the weights."""
    with tempfile.TemporaryDirectory() as folder:
        vocabulary.tokenizer("")  # it would save the truncation of its last call
        vocabulary.tokenizer.save_pretrained(folder)
        model.network.config.save_pretrained(folder)
        # Its own `save_pretrained` refuses options that published models have.
        model.network.generation_config.to_json_file(Path(folder, "generation_config.json"))
        paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
        return {path.name: path.read_bytes() for path in paths}


def zipped(files: Mapping[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # with no date, so that saves repeat
    return content.getvalue()


def unzip(
    archive: bytes, weights: Mapping[str, Tensor], origin: Path
) -> tuple[PretrainedModel, PretrainedVocabulary]:
    with tempfile.TemporaryDirectory() as folder, _reading(origin):
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
        return read(folder, weights)
