"""Run the benchmarks and print Markdown tables; on a GPU, first check every CUDA path against the
CPU.
"""

import argparse
import os
import pkgutil
import platform
import sys
import tempfile
import traceback
import warnings
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.harness import LIMIT, MissingData, disagreement, timed
from torchcrowd import devices

AREAS = sorted(
    {module.name for module in pkgutil.iter_modules([Path(__file__).parent])}
    - {"__main__", "harness"}
)


def time_case(case, device: torch.device) -> bool:
    """Whether each figure that has a limit keeps to it."""
    kept = True
    for found in case(device):
        ours, theirs = (f"{value:.3g} {found.unit}" for value in (found.ours, found.theirs))
        ratio = f"{found.theirs / found.ours:.1f}" if found.ours else "-"
        over = found.peer == LIMIT and found.ours > found.theirs
        print(
            f"| {found.name} | {ours} | {found.peer} | {theirs} | {'OVER' if over else ratio} |",
            flush=True,
        )
        kept &= not over
    return kept


def check_device(check, device: torch.device) -> bool:
    cpu_seconds, wanted = timed(lambda: check(torch.device("cpu")), 1)
    allocations = devices.gpu_allocations()
    seconds, found = timed(lambda: check(device), 1)
    fault = disagreement(found, wanted, **getattr(check, "leeway", {}))
    if device.type == "cuda" and devices.gpu_allocations() == allocations:
        fault = "the GPU was not used"
    verdict, ratio = f"NO: {fault}" if fault else "yes", cpu_seconds / seconds
    print(
        f"| {check.__name__} | {verdict} | {seconds:.3g} s | {cpu_seconds:.3g} s | {ratio:.1f} |",
        flush=True,
    )
    return not fault


def run_table(header: str, run, functions: list, device: torch.device) -> bool:
    """Whether all went well. One failure does not stop the rest."""
    print(f"\n{header}\n|---|---|---|---|---|", flush=True)
    passed = True
    for function in functions:
        try:
            passed &= run(function, device)
        except MissingData as missing:
            print(f"{function.__name__} is skipped. {missing}", file=sys.stderr)
        except Exception:
            traceback.print_exc()
            passed = False
    return passed


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "areas", nargs="*", metavar="AREA", help=f"any of {', '.join(AREAS)}; default: all"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--case", default="", help="run only the functions whose name holds this text"
    )
    parser.add_argument(
        "--check", action="store_true", help="run only the device checks, on any device"
    )
    arguments = parser.parse_args(words)
    if unknown := set(arguments.areas) - set(AREAS):
        parser.error(f"no such area: {', '.join(unknown)}")
    device = devices.resolve_device(arguments.device)
    modules = [import_module(f"benchmarks.{area}") for area in arguments.areas or AREAS]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")

    def chosen(kind: str) -> list:
        return [
            each
            for module in modules
            for each in getattr(module, kind)
            if arguments.case in each.__name__
        ]

    passed = True
    with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings(action="ignore"):
        os.environ["TORCHCROWD_CACHE"] = cache
        if device.type == "cuda" or arguments.check:
            header = f"| path | equals the CPU's | {device} | CPU | ratio |"
            passed &= run_table(header, check_device, chosen("DEVICE_CHECKS"), device)
        if not arguments.check:
            passed &= run_table(
                "| work | torchcrowd | peer | its figure | ratio |",
                time_case,
                chosen("CASES"),
                device,
            )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
