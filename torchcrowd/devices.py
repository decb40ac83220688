"""Choosing a device, and sizing batches to its memory."""

import re

import psutil
import torch

from torchcrowd.errors import InputError

Device = str | torch.device | None

# Larger batches only fall out of a CPU's cache, and the commands' memory limits rest on this figure.
CPU_BUDGET = 512 * 2**20
SHARE_OF_FREE_MEMORY = 0.25


def resolve_device(name: Device = "auto") -> torch.device:
    """`auto` is the current GPU if there is one, else the CPU."""
    if isinstance(name, torch.device):
        return name
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(name)):
        raise InputError(f"--device {name} is not a device. Use auto, cpu, cuda, cuda:N or cuda:all.")
    device = torch.device(str(name))
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(f"--device {name}: PyTorch sees {found} CUDA devices. Check the driver, or pass --device cpu.")
    return device


def memory_budget(device: torch.device) -> int:
    """The bytes that one batch of work may take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int((torch.cuda.mem_get_info(device)[0] + cached) * SHARE_OF_FREE_MEMORY)
    return min(CPU_BUDGET, int(psutil.virtual_memory().available * SHARE_OF_FREE_MEMORY))


def batch_slices(count: int, bytes_each: int, device: torch.device) -> list[slice]:
    """Cut `count` pieces of work into batches that fit the budget; a batch holds at least one."""
    size = max(1, memory_budget(device) // max(1, bytes_each))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def keep_freed_memory() -> None:
    """glibc keeps free memory up to twice the largest block it has freed, if under 32 MiB; see mallopt(3).

    Otherwise every batch would get its memory anew from the system, which doubles the time.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
