"""Where a job's independent tasks run: here, on one worker per GPU, or on a Dask cluster."""

import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch

from torchcrowd.devices import resolve_device, within_memory
from torchcrowd.errors import InputError
from torchcrowd.parallel import TASKS_IN_FLIGHT

ALL_GPUS = "cuda:all"
CONNECT_SECONDS = 15


def task_device(name: str) -> str:
    """The device that tasks are told to use, checked. A bare `cuda` is each worker's own GPU."""
    name = "cuda" if name == ALL_GPUS else name
    if name != "auto":
        resolve_device(name)
    return name


@contextmanager
def open_executor(device: str, cluster: str | None) -> Iterator[Executor | None]:
    """None stands for this process."""
    if cluster:
        with _dask_executor(cluster) as executor:
            yield executor
    elif device == ALL_GPUS and torch.cuda.device_count() > 1:
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        with worker_per_device(gpus) as executor:
            yield executor
    else:
        yield None


def worker_per_device(devices: list[str]) -> ProcessPoolExecutor:
    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    unclaimed = spawn.SimpleQueue()
    for device in devices:
        unclaimed.put(device)
    threads = max(1, torch.get_num_threads() // len(devices))
    return _Workers(len(devices), spawn, _claim_device, (unclaimed, threads))


class _Workers(ProcessPoolExecutor):
    """Tasks and results travel as pickles. torch would use /dev/shm, which Docker keeps small."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future:
        task = partial(within_memory, function, *arguments, **keywords)
        return super().submit(_run_pickled, _Pickled(task))


class _Pickled:
    """Crosses to another process as plain bytes, and arrives as the `value` itself."""

    def __init__(self, value: Any) -> None:
        self.content = pickle.dumps(value)

    def __reduce__(self) -> tuple:
        return pickle.loads, (self.content,)


def _run_pickled(task: Any) -> _Pickled:
    return _Pickled(task())


def _claim_device(unclaimed: SimpleQueue, threads: int) -> None:
    torch.set_num_threads(threads)
    device = torch.device(unclaimed.get())
    if device.type == "cuda":
        torch.cuda.set_device(device)


@contextmanager
def _dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client  # the extra `cluster`
    except ImportError as error:
        raise InputError(
            '--cluster needs Dask. In the checkout, run: pip install ".[cluster]"'
        ) from error
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--cluster {address}: no Dask scheduler answers there. Check the address."
        ) from error
    # The client closes first, which releases the threads that still wait for it.
    with _DaskExecutor(client) as executor, client:
        yield executor


class _DaskExecutor(ThreadPoolExecutor):
    """Dask's own executor waits for ever if a task fails when rerun after its worker died."""

    def __init__(self, client: Any) -> None:
        super().__init__(TASKS_IN_FLIGHT)
        self.client = client

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future:
        task = self.client.submit(within_memory, function, *arguments, pure=False, **keywords)
        return super().submit(task.result)
