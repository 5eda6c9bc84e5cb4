"""A trained model with its vocabulary: text in, text out."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ArgumentError, InputError
from ..integrations.quantize import quantize
from . import loading
from .batches import Ids, padded, split_by_tokens
from .checkpoint import AnyVocabulary, Model
from .lengths import MARGIN, TargetLengths
from .pretrained import PretrainedModel
from .search import MOST_BEAMS, check_length_penalty
from .text import Line, as_lines
from .vocabulary import with_prefix

logger = logging.getLogger("transformer_kernels")

_BEAMS = 5
_BATCH_TOKENS = 2000  # at up to _BEAMS beams; each further beam needs its own cache
# The least room for an output, by its source's tokens.
_ROOM: dict[str, Callable[[int], int]] = {
    "translate": lambda tokens: 2 * tokens + MARGIN,
    "summarize": lambda tokens: 64,
}


class Hypothesis(NamedTuple):
    text: str
    score: float  # log_probability / tokens ** length_penalty, by which beams are ranked
    log_probability: float  # natural, and summed over the tokens
    tokens: int  # with the one that ends the text


def choose_device(name: str | None) -> torch.device:
    """The GPU if there is one, unless a device is named."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ArgumentError(
            f"device {name!r} cannot be used: {str(error).splitlines()[0]}"
        ) from None


def _lines(texts: Iterable[str | Line], name: str, label: str = "line") -> list[Line]:
    if isinstance(texts, str):
        raise TypeError(f"{name} must be a list of strings, not one string")
    lines = as_lines(texts, label)
    for text, origin in lines:
        if not isinstance(text, str):
            raise TypeError(f"{name} must be strings, but {origin} is {type(text).__name__}")
    return lines


@functools.cache
def _advise_a_prefix(known: tuple[str, ...]) -> None:
    logger.warning("this model reads its task from --prefix: %s", " or ".join(map(repr, known)))


