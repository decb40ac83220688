"""Running a request: from its flags to a finished run folder."""

import hashlib
import json
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_json

from torchcrowd import __version__
from torchcrowd.data.options import AudioOptions
from torchcrowd.devices import gpu_allocations, within_memory
from torchcrowd.errors import DeviceWarning, InputError
from torchcrowd.options import subset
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
class Observer:
    """Who is told about a run as it goes. By default, only warnings are shown."""

    say: Callable[[str], None] = lambda text: None
    warn: Callable[[str], None] = warnings.warn
    progress: Progress = no_progress


@dataclass(frozen=True)
class Finished:
    folder: Path
    outcome: Outcome


def run_job(request: Request, observer: Observer) -> Finished:
    """Run one command."""
    config = build_config(request.command, request.flags)
    job = import_module(f"torchcrowd.{COMMANDS[request.command].module}").run
    inputs = [
        path for path in input_paths(config) if not is_continued(path, request.command, config)
    ]
    return execute(job, request, run_key(request.command, config), inputs, observer)


def execute(
    job: Job, request: Request, key: str, inputs: list[Path], observer: Observer
) -> Finished:
    """Give a job its context, and add the files that every run folder holds."""
    config = build_config(request.command, request.flags)
    out = config.out or Path("runs", request.command).absolute()
    device = task_device(config.device)
    notes: list[str] = []
    cautions: list[str] = []
    writing = writing_run(out, key, overwrite=config.overwrite, inputs=inputs, warn=observer.warn)
    with writing as workspace, open_executor(config.device, config.cluster) as executor:
        request = _with_pinned_encoder(request, config, observer.progress)
        config = build_config(request.command, request.flags | {"out": out})
        context = Context(
            folder=workspace.output,
            scratch=workspace.scratch,
            device=device,
            executor=executor,
            progress=observer.progress,
            say=_once(observer.say, notes),
            warn=_once(observer.warn, cautions),
        )
        outcome, device = _run_on_device(partial(job, config), context, config.device)
        metrics = outcome.metrics | {"headline": outcome.headline, "device": device}
        metrics.update(notes=notes, warnings=cautions)
        _write_record(request, config, replace(outcome, metrics=metrics), workspace.output)
    return Finished(out, outcome)


def _with_pinned_encoder(request: Request, config: RunOptions, progress: Progress) -> Request:
    """The saved config must find the same weights when `auto` or the Hub has moved on."""
    flags = vars(config)
    by_default = "encoder" in (flags.get("sets") or []) and not request.sweep
    if not flags.get("encoder") and not by_default:
        return request
    from torchcrowd.features.sets import pinned_encoder  # loads torchaudio: 0.15 s

    name = pinned_encoder(flags["encoder"] or "auto", progress)
    return replace(request, flags=request.flags | {"encoder": name})


def _write_record(request: Request, config: RunOptions, outcome: Outcome, folder: Path) -> None:
    metrics, sections = outcome.metrics, outcome.sections
    # Strict JSON has no NaN. `tolist` is for NumPy's arrays and scalars.
    as_json = to_json(metrics, indent=2, inf_nan_mode="null", fallback=methodcaller("tolist"))
    files = {
        "config.yaml": config_text(request),
        "metrics.json": as_json.decode(),
    }
    # A sweep's runs each have their own methods.
    methods = [] if request.sweep else describe_run(request.command, config, metrics)
    if methods:
        files["methods.txt"] = "\n\n".join(methods) + "\n"
        sections = [*sections, Section("Methods", methods)]
    files["report.html"] = render_page(
        outcome.title,
        sections,
        notes=metrics["notes"],
        warnings=metrics["warnings"],
        audio=folder / EXCERPTS if config.report_audio is None else config.report_audio,
        figures=folder / FIGURES,
    )
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def run_key(command: str, config: RunOptions) -> str:
    """Equal for two runs only if the one may resume the other."""
    settings = {
        name: value for name, value in settings_of(config).items() if name not in INCIDENTAL
    }
    identity = [__version__, command, settings, _input_stamps(config)]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def input_paths(config: RunOptions) -> list[Path]:
    paths = []
    for value in vars(replace(config, out=None)).values():
        paths += value if isinstance(value, list) else [value]
    return [path for path in paths if isinstance(path, Path)]


def _input_stamps(config: RunOptions) -> list[tuple[str, int, int]]:
    """The path, size and time of every input file, a manifest's recordings included."""
    audio = vars(config).get("audio")
    files = set(input_paths(config))
    for path in files - {audio}:
        files.update(path.rglob("*"))
    if audio:
        # 0.05 s of imports, which `aggregate` is spared.
        from torchcrowd.data.manifest import read_manifest

        with suppress(InputError):  # the command judges it, and may take instants
            clips = read_manifest(audio, subset(config, AudioOptions)).clips
            files.update(clip.path for clip in clips)
    stats = {path: path.stat() for path in sorted(files) if path.is_file()}
    return [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]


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
    if context.executor is not None:
        used = f"{flag}, on each worker"
    elif flag == "cpu" or (flag == "auto" and gpu_allocations() == before):
        used = "cpu"
    else:
        gpu = torch.device("cuda" if flag == "auto" else context.device)
        used = f"{gpu} ({torch.cuda.get_device_name(gpu)})"
    note = f"Device: {used}."
    if (flag, used) == ("auto", "cpu") and torch.cuda.device_count():
        note += " The GPU would not have been faster, or could not be used."
    context.say(note)
    return outcome, used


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
