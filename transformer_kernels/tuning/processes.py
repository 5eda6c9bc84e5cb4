"""Processes that share one GPU. They compile at once, and take turns to time."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

_MEMORY_A_PROCESS = 4 * 2**30

_lock: Any = contextlib.nullcontext()


def turn() -> contextlib.AbstractContextManager[Any]:
    return _lock


def count(device: int) -> int:
    fitting = torch.cuda.mem_get_info(device)[0] // _MEMORY_A_PROCESS
    return max(1, min(len(os.sched_getaffinity(0)), fitting))


def _start(lock: Any, device: int) -> None:
    global _lock
    _lock = lock
    torch.set_num_threads(1)
    torch.cuda.set_device(device)


@contextlib.contextmanager
def pool(device: int, processes: int) -> Iterator[ProcessPoolExecutor]:
    context = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA
    executor = ProcessPoolExecutor(processes, context, _start, (context.Lock(), device))
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)
