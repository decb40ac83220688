"""Seeing a job through when a GPU fails it, and telling where it ran."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from torchcrowd.devices import gpu_allocations, within_memory
from torchcrowd.errors import DeviceWarning, InputError
from torchcrowd.jobs.context import Context, Outcome


def run_on_device(job: Callable[[Context], Outcome], context: Context, flag: str) -> tuple[Outcome, str]:
    """The job's outcome, and the device that it used. `flag` is `--device` as the user gave it."""

    def attempt(context: Context) -> Outcome:
        shutil.rmtree(context.folder)  # a repeat keeps its checkpoints, but not its half-written results
        context.folder.mkdir()
        return job(context)

    before, outcome = gpu_allocations(), None
    with _device_warnings_to(context.warn):
        try:
            outcome = within_memory(attempt, context)
        except torch.OutOfMemoryError as error:
            if flag != "auto":
                raise InputError(
                    f"--device {flag} ran out of memory, even with small batches. Close what else uses the GPU, or "
                    "pass --device cpu. The command resumes from its last checkpoint."
                ) from error
        if outcome is None:
            context.warn("The GPU ran out of memory, even with small batches, so the CPU does the work.")
            flag, outcome = "cpu", attempt(replace(context, device="cpu"))
    used = _device_used(flag, context, touched_gpu=gpu_allocations() > before)
    idle_gpu = (flag, used) == ("auto", "cpu") and torch.cuda.device_count()
    context.say(f"Device: {used}." + (" The GPU would not have been faster, or could not be used." if idle_gpu else ""))
    return outcome, used


def _device_used(flag: str, context: Context, *, touched_gpu: bool) -> str:
    if context.executor is not None:
        return f"{flag}, on each worker"
    if flag == "cpu" or (flag == "auto" and not touched_gpu):
        return "cpu"
    gpu = torch.device("cuda" if flag == "auto" else context.device)
    return f"{gpu} ({torch.cuda.get_device_name(gpu)})"


@contextmanager
def _device_warnings_to(warn: Callable[[str], None]) -> Iterator[None]:
    with warnings.catch_warnings(action="always", category=DeviceWarning):
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
            if issubclass(category, DeviceWarning):
                warn(str(message))
            else:
                show_others(message, category, *place, **more)

        warnings.showwarning = show
        yield
