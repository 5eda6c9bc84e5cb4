"""A model's folder: `checkpoint.json`, and the files that it lists with their SHA-256.

Each file is named after its content, and `checkpoint.json` is replaced last, in one rename. So a
save that stops at any point leaves the previous checkpoint whole. Nothing is pickled.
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
from typing import Any

import safetensors.torch
from tokenizers import Tokenizer
from torch import Tensor

from ..errors import InputError
from .lengths import TargetLengths
from .model import Seq2SeqTransformer
from .vocabulary import Vocabulary

FORMAT_VERSION = 1
INDEX = "checkpoint.json"
_LOCK = "training.lock"
_SUFFIXES = {"weights": "safetensors", "tokenizer": "json", "training": "safetensors"}
_OUR_FILE = re.compile(rf"({'|'.join(_SUFFIXES)})-[0-9a-f]{{16}}\.(safetensors|json)(\.partial)?")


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


def _write(path: Path, content: bytes) -> None:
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


def _serialized(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({k: t.detach().cpu().contiguous() for k, t in tensors.items()})


def save(
    folder: Path,
    model: Seq2SeqTransformer,
    vocabulary: Vocabulary,
    target_lengths: TargetLengths,
    training: tuple[Mapping[str, Any], Mapping[str, Tensor]] | None = None,
) -> None:
    """`training` is what resuming needs: some JSON, and some tensors."""
    contents = {
        "weights": _serialized(dict(model.named_parameters())),
        "tokenizer": vocabulary.tokenizer.to_str().encode(),
    }
    if training:
        contents["training"] = _serialized(training[1])
    digests = {kind: hashlib.sha256(content).hexdigest() for kind, content in contents.items()}
    index = {"format_version": FORMAT_VERSION, "model": model.options, "sha256": digests}
    index["target_lengths"] = target_lengths._asdict()
    index["training"] = training[0] if training else None
    folder.mkdir(parents=True, exist_ok=True)
    files = {_file_name(kind, digests[kind]): content for kind, content in contents.items()}
    for name, content in files.items():
        _write(folder / name, content)
    _write(folder / INDEX, json.dumps(index, indent=1).encode())
    for path in folder.iterdir():
        if _OUR_FILE.fullmatch(path.name) and path.name not in files:
            path.unlink()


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
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path}: damaged ({type(error).__name__}: {error})") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{self.path}: format version {version} needs a newer release")

    def _read(self, kind: str) -> bytes:
        digest = self.digests.get(kind)
        if not isinstance(digest, str) or not re.fullmatch("[0-9a-f]{64}", digest):
            raise InputError(f"{self.path}: lists no {kind} file")
        path = self.folder / _file_name(kind, digest)
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != digest:
            raise InputError(f"{path}: damaged (its checksum is not the one in {INDEX})")
        return content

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
