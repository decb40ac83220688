"""Running a request: from its flags to a finished run folder.

A `sweep:` is a run for each combination, and their table.
"""

import hashlib
import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from operator import methodcaller
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pydantic_core import to_json

from torchcrowd import __version__
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import as_paths, with_suffixes
from torchcrowd.data.tables import TABLE_SUFFIXES, write_table
from torchcrowd.devices import gpu_allocations, resolve_device, within_memory
from torchcrowd.dtw.options import DiscoveryOptions, PreprocessOptions
from torchcrowd.errors import Detail, DeviceWarning, InputError, Say, listing, plain_notes
from torchcrowd.features.options import FrameOptions, SegmentOptions
from torchcrowd.options import changed_flags, refuse_unused, subset, unused_flags, values_of
from torchcrowd.parallel import ALL_GPUS, Runtime, counted, map_tasks, open_executor
from torchcrowd.report.methods import describe_run
from torchcrowd.report.page import RUN, Outcome, Section, format_cell, opening, render_page
from torchcrowd.runs.config import (
    Flags,
    Request,
    config_text,
    read_config,
    read_request,
    settings_of,
    without,
)
from torchcrowd.runs.context import Context
from torchcrowd.runs.folder import command_of, is_run, writing_run
from torchcrowd.runs.schema import COMMANDS, RunOptions

# These change where and how fast a run goes, not what it finds, so changing them keeps its
# checkpoints.
INCIDENTAL = ("device", "cluster", "report_audio")
EXCERPTS, FIGURES = "excerpts", "figures"
MAX_NAME_LENGTH = 60
ROUNDING = 1e-9  # figures that differ by less are equal
LOSSES = "(rmse|error|unfamiliar)$"  # the figures of a headline of which less is better
# Limits on the results, such as top_k, are not among them: they would cut short the final export.
KEPT_IN_ROUNDS = {"feedback", "frame_rate", "energy_column", "seed", "report_audio"}.union(
    *map(vars, (FrameOptions(), PreprocessOptions(), DiscoveryOptions(), SegmentOptions()))
)


def run(job: str | Path, /, **flags: Any) -> Path:
    """Run a command, given by name, or a config file, as the command line would.

    Returns the run folder.
    """
    request = Request(str(job), {}) if job in COMMANDS else read_request(Path(job))
    folder, _ = launch(request.overridden(flags), Runtime())
    return folder


def launch(request: Request, runtime: Runtime) -> tuple[Path, Outcome]:
    request = _with_earlier_settings(request, runtime)
    configs = request.configs()
    refuse_unused(*configs)
    if configs[0].cluster and request.command in ("aggregate", "evolve") and not request.sweep:
        raise InputError(
            f"--cluster would go unused: one {request.command} is a single task. Drop it, or run "
            "a sweep."
        )
    for warning in request.warnings:
        runtime.warn(warning)
    return run_job(request, runtime)


def _earlier_runs(request: Request) -> dict[Path, Path]:
    """The run of this command that each of --queries or --names is, or is a table of."""
    flags = vars(request.config)
    sources = as_paths(flags.get("queries") or flags.get("names"))
    tables = with_suffixes(sources, TABLE_SUFFIXES)
    runs = {path: path.parent if path in tables else path for path in sources}
    return {path: run.resolve() for path, run in runs.items() if command_of(run) == request.command}


def _with_earlier_settings(request: Request, runtime: Runtime) -> Request:
    """A round hears the sound as the last run in --queries or --names did, unless flags differ."""
    runs = list(_earlier_runs(request).values())
    if not runs:
        return request
    earlier = without(changed_flags(read_config(runs[-1])), request.flags)
    kept = {flag: earlier[flag] for flag in earlier if flag in KEPT_IN_ROUNDS}
    kept = without(kept, unused_flags(replace(request.config, **kept)))
    if kept:
        runtime.say(f"Settings kept from {runs[-1]}: {_spelt(kept)}. Pass a flag to change one.")
    return replace(request, flags=kept | request.flags)


