"""Translates or summarises with the pretrained T5-small, for when there is nothing to train on.

python examples/t5.py French < english.txt
python examples/t5.py summary < one_document_a_line.txt
"""

import argparse

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import transformer_kernels as tk
from transformer_kernels.seq2seq.text import Line, read_lines

MODEL, MOST_TOKENS = "google-t5/t5-small", 512
PROMPTS = {name: f"translate English to {name}: " for name in ("French", "German", "Romanian")}
PROMPTS["summary"] = "summarize: "


def run(lines: list[Line], task: str, truncate: bool = False, beams: int = 4) -> list[str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = tk.accelerate(AutoModelForSeq2SeqLM.from_pretrained(MODEL).to(device))
    prompts = {i: PROMPTS[task] + line.text for i, line in enumerate(lines) if line.text.strip()}
    lengths = {i: len(tokenizer(text, verbose=False)["input_ids"]) for i, text in prompts.items()}
    for index, length in lengths.items():
        if length > MOST_TOKENS and not truncate:
            raise ValueError(f"{lines[index].origin}: over {MOST_TOKENS} tokens; see --truncate")
    order, results = sorted(prompts, key=lengths.__getitem__), [""] * len(lines)
    for batch in (order[start : start + 16] for start in range(0, len(order), 16)):
        options = {"padding": True, "truncation": True, "max_length": MOST_TOKENS}
        inputs = tokenizer([prompts[i] for i in batch], return_tensors="pt", **options).to(device)
        limit = 64 if task == "summary" else 2 * lengths[batch[-1]]
        ids = model.generate(**inputs, num_beams=beams, max_new_tokens=limit)
        for index, text in zip(
            batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True
        ):
            results[index] = text
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=PROMPTS)
    parser.add_argument("--input", help="default: standard input")
    parser.add_argument(
        "--truncate", action="store_true", help=f"cut lines at {MOST_TOKENS} tokens"
    )
    args = parser.parse_args()
    try:
        for result in run(read_lines(args.input), args.task, args.truncate):
            print(result)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
