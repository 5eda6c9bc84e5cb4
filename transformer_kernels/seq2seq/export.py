"""A checkpoint as a folder that ONNX Runtime and a tokenizer can translate with, on their own."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tokenizers import Regex, Tokenizer, normalizers, processors

from ..errors import InputError
from . import checkpoint, onnx_graphs
from .interrupts import deferred_signals
from .lengths import MARGIN
from .model import Seq2SeqTransformer
from .vocabulary import EOS_ID, PAD_ID, SPECIAL_TOKENS, Vocabulary

FORMAT_VERSION = 1
INDEX = "export.json"
FILES = ("encoder.onnx", "decoder.onnx", "tokenizer.json", INDEX)
_MODEL_FILES = (checkpoint.INDEX, "*.safetensors", "pytorch_model*.bin")
_ONLY_OURS = (
    "export takes only this package's own models, as train writes them. "
    "For a Hugging Face model, use Optimum's `optimum-cli export onnx`"
)


def export_onnx(model: Path | str, output: Path | str, *, overwrite: bool = False) -> list[Path]:
    """Writes the checkpoint in the folder `model` to the folder `output`, and returns the files.

    `overwrite` replaces the files of an earlier export. No other file in `output` is touched.
    """
    source, folder = Path(model), Path(output)
    if not checkpoint.exists(source):
        raise InputError(f"{source}: has no {checkpoint.INDEX}; {_ONLY_OURS}")
    saved = checkpoint.Checkpoint(source)
    if saved.is_pretrained:
        raise InputError(f"{source}: holds a fine-tuned Hugging Face model; {_ONLY_OURS}")
    _check_output(folder, overwrite)
    network = saved.model()
    # What `str.split` splits at. Each language's `\s` is a little different.
    spaces = "".join(filter(str.isspace, map(chr, range(sys.maxunicode + 1))))
    contents = (
        onnx_graphs.encoder(network).SerializeToString(),
        onnx_graphs.decoder_step(network).SerializeToString(),
        _standalone_tokenizer(saved.vocabulary(), spaces).to_str().encode(),
        _index(network, saved, spaces).encode(),
    )
    with deferred_signals():
        _write_together(folder, dict(zip(FILES, contents, strict=True)))
    return [folder / name for name in FILES]


def _check_output(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, and the export needs a folder")
    if any(any(folder.glob(pattern)) for pattern in _MODEL_FILES):
        raise InputError(f"{folder}: holds a model; give the export a folder of its own")
    for path in (folder / name for name in FILES):
        if path.is_dir():
            raise InputError(f"{path}: is a folder, and the export has a file of that name")
        if os.path.lexists(path) and not overwrite:
            raise InputError(f"{path}: exists; pass --overwrite to replace it")


def _standalone_tokenizer(vocabulary: Vocabulary, spaces: str) -> Tokenizer:
    """Does by itself what `Vocabulary` does around ours: it cleans, ends and pads each text."""
    # A file cannot say that "</s>" in a user's text is only text, except by not listing it.
    layout = json.loads(vocabulary.tokenizer.to_str()) | {"added_tokens": []}
    tokenizer, end = Tokenizer.from_str(json.dumps(layout)), SPECIAL_TOKENS[EOS_ID]
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(Regex(f"[{spaces}]+"), " "), normalizers.Strip()]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", special_tokens=[(end, EOS_ID)]
    )
    tokenizer.enable_padding(pad_id=PAD_ID, pad_token=SPECIAL_TOKENS[PAD_ID])
    return tokenizer


def _index(model: Seq2SeqTransformer, saved: checkpoint.Checkpoint, spaces: str) -> str:
    heads, most, lengths = model.options["nhead"], model.max_length, saved.target_lengths
    fields = {
        "format_version": FORMAT_VERSION,
        "pad_id": model.pad_id,
        "bos_id": model.bos_id,
        "eos_id": model.eos_id,
        "layers": len(model.decoder.layers),
        "heads": heads,
        "head_size": model.d_model // heads,
        "prefix": saved.prefix,
        "cleaning": {"unicode_form": "NFC", "spaces": spaces},
        "max_length": most,
        "max_new_tokens": [
            min(max(2 * tokens + MARGIN, lengths.limit(tokens)), most) for tokens in range(most + 1)
        ],
    }
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _write_together(folder: Path, files: Mapping[str, bytes]) -> None:
    """Nothing is replaced until every file is on the disk, and a failure leaves no new folder.

    The index goes first and comes back last, so a folder that has one never mixes two exports.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
            for name, content in files.items():
                with Path(staging, name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            (folder / INDEX).unlink(missing_ok=True)
            for name in files:
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None
    finally:
        for path in made:
            with contextlib.suppress(OSError):  # it goes only if it is empty
                path.rmdir()