def run_job(request: Request, runtime: Runtime) -> tuple[Path, Outcome]:
    """Give a command or a sweep its context, and add the files that every run folder holds."""
    config = request.config
    out = config.out or Path("runs", request.command).absolute()
    job: Callable[[Any, Context], Outcome]
    if request.sweep:
        job, key = partial(_sweep, request), "sweep"
        inputs = [path for each in request.configs() for path in _input_paths(each)]
    else:
        job = import_module(f"torchcrowd.{COMMANDS[request.command].module}").run
        key = run_key(request.command, config)
        continued = _earlier_runs(request)
        inputs = [path for path in _input_paths(config) if continued.get(path) != out.resolve()]
    device = "cuda" if config.device == ALL_GPUS else config.device  # each worker's own GPU
    if device != "auto":
        resolve_device(device)  # refuses one that is absent
    notes: list[str] = []
    cautions: list[str] = []
    writing = writing_run(out, key, overwrite=config.overwrite, inputs=inputs, warn=runtime.warn)
    with writing as (folder, scratch), open_executor(config.device, config.cluster) as executor:
        request = _with_pinned_encoder(request)
        config = replace(request.config, out=out)
        context = Context(
            folder=folder,
            scratch=scratch,
            device=device,
            executor=executor,
            progress=runtime.progress,
            say=_once(runtime.say, notes, folder),
            warn=_once(runtime.warn, cautions, folder),
        )
        outcome, device = _run_on_device(partial(job, config), context, config.device)
        facts = {"device": device, "notes": notes, "warnings": cautions}
        _write_record(request, config, outcome, facts, folder)
    return out, outcome


def _with_pinned_encoder(request: Request) -> Request:
    """The saved config must find the same weights when `auto` or the Hub has moved on."""
    flags = vars(request.config)
    by_default = "encoder" in (flags.get("sets") or []) and not request.sweep
    if not flags.get("encoder") and not by_default:
        return request
    from torchcrowd.features.sets import pinned_encoder  # loads torchaudio: 0.15 s

    name = pinned_encoder(flags["encoder"] or "auto")
    return replace(request, flags=request.flags | {"encoder": name})


def _write_record(
    request: Request, config: RunOptions, outcome: Outcome, facts: dict, folder: Path
) -> None:
    for name, table in outcome.tables.items():
        write_table(table, folder / name)
    _, advice = opening(outcome.sections)
    metrics = outcome.metrics | {"headline": outcome.headline, "next_step": advice} | facts
    # Strict JSON has no NaN. `tolist` is for NumPy's arrays and scalars.
    as_json = to_json(metrics, indent=2, inf_nan_mode="null", fallback=methodcaller("tolist"))
    files = {"config.yaml": config_text(request), "metrics.json": as_json.decode()}
    # A sweep's runs each have their own methods.
    if not request.sweep and (methods := describe_run(request.command, config, metrics)):
        files["methods.txt"] = "\n\n".join(methods) + "\n"
        outcome.sections.append(Section("Methods", methods))
    files["report.html"] = render_page(
        outcome.title,
        outcome.sections,
        notes=facts["notes"],
        warnings=facts["warnings"],
        audio=folder / EXCERPTS if config.report_audio is None else config.report_audio,
        figures=folder / FIGURES,
    )
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def run_key(command: str, config: RunOptions) -> str:
    """Equal for two runs only if the one may resume the other.

    It covers the path, size and time of every input file, a manifest's recordings included.
    """
    audio = vars(config).get("audio")
    files = set(_input_paths(config))
    for path in files - {audio}:
        files.update(path.rglob("*"))
    if audio:
        with suppress(InputError):  # the command judges it, and may take instants
            clips = read_manifest(audio, subset(config, AudioOptions)).clips
            files.update(clip.path for clip in clips)
    stats = {path: path.stat() for path in sorted(files) if path.is_file()}
    stamps = [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]
    identity = [__version__, command, settings_of(config, *INCIDENTAL), stamps]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _input_paths(config: RunOptions) -> list[Path]:
    flags = vars(replace(config, out=None)).values()
    return [path for given in flags for path in values_of(given) if isinstance(path, Path)]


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
    context.say(Detail(note))
    return outcome, used


@contextmanager
def _device_warnings_to(warn: Say) -> Iterator[None]:
    with warnings.catch_warnings(action="always", category=DeviceWarning):
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
            if issubclass(category, DeviceWarning):
                warn(str(message))
            else:
                show_others(message, category, *place, **more)

        warnings.showwarning = show
        yield


def _once(listen: Say, heard: list[str], folder: Path) -> Say:
    """`listen`, for each text that is not yet among those `heard`.

    The run's own files go by their names alone, since `folder` is renamed when the run ends.
    """

    def record(text: str) -> None:
        text = type(text)(text.replace(f"{folder}/", ""))
        if text not in heard:
            heard.append(text)
            listen(text)

    return record


