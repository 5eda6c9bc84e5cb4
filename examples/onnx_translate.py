"""Translates with an exported model, using only ONNX Runtime and tokenizers.

transformer-kernels export en-fr --output en-fr-onnx
python examples/onnx_translate.py en-fr-onnx "A dog runs on the beach." "Two men are talking."
"""

import json
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer


class OnnxTranslator:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "export.json").read_bytes())
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.encoder = InferenceSession(folder / "encoder.onnx")
        self.decoder = InferenceSession(folder / "decoder.onnx")

    def generate(self, source_ids: np.ndarray) -> list[list[int]]:
        """Greedy search, for a padded batch. An output ends with `eos_id` unless it was cut."""
        config, batch = self.config, len(source_ids)
        if source_ids.shape[1] > config["max_length"]:
            raise ValueError(f"a text is longer than the limit of {config['max_length']} tokens")
        limits = np.take(config["max_new_tokens"], (source_ids != config["pad_id"]).sum(1))
        state = run(self.encoder, {"source_ids": source_ids})
        caches = [f"{part}_{n}" for n in range(config["layers"]) for part in ("key", "value")]
        empty = np.zeros((batch, config["heads"], 0, config["head_size"]), np.float32)
        state |= {f"past_{name}": empty for name in caches}
        state["token_ids"] = np.full(batch, config["bos_id"], np.int32)
        outputs: list[list[int]] = [[] for _ in range(batch)]
        rows = np.arange(batch)
        while rows.size:
            step = run(self.decoder, state)
            step["logits"][:, [config["pad_id"], config["bos_id"]]] = -np.inf
            tokens = state["token_ids"] = step["logits"].argmax(1).astype(np.int32)
            state |= {f"past_{name}": step[f"present_{name}"] for name in caches}
            for row, token in zip(rows, tokens.tolist(), strict=True):
                outputs[row].append(token)
            goes_on = (tokens != config["eos_id"]) & (len(outputs[rows[0]]) < limits[rows])
            if not goes_on.all():  # finished rows leave; beams would be reordered in the same way
                rows, state = rows[goes_on], {name: x[goes_on] for name, x in state.items()}
        return outputs

    def clean(self, text: str) -> str:
        rule = self.config["cleaning"]
        text = unicodedata.normalize(rule["unicode_form"], text)
        return re.sub(f"[{rule['spaces']}]+", " ", text).strip(" ")

    def translate(self, texts: list[str]) -> list[str]:
        """A blank text stays blank."""
        prefix, end = self.config["prefix"], self.config["eos_id"]
        results = [""] * len(texts)
        wanted = [index for index, text in enumerate(texts) if self.clean(text)]
        if wanted:
            cleaned = [self.clean(f"{prefix} {texts[index]}") for index in wanted]
            sources = self.tokenizer.encode_batch(cleaned)
            outputs = self.generate(np.array([source.ids for source in sources], np.int32))
            for index, ids in zip(wanted, outputs, strict=True):
                if ids[-1] != end:
                    print(f"text {index + 1}: cut at {len(ids)} tokens", file=sys.stderr)
                results[index] = self.clean(self.tokenizer.decode([id for id in ids if id != end]))
        return results


def run(session: InferenceSession, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(f"usage: {sys.argv[0]} FOLDER TEXT...")
    print(*OnnxTranslator(Path(sys.argv[1])).translate(sys.argv[2:]), sep="\n")
