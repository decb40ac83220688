"""Running independent tasks, here or on an executor, and reporting progress."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

Progress = Callable[[str, int, int], None]
"""Called with the name of a stage, the steps done and the steps in all."""

TASKS_IN_FLIGHT = 256


def no_progress(stage: str, done: int, total: int) -> None:
    """The default progress callback."""


def map_tasks(
    function: Callable[[Task], Result], tasks: Iterable[Task], executor: Executor | None = None
) -> Iterator[Result]:
    """Results in the tasks' order, computed as they are asked for; in this process if there is no executor.

    Unlike `Executor.map`, this submits a bounded number of tasks ahead, so memory does not grow with their count.
    A task must be safe to run twice, since a cluster repeats those of a worker that dies.
    """
    if executor is None:
        yield from map(function, tasks)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(function, task))
            if len(pending) >= TASKS_IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