class Translator:
    def __init__(
        self,
        model: Model,
        vocabulary: AnyVocabulary,
        target_lengths: TargetLengths | None = None,
        prefix: str | None = None,
    ) -> None:
        self.model, self.vocabulary = model.eval(), vocabulary
        self.target_lengths = target_lengths or TargetLengths()
        self.prefix = prefix

    @classmethod
    def load(
        cls,
        folder: Path | str,
        device: str | None = None,
        *,
        int8: bool = False,
        prefix: str | None = None,
    ) -> "Translator":
        """`folder` is one that `train` wrote, or a Hugging Face encoder-decoder's folder or name.

        `int8` rounds the weights of the linear layers with `quantize`. `prefix` goes before each
        source, in place of the one that the model was trained with.
        """
        place, found = choose_device(device), loading.load(folder)
        model = quantize(found.model.to(place)) if int8 else found.model.to(place)
        prefix = found.prefix if prefix is None else prefix
        return cls(model, found.vocabulary, found.target_lengths, prefix)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def padded(self, sequences: Sequence[Ids]) -> Tensor:
        return padded(sequences, self.device, self.model.pad_id)

    def prefix_for(self, task: str) -> str | None:
        """A pretrained model that was given none may list those that it knows."""
        if self.prefix is not None or not isinstance(self.model, PretrainedModel):
            return self.prefix
        listed = self.model.task_prefixes()
        if task == "summarize" and "summarization" in listed:
            return listed["summarization"]
        if listed:
            _advise_a_prefix(tuple(listed.values()))
        return None

    def _room(self, task: str, source_tokens: int) -> int:
        room = max(_ROOM[task](source_tokens), self.target_lengths.limit(source_tokens))
        if task == "summarize" and isinstance(self.model, PretrainedModel):
            room = max(room, self.model.summary_room())
        return min(room, self.model.max_length)

    def _usual_beams(self) -> int:
        stated = self.model.usual_beams() if isinstance(self.model, PretrainedModel) else 1
        return stated if stated > 1 else _BEAMS

    def translate(self, texts: Iterable[str | Line], **options: Any) -> list[str]:
        """One line out for each in; a blank one stays blank.

        `options` are `truncate`, `prefixes` and those of `generate`. `prefixes` is how the outputs
        start: one string for all, or one for each text. The default is five beams, and room for
        twice the source's tokens plus sixteen, or for more if the training data needed it. An
        output that reaches its limit is named in a logged warning.
        """
        return [found[0] for found in self._generate(texts, "translate", 1, **options)]

    def summarize(self, texts: Iterable[str | Line], **options: Any) -> list[str]:
        """As `translate`, but with room for 64 tokens, or more if the training data needed it."""
        return [found[0] for found in self._generate(texts, "summarize", 1, **options)]

    def n_best(
        self, texts: Iterable[str | Line], n: int, task: str = "translate", **options: Any
    ) -> list[list[Hypothesis]]:
        """For each text, up to `n` different outputs, or `n` samples; the highest score first.

        `task` is "translate" or "summarize", and `options` are theirs. The scores are those of
        `score`: a search may spell a text in other tokens than the vocabulary does, so each
        output is scored again. A blank text has one output, which is blank.
        """
        if task not in _ROOM:
            raise ArgumentError(f"task must be one of {tuple(_ROOM)}, not {task!r}")
        if not 1 <= n <= MOST_BEAMS:
            raise ArgumentError(f"an n-best list holds from 1 to {MOST_BEAMS} outputs, not {n}")
        beams = options.get("num_beams", n)
        if beams < n and not options.get("do_sample"):
            raise ArgumentError(f"the {n} best outputs need at least {n} beams, not {beams}")
        lines = _lines(texts, "texts")
        found = self._generate(lines, task, n, **options)
        sources = [line for line, outputs in zip(lines, found, strict=True) for _ in outputs]
        targets = [text for outputs in found for text in outputs]
        # The sources have passed, and an output that was cut may be at the model's limit.
        penalty = options.get("length_penalty", 1.0)
        scored = iter(self.score(sources, targets, penalty, truncate=True, task=task))
        return [
            sorted((next(scored) for _ in outputs), key=lambda each: -each.score)
            for outputs in found
        ]

    def score(
        self,
        sources: Iterable[str | Line],
        targets: Iterable[str | Line],
        length_penalty: float = 1.0,
        truncate: bool = False,
        task: str = "translate",
    ) -> list[Hypothesis]:
        """How likely the model finds each target, given its source. Blank ones are scored too."""
        check_length_penalty(length_penalty)
        sides = _lines(sources, "sources", "source"), _lines(targets, "targets", "target")
        if len(sides[0]) != len(sides[1]):
            raise InputError("there are {} sources, but {} targets".format(*map(len, sides)))
        limit = (self.model.max_length, truncate)
        given = self.vocabulary.encode(with_prefix(self.prefix_for(task), sides[0]), *limit)
        wanted = self.vocabulary.encode(sides[1], *limit, as_targets=True)
        costs = [max(map(len, pair)) for pair in zip(given, wanted, strict=True)]
        totals: list[float] = []
        for batch in split_by_tokens(range(len(costs)), costs, _BATCH_TOKENS):
            source = self.padded([given[i] for i in batch])
            target = self.padded([[self.model.bos_id, *wanted[i]] for i in batch])
            with torch.inference_mode():
                totals += self.model.log_probabilities(source, target).sum(1).tolist()
        return [
            Hypothesis(
                self.vocabulary.decode(ids), total / len(ids) ** length_penalty, total, len(ids)
            )
            for ids, total in zip(wanted, totals, strict=True)
        ]

    def _encode_prefixes(
        self, prefixes: str | Iterable[str | Line], count: int, truncate: bool
    ) -> list[list[int]]:
        is_shared = isinstance(prefixes, str)
        given = [Line(prefixes, "the prefix")] if isinstance(prefixes, str) else prefixes
        lines = _lines(given, "prefixes", "prefix")
        if not is_shared and len(lines) != count:
            raise InputError(f"there are {count} texts, but {len(lines)} prefixes")
        encoded = self.vocabulary.encode(lines, self.model.max_length, truncate, as_targets=True)
        starts = [[] if x.is_blank else ids[:-1] for x, ids in zip(lines, encoded, strict=True)]
        return starts * (count if is_shared else 1)

    def _generate(
        self,
        texts: Iterable[str | Line],
        task: str,
        count: int,
        /,
        truncate: bool = False,
        prefixes: str | Iterable[str | Line] | None = None,
        **options: Any,
    ) -> list[list[str]]:
        """Up to `count` outputs for each text, in the search's order."""
        lines, most = _lines(texts, "texts"), self.model.max_length
        sources = self.vocabulary.encode(with_prefix(self.prefix_for(task), lines), most, truncate)
        starts = self._encode_prefixes("" if prefixes is None else prefixes, len(lines), truncate)
        lengths = [len(ids) for ids in sources]
        given = options.pop("max_new_tokens", None)
        limits = [self._room(task, n) if given is None else given for n in lengths]
        samples = options.get("do_sample", False)
        beams = options.setdefault("num_beams", 1 if samples else max(self._usual_beams(), count))
        # Two beams may spell one text, so those past `count` stand by.
        rows = count if samples or count == 1 else beams
        order = sorted((i for i, x in enumerate(lines) if not x.is_blank), key=lengths.__getitem__)
        costs = [
            max(16, n, (len(start) + limit - MARGIN) // 2)
            for n, start, limit in zip(lengths, starts, limits, strict=True)
        ]
        results, cut = [[""] for _ in sources], []
        most_tokens = _BATCH_TOKENS * _BEAMS // max(beams, rows, _BEAMS)
        for batch in split_by_tokens(order, costs, most_tokens):
            generated = self.model.generate(
                self.padded([sources[i] for i in batch]),
                torch.tensor([limits[i] for i in batch]) if given is None else given,
                prefix_ids=self.padded([starts[i] for i in batch]),
                num_return_sequences=rows,
                **options,
            )
            for index, outputs in zip(batch, generated.unflatten(0, (-1, rows)), strict=True):
                results[index], is_cut = self._texts(outputs.tolist(), count, samples)
                if is_cut:
                    cut.append(index)
        for index in sorted(cut):
            limit = min(len(starts[index]) + limits[index], most)
            remedy = "; --max-new-tokens raises it" if limit < most else ""
            logger.warning(
                "%s: %s output was cut at the limit of %d tokens%s",
                *(lines[index].origin, "the" if count == 1 else "an", limit, remedy),
            )
        return results

    def _texts(self, outputs: list[list[int]], count: int, repeats: bool) -> tuple[list[str], bool]:
        """The first `count` texts, and whether one of them was cut."""
        texts: list[str] = []
        is_cut = False
        for ids in outputs:
            text = self.vocabulary.decode(ids)
            is_unfilled = bool(texts) and ids[0] == self.model.pad_id
            if len(texts) < count and not is_unfilled and (repeats or text not in texts):
                texts.append(text)
                is_cut |= self.model.eos_id not in ids
        return texts, is_cut
