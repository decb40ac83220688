"""Running a request: from its flags to a finished run folder."""

import hashlib
import json
import math
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcrowd import __version__
from torchcrowd.data.options import AudioOptions
from torchcrowd.devices import gpu_allocations, within_memory
from torchcrowd.errors import DeviceWarning, InputError
from torchcrowd.features.options import FrameOptions
from torchcrowd.parallel import Progress, no_progress
from torchcrowd.report.methods import describe_run
from torchcrowd.report.page import Section, render_page
from torchcrowd.runs.config import Request, build_config, config_text, settings_of
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.executors import open_executor, task_device
from torchcrowd.runs.folder import is_continued, writing_run
from torchcrowd.runs.schema import COMMANDS, RunOptions

Job = Callable[[Any, Context], Outcome]

# These change where and how fast a run goes, not what it finds, so changing them keeps its
# checkpoints.
INCIDENTAL = ("device", "cluster", "report_audio")
EXCERPTS, FIGURES = "excerpts", "figures"


@dataclass(frozen=True)
class Listener:
    """Who hears about a run as it goes. By default, only warnings are heard."""

    say: Callable[[str], None] = lambda text: None
    warn: Callable[[str], None] = warnings.warn
    progress: Progress = no_progress


@dataclass(frozen=True)
class Finished:
    folder: Path
    outcome: Outcome


def run_job(request: Request, listener: Listener) -> Finished:
    """Run one command."""
    config = build_config(request.command, request.flags)
    job = import_module(f"torchcrowd.{COMMANDS[request.command].module}").run
    inputs = [
        path for path in input_paths(config) if not is_continued(path, request.command, config)
    ]
    return execute(job, request, run_key(request.command, config), inputs, listener)


def execute(
    job: Job, request: Request, key: str, inputs: list[Path], listener: Listener
) -> Finished:
    """Give a job its context, and add the files that every run folder holds."""
    config = build_config(request.command, request.flags)
    out = config.out or Path("runs", request.command).absolute()
    device = task_device(config.device)
    notes: list[str] = []
    cautions: list[str] = []
    with (
        writing_run(
            out, key, overwrite=config.overwrite, inputs=inputs, warn=listener.warn
        ) as workspace,
        open_executor(config.device, config.cluster) as executor,
    ):
        if name := _encoder_of(config, request):
            from torchcrowd.features.pretrained import pinned_name

            # The saved config must find the same weights when `auto` or the Hub has moved on.
            request = replace(
                request, flags=request.flags | {"encoder": pinned_name(name, listener.progress)}
            )
            config = build_config(request.command, request.flags)
        context = Context(
            folder=workspace.output,
            scratch=workspace.scratch,
            device=device,
            executor=executor,
            progress=listener.progress,
            say=_once(listener.say, notes),
            warn=_once(listener.warn, cautions),
        )
        outcome, used = _run_on_device(
            partial(job, replace(config, out=out)), context, config.device
        )
        metrics = outcome.metrics | {
            "headline": outcome.headline,
            "device": used,
            "notes": notes,
            "warnings": cautions,
        }
        # A sweep's runs have theirs.
        methods = [] if request.sweep else describe_run(request.command, config, metrics)
        files = {
            "config.yaml": config_text(request),
            "metrics.json": json.dumps(_json_values(metrics), indent=2, ensure_ascii=False),
            "report.html": render_page(
                outcome.title,
                [*outcome.sections, Section("Methods", methods)] if methods else outcome.sections,
                notes=notes,
                warnings=cautions,
                audio=workspace.output / EXCERPTS
                if config.report_audio is None
                else config.report_audio,
                figures=workspace.output / FIGURES,
            ),
        }
        if methods:
            files["methods.txt"] = "\n\n".join(methods) + "\n"
        for name, text in files.items():
            (workspace.output / name).write_text(text, encoding="utf-8")
    return Finished(out, outcome)


def _encoder_of(config: RunOptions, request: Request) -> str | None:
    if not isinstance(config, FrameOptions):
        return None
    by_default = not request.sweep and "encoder" in (getattr(config, "sets", None) or [])
    return config.encoder or ("auto" if by_default else None)


def run_key(command: str, config: RunOptions) -> str:
    """Equal for two runs only if the one may resume the other."""
    settings = {
        name: value for name, value in settings_of(config).items() if name not in INCIDENTAL
    }
    identity = [__version__, command, settings, _input_stamps(config)]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def input_paths(config: RunOptions) -> list[Path]:
    values = [getattr(config, entry.name) for entry in fields(config) if entry.name != "out"]
    flat = [part for value in values for part in (value if isinstance(value, list) else [value])]
    return [part for part in flat if isinstance(part, Path)]


def _input_stamps(config: RunOptions) -> list[tuple[str, int, int]]:
    """The path, size and time of every input file, a manifest's recordings included."""
    files, audio = set(input_paths(config)), getattr(config, "audio", None)
    files |= {inner for path in files - {audio} if path.is_dir() for inner in path.rglob("*")}
    if audio is not None and isinstance(config, AudioOptions):
        from torchcrowd.data.manifest import read_manifest

        files |= {clip.path for clip in read_manifest(audio, config).clips}
    stats = ((path, path.stat()) for path in sorted(files) if path.is_file())
    return [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats]


def _run_on_device(
    job: Callable[[Context], Outcome], context: Context, flag: str
) -> tuple[Outcome, str]:
    """The job's outcome, and the device that it used. `flag` is `--device` as the user gave it."""

    def attempt(context: Context) -> Outcome:
        # A repeat keeps its checkpoints, but not its half-written results.
        shutil.rmtree(context.folder)
        context.folder.mkdir()
        return job(context)

    before = gpu_allocations()
    outcome = None
    with _device_warnings_to(context.warn):
        try:
            outcome = within_memory(attempt, context)
        except torch.OutOfMemoryError as error:
            if flag != "auto":
                raise InputError(
                    f"--device {flag} ran out of memory, even with small batches. Close what else "
                    "uses the GPU, or pass --device cpu. The command resumes from its last "
                    "checkpoint."
                ) from error
        if outcome is None:
            context.warn(
                "The GPU ran out of memory, even with small batches, so the CPU does the work."
            )
            flag = "cpu"
            outcome = attempt(replace(context, device="cpu"))
    used = _device_used(flag, context, touched_gpu=gpu_allocations() > before)
    idle_gpu = (flag, used) == ("auto", "cpu") and torch.cuda.device_count()
    context.say(
        f"Device: {used}."
        + (" The GPU would not have been faster, or could not be used." if idle_gpu else "")
    )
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


def _once(listen: Callable[[str], None], heard: list[str]) -> Callable[[str], None]:
    """`listen`, for each text that is not yet among those `heard`."""

    def record(text: str) -> None:
        if text not in heard:
            heard.append(text)
            listen(text)

    return record


def _json_values(tree: Any) -> Any:
    """Strict JSON has no NaN."""
    if isinstance(tree, np.ndarray | np.generic):
        tree = tree.tolist()
    if isinstance(tree, dict):
        return {str(key): _json_values(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_json_values(value) for value in tree]
    return None if isinstance(tree, float) and not math.isfinite(tree) else tree
