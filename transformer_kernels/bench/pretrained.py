"""The cases of `transformer-kernels bench --model`. This module needs transformers."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..errors import ArgumentError, InputError
from .comparison import Comparison, Trial
from .timing import Record

_IGNORED_LABEL = -100
_USUAL_LONGEST = 512
_RESERVED_POSITIONS = 2  # RoBERTa's start after its padding token's


@dataclasses.dataclass
class Pretrained:
    name: str
    model: Any
    tokenizer: Any

    @classmethod
    def load(cls, name: str, device: torch.device, dtype: torch.dtype | None) -> "Pretrained":
        """With the head that it was saved with, and unless told otherwise in the saved dtype."""
        _check_place(name)
        options: Any = {"trust_remote_code": False}
        try:
            config = transformers.AutoConfig.from_pretrained(name, **options)
            saved = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
            model = (saved or transformers.AutoModel).from_pretrained(name, dtype=dtype or "auto")
            reads_text = model.main_input_name == "input_ids"
            tokenizer = reads_text and transformers.AutoTokenizer.from_pretrained(name, **options)
        except MemoryError:
            raise
        except Exception as error:  # transformers, its hub and safetensors each have their own
            cause = " ".join(str(error).split())[:300]
            place = "" if Path(name).exists() else " from the hub, and is no folder here"
            raise InputError(f"{name} cannot be loaded{place}: {cause}") from None
        if not reads_text:
            raise InputError(f"{name} does not read text; give tk.compare its inputs in Python")
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1:
            raise InputError(f"{name} has no tokenizer; save one there with save_pretrained")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        if getattr(model.config, "pad_token_id", 0) is None:
            model.config.pad_token_id = tokenizer.pad_token_id
        return cls(name, model.to(device), tokenizer)

    def longest_input(self, work: str, new_tokens: int, asked: int | None) -> int:
        """The tokens that a line is cut to. Raises if the model cannot do the work."""
        if work == "generation" and not self.model.can_generate():
            kind = type(self.model).__name__
            raise ArgumentError(f"{self.name} cannot generate: it is a {kind}")
        positions = getattr(self.model.config, "max_position_embeddings", None) or 2**31
        room = self.tokenizer.model_max_length
        room = room if room <= positions else positions - _RESERVED_POSITIONS
        if work == "generation" and new_tokens >= min(room, positions):
            raise ArgumentError(f"--new-tokens must be under {room} for {self.name}")
        if work == "generation" and not self.model.config.is_encoder_decoder:
            room -= new_tokens
        if asked and asked > room:
            raise ArgumentError(f"--max-length can be at most {room} for {work} with {self.name}")
        return asked or min(room, _USUAL_LONGEST)

    def measure(
        self, work: str, lines: Sequence[str], longest: int, new_tokens: int, skip_padding: bool
    ) -> tuple[Comparison, Record]:
        """`lines` are one batch."""
        is_decoder = self.model.can_generate() and not self.model.config.is_encoder_decoder
        side = "left" if work == "generation" and is_decoder else "right"
        options = {"padding": True, "padding_side": side, "truncation": True, "max_length": longest}
        batch = dict(
            self.tokenizer(list(lines), return_tensors="pt", **options).to(self.model.device)
        )
        batch.pop("token_type_ids", None)
        mask, target = batch["attention_mask"], self.model
        case = f"{len(mask)} x {mask.size(1)} tokens, {1 - mask.float().mean():.0%} padding"
        if work == "generation":
            target, case = self.model.generate, f"{case}, {new_tokens} new"
            # A fixed number of greedy tokens, so that both contenders do the same work.
            batch |= {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "num_beams": 1}
            batch |= {"do_sample": False, "pad_token_id": self.tokenizer.pad_token_id}
        else:
            batch |= self._targets(work, batch["input_ids"], mask)
        trial = Trial(target, (), batch, work == "training", None, skip_padding)
        comparison, record = trial.run(case, f"{Path(self.name).resolve().name}, {work}")
        return comparison, record | {"comparison": comparison.as_dict()}

    def _targets(self, work: str, ids: Tensor, mask: Tensor) -> dict[str, Any]:
        """A language model's target is the text itself. Other heads train without one."""
        found: dict[str, Any] = {"use_cache": False} if self.model.can_generate() else {}
        if self.model.config.is_encoder_decoder and (work == "inference" or not found):
            return found | {"decoder_input_ids": ids, "decoder_attention_mask": mask}
        if work == "training" and self.model.get_output_embeddings() is not None:
            found["labels"] = ids.masked_fill(mask == 0, _IGNORED_LABEL)
        return found


def _check_place(name: str) -> None:
    """What looks like a path is not looked for on the hub."""
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file; give the folder that holds the model's config.json")
    if path.is_dir() and not (path / "config.json").exists():
        raise InputError(f"{name} has no config.json, so it is not a Hugging Face model's folder")
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(f"{name}: no such folder")
