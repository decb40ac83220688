"""Work in parallel: threads that keep every core busy, tasks on an executor, and progress.

An executor is a worker for each GPU, or a Dask cluster.
"""

import multiprocessing
import pickle
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from multiprocessing.queues import SimpleQueue
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from torchcrowd.devices import (
    Device,
    Result,
    budget_divided,
    keep_freed_memory,
    thread_count,
    within_memory,
)
from torchcrowd.errors import InputError, Say

Task = TypeVar("Task")

Progress = Callable[[str, int, int], None]
"""Called with the name of a stage, the steps done and the steps in all."""

ALL_GPUS = "cuda:all"
CONNECT_SECONDS = 15
TASKS_IN_FLIGHT = 256
# Less work than this, in multiplications, is not worth waking a thread for.
WORK_PER_THREAD = 2e7

_LIMITS_LOCK = threading.Lock()
_limits: list[Any] = []


def no_progress(stage: str, done: int, total: int) -> None:
    """The default progress callback."""


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """Where the work runs, and where its progress, notes (`say`) and warnings go.

    `device` may be `auto`, which each stage resolves by its own size.
    """

    device: Device = "auto"
    executor: Executor | None = None
    progress: Progress = no_progress
    say: Say = lambda message: None
    warn: Say = warnings.warn

    def say_all(self, notes: Iterable[str]) -> None:
        for note in notes:
            self.say(note)

    @property
    def for_tasks(self) -> dict[str, Any]:
        """The keywords of a function that shares out its work."""
        return {"device": self.device, "executor": self.executor, "progress": self.progress}


PLAIN_RUNTIME = Runtime()


def counted(steps: Iterable[Task], progress: Progress, stage: str, total: int) -> Iterator[Task]:
    """The `total` steps of a stage. Each is reported as done when the next is asked for."""
    progress(stage, 0, total)
    for done, step in enumerate(steps, 1):
        yield step
        progress(stage, done, total)


def map_tasks(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    executor: Executor | None = None,
    in_flight: int = TASKS_IN_FLIGHT,
) -> Iterator[Result]:
    """Results in the tasks' order, as they are asked for; in this process without an executor.

    Unlike `Executor.map`, this submits only `in_flight` tasks ahead, so memory does not grow with
    their count. A task must be safe to run twice, since a cluster repeats a dead worker's.
    """
    if executor is None:
        yield from map(function, tasks)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(function, task))
            if len(pending) >= in_flight:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def read_ahead(sources: Sequence[Iterator[Result]]) -> Iterator[Result]:
    """The sources' items in turn.

    Each source has a thread that makes its next item while the last is in use.
    """
    with ThreadPoolExecutor(max(len(sources), 1)) as threads:
        pending = deque((source, threads.submit(next, source, None)) for source in sources)
        while pending:
            source, future = pending.popleft()
            if (item := future.result()) is not None:
                pending.append((source, threads.submit(next, source, None)))
                yield item


def side_by_side(
    work: Callable[[Task], Result], tasks: Iterable[Task], device: torch.device
) -> Iterator[Result]:
    """`map(work, tasks)`, with a task for each of a CPU's cores at a time.

    The operations on a block of frames are too brief to share among cores. With a GPU, one thread's
    work on the host overlaps another's on the card, and each has a share of the card's memory.
    """
    keep_freed_memory()
    tasks = iter(tasks)
    first = list(islice(tasks, 2))
    tasks = chain(first, tasks)
    cores, count = torch.get_num_threads(), thread_count()
    if count == 1 or len(first) < 2:
        yield from map(work, tasks)
        return

    # A new thread inherits none of these from its caller.
    if device == torch.device("cuda"):  # which would there be GPU 0, not this worker's
        device = torch.device("cuda", torch.cuda.current_device())
    context = copy_context()
    infers, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def work_in_thread(task: Task) -> Result:
        with (
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            torch.inference_mode(infers),
            torch.set_grad_enabled(has_grad),
            budget_divided(count),
        ):
            return work(task)

    # With all of torch's threads each, MFCCs on two busy cores take 1.1 to 1.9 times as long.
    threads = ThreadPoolExecutor(count, initializer=partial(torch.set_num_threads, cores // count))
    try:
        with threads:
            yield from map_tasks(
                lambda task: context.copy().run(work_in_thread, task), tasks, threads, count + 1
            )
    finally:
        torch.set_num_threads(cores)  # the last setting is every new thread's default


@contextmanager
def on_one_thread() -> Iterator[None]:
    """For a brief torch operation beside threads of our own.

    After sharing one out, torch's threads spin for some 7 ms, and keep ours from their cores.
    """
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(cores)


def share_out(fill: Callable[[int, int], None], count: int, work: int) -> None:
    """Call `fill(start, stop)` on parts of a range, the first in this thread.

    `work` counts multiplications.
    """
    parts = max(min(torch.get_num_threads(), int(work / WORK_PER_THREAD), count), 1)
    bounds = [count * k // parts for k in range(parts + 1)]
    with ThreadPoolExecutor(parts) as pool:
        others = pool.map(fill, bounds[1:], bounds[2:])
        fill(0, bounds[1])
        list(others)  # raises what they raised


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy's and SciPy's idle threads off torch's cores, where they slow a fit fourfold.

    The limit holds for the whole process. Fits that run side by side stack their limits, so the
    last to end restores what the first found.
    """
    with _LIMITS_LOCK:
        _limits.append(_scipy_blas().limit(limits=1))
    try:
        yield
    finally:
        with _LIMITS_LOCK:
            _limits.pop().restore_original_limits()


@cache
def _scipy_blas() -> ThreadpoolController:
    return ThreadpoolController().select(prefix="libscipy_openblas")


def open_executor(device: str, cluster: str | None) -> AbstractContextManager[Executor | None]:
    """None stands for this process."""
    if cluster:
        return _dask_executor(cluster)
    if device == ALL_GPUS and torch.cuda.device_count() > 1:
        return worker_per_device([f"cuda:{index}" for index in range(torch.cuda.device_count())])
    return nullcontext()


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
