"""What every benchmark module is written with.

A module lists `CASES`, functions from a device to `Measurement`s, and `DEVICE_CHECKS`, functions
from a device to an array. `scripts/benchmark --device cuda` runs each check on both devices,
compares the arrays column by column, and times both.
"""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch

LIMIT = "limit"  # as a peer's name: the benchmark fails if our figure is the greater
# Of a column's largest value: float32 sums differ by order, and iterative fits stop a step apart.
TOLERANCE = 2e-3


class MissingData(SystemExit):
    """It ends a study with its message. A benchmark skips the case."""


def data_set(name: str) -> Path:
    """The folder of a public set, under the one that TORCHCROWD_DATA names."""
    root = os.environ.get("TORCHCROWD_DATA")
    if not root or not Path(root, name).is_dir():
        raise MissingData(
            f"Set TORCHCROWD_DATA to a folder that holds {name}/, as docs/benchmarks.md describes."
        )
    return Path(root, name).absolute()


@dataclass(frozen=True)
class Measurement:
    """Our figure and the peer's for the same work, in a unit where less is better.

    A limit may stand for a peer.
    """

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


def disagreement(found, wanted, tolerance: float = TOLERANCE, outliers: float = 0.0) -> str | None:
    """How a device's result differs from the CPU's, if it does. A column is a place on the last of
    several axes.

    `outliers` is the share of a column that may be off.
    """
    found, wanted = (
        torch.as_tensor(values).detach().cpu().double().numpy() for values in (found, wanted)
    )
    if found.shape != wanted.shape:
        return f"shape {found.shape}, not {wanted.shape}"
    sizes = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0))
    if not sizes.any():
        return "the CPU gave nothing to compare"
    columns = wanted.shape[-1] if wanted.ndim > 1 else 1
    found, wanted, sizes = (values.reshape(-1, columns) for values in (found, wanted, sizes))
    close = np.isclose(found, wanted, rtol=0, atol=tolerance * sizes.max(0), equal_nan=True)
    close |= (~close).mean(0) <= outliers
    if close.all():
        return None
    row, column = np.argwhere(~close)[0]
    example = f"{found[row, column]:.6g} for {wanted[row, column]:.6g} in column {column}"
    return f"{(~close).sum():,} values in {(~close).any(0).sum():,} columns, such as {example}"


def peak_gigabytes() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )


def run_command(*words: object) -> None:
    """Run torchcrowd from the shell, start-up included."""
    subprocess.run(
        [sys.executable, "-m", "torchcrowd", *map(str, words)], check=True, capture_output=True
    )