def _sweep(request: Request, config: RunOptions, context: Context) -> Outcome:
    # Each run has its own key, so finished runs are kept when the sweep's lists are edited.
    folders = [context.scratch / run_key(request.command, each) for each in request.configs()]
    runs = list(zip(folders, request.combinations(), strict=True))
    placement: Flags = {"overwrite": False, "cluster": None}
    if config.device == ALL_GPUS:
        placement["device"] = "cuda"
    waiting = {
        out: (Request(request.command, request.flags | swept | placement | {"out": out}), swept)
        for out, swept in runs
        if not is_run(out)
    }
    if skipped := len(set(folders)) - len(waiting):
        context.say(f"Of the sweep's {len(runs)} runs, {skipped} finished earlier and are skipped.")
    finished = map_tasks(_run_one, waiting.values(), context.executor)
    notes_by_run = list(counted(finished, context.progress, "Sweep", len(waiting)))
    if notes_by_run:
        context.say_all(notes_by_run[0])  # one run shows how the input was read

    rows, headlines, steps = [], {}, {}
    for number, (out, swept) in enumerate(runs, 1):
        name = _folder_name(number, swept)
        shutil.copytree(out, context.folder / name)
        metrics = json.loads((out / "metrics.json").read_bytes())
        for warning in metrics["warnings"]:
            context.warn(warning)
        settings = {flag: _shown(value) for flag, value in swept.items()}
        headlines[name] = metrics["headline"]
        rows.append({"run": name} | settings | headlines[name])
        steps[name] = metrics["next_step"].replace(RUN, f"{RUN}/{name}")
    comparison = pd.DataFrame(rows)
    best, spread = _best_run(headlines)
    finding = f"{len(rows):,} runs are compared, by their {listing(request.sweep)}. {spread}"
    advice = (
        "Choose a run from comparison.csv, but expect the best of many to score a little lower on "
        f"new data. Each has its own report. With {best}, this is the next step. {steps[best]}"
    )
    outcome = Outcome(
        f"A sweep of {request.command}",
        tables={"comparison.csv": comparison},
        metrics={"runs": rows},
        sections=[Section("Comparison", [comparison], finding, advice)],
    )
    if request.command in ("train", "predict"):
        # scikit-learn and the baselines would cost other commands 0.5 s.
        from torchcrowd.report.scores import add_differences

        add_differences(outcome, comparison.run, context.folder, context.say)
    return outcome


def _best_run(headlines: dict[str, dict]) -> tuple[str, str]:
    """By the first figure in which the runs differ; and a sentence on that figure."""
    figures = pd.DataFrame.from_dict(headlines, "index").select_dtypes("number")
    for figure, values in figures.items():
        if values.max() - values.min() > ROUNDING:
            ranked = values.dropna().sort_values(ascending=bool(re.search(LOSSES, figure)))
            best, worst = ranked.index[[0, -1]]
            return best, (
                f"Their {figure} goes from {format_cell(ranked[best])} in {best} to "
                f"{format_cell(ranked[worst])} in {worst}."
            )
    return min(headlines), "Their scores do not differ."


def _run_one(task: tuple[Request, Flags]) -> list[str]:
    """Gives the notes on how it read its input."""
    request, swept = task
    notes: list[str] = []
    if is_run(request.flags["out"]):  # a cluster repeats the finished tasks of a worker that dies
        return notes
    # What only the sweep's other runs use would be refused here, and when this run is repeated.
    while unused := unused_flags(request.config):
        request = Request(request.command, without(request.flags, unused))
    try:
        run_job(request, Runtime(say=notes.append, warn=lambda text: None))
    except InputError as error:
        message = f"In the sweep's run with {_spelt(swept)}: {error}"
        raise InputError("\nNote: ".join([message, *notes])) from error
    return plain_notes(notes)


def _spelt(flags: Flags) -> str:
    return ", ".join(f"{flag} {_shown(value)}" for flag, value in flags.items())


def _shown(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, dict):
        return " ".join(f"{name}={_shown(part)}" for name, part in value.items())
    if isinstance(value, list):
        return "+".join(map(_shown, value))
    path = Path(str(value))
    return path.name if path.is_absolute() else str(value)


def _folder_name(number: int, swept: Flags) -> str:
    words = re.sub(r"[^\w+]+", "-", " ".join(map(_shown, swept.values())))
    return f"{number:03d}-{words[:MAX_NAME_LENGTH]}".rstrip("-")
