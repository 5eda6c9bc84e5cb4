"""A model's folder: `checkpoint.json`, and the files that it lists with their SHA-256.

Each file is named after its content, and `checkpoint.json` is replaced last, in one rename. So a
save that stops at any point leaves the previous checkpoint whole. Nothing is pickled.

A fine-tuned Hugging Face model is also copied out under the names that transformers reads.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from tokenizers import Tokenizer
from torch import Tensor

from ..errors import InputError
from .lengths import TargetLengths
from .model import Seq2SeqTransformer
from .pretrained import PretrainedModel
from .pretrained_vocabulary import PretrainedVocabulary
from .vocabulary import Vocabulary

FORMAT_VERSION, PRETRAINED_FORMAT_VERSION = 1, 2
INDEX = "checkpoint.json"
_LOCK = "training.lock"
_COPIED_WEIGHTS = "model.safetensors"
_SUFFIXES = {
    "weights": "safetensors",
    "tokenizer": "json",
    "pretrained": "zip",
    "training": "safetensors",
}
_OUR_FILE = re.compile(
    rf"({'|'.join(_SUFFIXES)})-[0-9a-f]{{16}}\.(safetensors|json|zip)(\.partial)?"
)

Model = Seq2SeqTransformer | PretrainedModel
AnyVocabulary = Vocabulary | PretrainedVocabulary


class Bundle(NamedTuple):
    """A model, and what it needs to work on text."""

    model: Model
    vocabulary: AnyVocabulary
    target_lengths: TargetLengths
    prefix: str | None  # goes before each source; "" if the model learnt without one


def exists(folder: Path) -> bool:
    return (folder / INDEX).exists()


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Makes the folder, and shows that it takes files. The lock ends with its process."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{folder}: cannot be written to ({error.strerror})") from None
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that has just ended may have removed the file that we opened.
            is_ours = os.path.samestat(os.fstat(lock.fileno()), (folder / _LOCK).stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise InputError(f"{folder}: another run is training into it")
        try:
            yield
        finally:
            (folder / _LOCK).unlink(missing_ok=True)
            if is_new:
                with contextlib.suppress(OSError):  # it goes only if nothing was saved
                    folder.rmdir()


def _file_name(kind: str, digest: str) -> str:
    return f"{kind}-{digest[:16]}.{_SUFFIXES[kind]}"


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    partial.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)  # so that a power cut cannot keep a later rename and lose this one
    os.close(folder)


def _serialized(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, metadata)


def _parts(
    model: Any, vocabulary: Any
) -> tuple[dict[str, Any], dict[str, bytes], dict[str, bytes]]:
    """What the index says of the model, its files by kind, and those for transformers by name."""
    if isinstance(model, Seq2SeqTransformer):
        weights = _serialized(dict(model.named_parameters()))
        contents = {"weights": weights, "tokenizer": vocabulary.tokenizer.to_str().encode()}
        return {"format_version": FORMAT_VERSION, "model": model.options}, contents, {}
    from . import pretrained_files

    weights = _serialized(pretrained_files.weights_of(model), {"format": "pt"})
    small = pretrained_files.small_files(model, vocabulary)
    contents = {"weights": weights, "pretrained": pretrained_files.zipped(small)}
    copies = {_COPIED_WEIGHTS: weights} | small
    index = {"format_version": PRETRAINED_FORMAT_VERSION, "model": {}, "copies": sorted(copies)}
    return index, contents, copies


def _copies_in(folder: Path) -> list[str]:
    try:
        return Checkpoint(folder).copies
    except InputError:
        return []


def check_names_are_free(folder: Path, bundle: Bundle) -> None:
    """The copies for transformers must replace no file that is not an earlier copy."""
    if isinstance(bundle.model, PretrainedModel):
        from .pretrained_files import small_files

        names = {_COPIED_WEIGHTS, *small_files(bundle.model, bundle.vocabulary)}
        for name in sorted(names.difference(_copies_in(folder))):
            if (folder / name).exists():
                raise InputError(f"{folder / name}: would be replaced; train into another folder")


def save(
    folder: Path,
    bundle: Bundle,
    training: tuple[Mapping[str, Any], Mapping[str, Tensor]] | None = None,
) -> None:
    """`training` is what resuming needs: some JSON, and some tensors."""
    index, contents, copies = _parts(bundle.model, bundle.vocabulary)
    if training:
        contents["training"] = _serialized(training[1])
    digests = {kind: hashlib.sha256(content).hexdigest() for kind, content in contents.items()}
    index |= {"sha256": digests, "target_lengths": bundle.target_lengths._asdict()}
    index["prefix"] = bundle.prefix or ""
    index["training"] = training[0] if training else None
    folder.mkdir(parents=True, exist_ok=True)
    files = {_file_name(kind, digests[kind]): content for kind, content in contents.items()}
    for name, content in files.items():
        write_whole(folder / name, content)
    outdated = set(_copies_in(folder)) - copies.keys()
    write_whole(folder / INDEX, json.dumps(index, indent=1).encode())
    for path in folder.iterdir():
        if path.name in outdated or (_OUR_FILE.fullmatch(path.name) and path.name not in files):
            path.unlink()
    for name, content in copies.items():
        write_whole(folder / name, content)


class Checkpoint:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.path = self.folder / INDEX
        if not self.path.is_file():
            raise InputError(f"{folder}: holds no model ({INDEX} is missing)")
        try:
            index = json.loads(self.path.read_bytes())
            version, self.digests = index["format_version"], dict(index["sha256"])
            self.options, self.training = index["model"], index["training"]
            lengths = TargetLengths(**index.get("target_lengths", {}))
            self.target_lengths = TargetLengths(float(lengths.ratio), int(lengths.longest))
            self.prefix, self.copies = str(index.get("prefix", "")), list(index.get("copies", []))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path}: damaged ({type(error).__name__}: {error})") from None
        if version not in (FORMAT_VERSION, PRETRAINED_FORMAT_VERSION):
            raise InputError(f"{self.path}: format version {version} needs a newer release")
        self.is_pretrained = version == PRETRAINED_FORMAT_VERSION

    def _read(self, kind: str) -> bytes:
        digest = self.digests.get(kind)
        if not isinstance(digest, str) or not re.fullmatch("[0-9a-f]{64}", digest):
            raise InputError(f"{self.path}: lists no {kind} file")
        path = self.folder / _file_name(kind, digest)
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != digest:
            raise InputError(f"{path}: damaged (its checksum is not the one in {INDEX})")
        return content

    def bundle(self) -> Bundle:
        if not self.is_pretrained:
            return Bundle(self.model(), self.vocabulary(), self.target_lengths, self.prefix)
        from . import pretrained_files

        weights = safetensors.torch.load(self._read("weights"))
        parts = pretrained_files.unzip(self._read("pretrained"), weights, self.folder)
        return Bundle(*parts, self.target_lengths, self.prefix)

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(Tokenizer.from_buffer(self._read("tokenizer")))

    def model(self) -> Seq2SeqTransformer:
        weights = safetensors.torch.load(self._read("weights"))
        try:
            model = Seq2SeqTransformer(**self.options)
            shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{self.path}: damaged ({str(error).splitlines()[0]})") from None
        if shapes != {name: tensor.shape for name, tensor in weights.items()}:
            raise InputError(f"{self.path}: damaged (its model options do not fit the weights)")
        model.load_state_dict(weights, strict=False)  # a tied weight is stored under one name
        return model

    def training_tensors(self) -> dict[str, Tensor]:
        return safetensors.torch.load(self._read("training"))
