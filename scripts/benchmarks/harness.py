"""What every benchmark module is written with.

A module lists `CASES`, functions from a device to `Measurement`s, and `DEVICE_CHECKS`, functions from a device to an
array. `scripts/benchmark --device cuda` runs each check on both devices, compares the arrays and times both.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


@dataclass(frozen=True)
class Measurement:
    """Our figure and the peer's for the same work, in a unit where less is better. A limit may stand for a peer."""

    name: str
    ours: float
    theirs: float
    peer: str
    unit: str = "s"


def timed(work: Callable, repeats: int = 3, warm: bool = True) -> tuple[float, object]:
    """The median wall time of `work`, and its last result."""
    if warm:
        work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times), result


def peak_gigabytes() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def run_command(*words: object) -> None:
    """Run torchcrowd from the shell, start-up included."""
    subprocess.run([sys.executable, "-m", "torchcrowd", *map(str, words)], check=True, capture_output=True)
