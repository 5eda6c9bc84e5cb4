"""CTranslate2 in a process of its own.

Beside torch it would start a second OpenMP team, and with more such threads than cores, OpenMP puts
both teams to sleep between kernels. That slows every contender, and CTranslate2 too.
"""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Translate = Callable[..., list[list[int]]]


@contextlib.contextmanager
def translator(
    folder: Path, threads: int, compute_type: str = "float32", is_decoder: bool = False
) -> Iterator[Translate]:
    """Yields `translate(ids, **options)`, with the options of `translate_batch`.

    For a decoder, they are those of `generate_batch`. The vocabulary is the ids, as text.
    """
    command = [sys.executable, "-P", __file__, str(folder), str(threads), compute_type]
    command += ["Generator" if is_decoder else "Translator"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def translate(ids: list[list[int]], **options: Any) -> list[list[int]]:
            assert child.stdout
            print(json.dumps([ids, options]), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield translate


def _serve(folder: str, threads: str, compute_type: str, kind: str) -> None:
    import ctranslate2

    model = getattr(ctranslate2, kind)(
        folder, compute_type=compute_type, intra_threads=int(threads)
    )
    for ids, options in map(json.loads, sys.stdin):
        tokens = [[*map(str, row)] for row in ids]
        if kind == "Generator":
            rows = [result.sequences[0] for result in model.generate_batch(tokens, **options)]
        else:
            rows = [result.hypotheses[0] for result in model.translate_batch(tokens, **options)]
        print(json.dumps([[*map(int, row)] for row in rows]), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
