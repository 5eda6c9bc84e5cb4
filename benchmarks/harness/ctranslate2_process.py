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
def translator(folder: Path, threads: int) -> Iterator[Translate]:
    """Yields `translate(ids, **options)`, with the options of `translate_batch`."""
    command = [sys.executable, "-P", __file__, str(folder), str(threads)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def translate(ids: list[list[int]], **options: Any) -> list[list[int]]:
            assert child.stdout
            print(json.dumps([ids, options]), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield translate


def _serve(folder: str, threads: str) -> None:
    import ctranslate2

    model = ctranslate2.Translator(folder, compute_type="float32", intra_threads=int(threads))
    for ids, options in map(json.loads, sys.stdin):
        results = model.translate_batch([[*map(str, row)] for row in ids], **options)
        print(json.dumps([[*map(int, result.hypotheses[0])] for result in results]), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
