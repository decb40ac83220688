"""Choosing a device by the size of the work, and sizing batches to its memory."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import psutil
import torch

from torchcrowd.errors import DeviceWarning, InputError, first_line

Device = str | torch.device | None
Result = TypeVar("Result")

CPU = torch.device("cpu")
MAX_THREADS = 8  # more would only queue for the GIL
# Fewer seconds of the CPU do not repay starting a GPU, or launching kernels on a started one.
GPU_START_SECONDS, GPU_LAUNCH_SECONDS = 4.0, 0.3
# The P100, V100, A100, H100 and B200. Other cards do float64 no faster than a CPU.
FAST_FLOAT64 = ((6, 0), (7, 0), (8, 0), (9, 0), (10, 0))

# Larger batches only fall out of a CPU's cache. The commands' memory limits rest on this figure.
CPU_BUDGET = 512 * 2**20
SMALL_GPU_BUDGET = 2**30
SHARE_OF_FREE_MEMORY = 0.25
MAX_HALVINGS = 4

_budget_parts = ContextVar("budget_parts", default=1)
_PRECISION_LOCK = threading.RLock()


def resolve_device(
    name: Device = "auto", core_seconds: float = 0.0, *, float64: bool = False
) -> torch.device:
    """`auto` is the GPU if it would finish first.

    `core_seconds` is about what the work takes on one CPU core, and `float64` whether most of it is
    in that type.
    """
    if isinstance(name, torch.device):
        return name
    if name in (None, "auto"):
        return _faster_device(core_seconds, float64)
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(name)):
        reason = "lacks the float64 that the models need" if name == "mps" else "is not a device"
        raise InputError(f"--device {name} {reason}. Use auto, cpu, cuda, cuda:N or cuda:all.")
    device = torch.device(str(name))
    if device.type == "cuda":
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise InputError(
                f"--device {name}: PyTorch sees {count} CUDA devices. Check the driver, or pass "
                "--device cpu."
            )
        if fault := gpu_fault(device):
            raise InputError(
                f"--device {name} cannot be used ({fault}). Mend that, or pass --device cpu."
            )
    return device


@cache
def gpu_fault(device: torch.device) -> str | None:
    """Why a kernel cannot run there, if so: a card may not suit this PyTorch, or be taken."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        return first_line(error)
    return None


def gpu_allocations() -> int:
    """How many tensors this process has made on its current GPU."""
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def thread_count() -> int:
    return min(torch.get_num_threads(), MAX_THREADS)


def _faster_device(core_seconds: float, float64: bool) -> torch.device:
    cpu_seconds = core_seconds / thread_count()
    overhead = GPU_LAUNCH_SECONDS if torch.cuda.is_initialized() else GPU_START_SECONDS
    if cpu_seconds < overhead or not torch.cuda.device_count():
        return CPU
    gpu = torch.device("cuda")
    if fault := gpu_fault(gpu):
        warnings.warn(
            f"The GPU cannot be used ({fault}), so the CPU does the work.",
            DeviceWarning,
            stacklevel=3,
        )
        return CPU
    return CPU if float64 and torch.cuda.get_device_capability(gpu) not in FAST_FLOAT64 else gpu


def memory_budget(device: torch.device) -> int:
    """The bytes that one batch of work may take."""
    if device.type != "cuda":
        return min(CPU_BUDGET, int(psutil.virtual_memory().available * SHARE_OF_FREE_MEMORY))
    unused = torch.cuda.mem_get_info(device)[0]
    # `memory_reserved` flattens these, which is slow.
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved = statistics["reserved_bytes"]["all"]["current"]
    allocated = statistics["allocated_bytes"]["all"]["current"]
    return int((unused + reserved - allocated) * SHARE_OF_FREE_MEMORY) // _budget_parts.get()


def fixed_budget(device: torch.device) -> int:
    """A budget that ignores free memory, for work in which a batch's size changes the rounding."""
    return SMALL_GPU_BUDGET // _budget_parts.get() if device.type == "cuda" else CPU_BUDGET


@contextmanager
def budget_divided(parts: int) -> Iterator[None]:
    """Within this block and thread, a GPU's budget is that many times smaller."""
    before = _budget_parts.set(_budget_parts.get() * parts)
    try:
        yield
    finally:
        _budget_parts.reset(before)


def within_memory(work: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
    """Call `work`, and again with batches of half the size while the GPU runs out of memory."""
    for halvings in range(MAX_HALVINGS):
        try:
            with budget_divided(2**halvings):
                return work(*arguments, **keywords)
        except torch.OutOfMemoryError:
            pass  # the failed attempt's tensors are freed only outside this handler
        torch.cuda.empty_cache()
    with budget_divided(2**MAX_HALVINGS):
        return work(*arguments, **keywords)


@contextmanager
def float32_precision(backend: Any, precision: str) -> Iterator[None]:
    """Set a CUDA backend to `ieee` or `tf32`, which keeps 10 bits of each factor.

    It holds for the whole process.
    """
    with _PRECISION_LOCK:
        before, backend.fp32_precision = backend.fp32_precision, precision
        try:
            yield
        finally:
            backend.fp32_precision = before


def reduced_precision(device: torch.device) -> AbstractContextManager:
    """Within it a GPU multiplies float32 matrices several times as fast, to three digits."""
    if device.type == "cuda":
        return float32_precision(torch.backends.cuda.matmul, "tf32")
    return nullcontext()


def batch_slices(count: int, bytes_each: int, device: torch.device) -> list[slice]:
    """Cut `count` pieces of work into batches that fit the budget; a batch holds at least one."""
    if torch.compiler.is_exporting():  # the count is not yet known
        return [slice(None)]
    size = max(1, memory_budget(device) // max(1, bytes_each))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def keep_freed_memory() -> None:
    """Let batches reuse memory, without which MFCCs of files take 1.3 times the CPU time.

    glibc keeps free memory up to twice the largest block that it has freed, if under 32 MiB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
