"""Starting a command or a config. A `sweep:` is a run for each combination, and their table."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from torchcrowd.data.sheets.answers import as_paths
from torchcrowd.data.tables import write_table
from torchcrowd.dtw.options import DiscoveryOptions, PreprocessOptions
from torchcrowd.errors import InputError, listing
from torchcrowd.features.options import FrameOptions, SegmentOptions
from torchcrowd.options import changed_flags, refuse_unused, unused_flags
from torchcrowd.parallel import map_tasks
from torchcrowd.report.page import Section, Tabular
from torchcrowd.runs.config import Request, build_config, read_request
from torchcrowd.runs.context import Context, Outcome
from torchcrowd.runs.executors import ALL_GPUS
from torchcrowd.runs.folder import command_of, is_run
from torchcrowd.runs.runner import Finished, Observer, execute, input_paths, run_job, run_key
from torchcrowd.runs.schema import COMMANDS, RunOptions

MAX_NAME_LENGTH = 60
# Limits on the results, such as top_k, are not among them: they would cut short the final export.
KEPT_IN_ROUNDS = {"feedback", "frame_rate", "energy_column", "seed", "report_audio"}.union(
    *map(vars, (FrameOptions(), PreprocessOptions(), DiscoveryOptions(), SegmentOptions()))
)


def run(job: str | Path, /, **flags: Any) -> Path:
    """Run a command, given by name, or a config file, as the command line would.

    Returns the run folder.
    """
    request = Request(str(job), {}) if job in COMMANDS else read_request(Path(job))
    return launch(request.overridden(flags), Observer()).folder


def launch(request: Request, observer: Observer) -> Finished:
    request = _with_earlier_settings(request, observer)
    configs = request.configs()
    refuse_unused(*configs)
    if configs[0].cluster and request.command in ("aggregate", "evolve") and not request.sweep:
        raise InputError(
            f"--cluster would go unused: one {request.command} is a single task. Drop it, or run "
            "a sweep."
        )
    for warning in request.warnings:
        observer.warn(warning)
    return (_run_sweep if request.sweep else run_job)(request, observer)


def _with_earlier_settings(request: Request, observer: Observer) -> Request:
    """A round hears the sound as the last run in --queries or --names did, unless flags differ."""
    config = build_config(request.command, request.flags)
    sources = as_paths(vars(config).get("queries") or vars(config).get("names"))
    folders = [path.parent if path.is_file() else path for path in sources]
    runs = [folder for folder in folders if command_of(folder) == request.command]
    if not runs:
        return request
    (earlier,) = read_request(runs[-1] / "config.yaml").configs()
    unset = KEPT_IN_ROUNDS - request.flags.keys()
    kept = {flag: getattr(earlier, flag) for flag in changed_flags(earlier) if flag in unset}
    for flag in unused_flags(replace(config, **kept)):
        kept.pop(flag, None)
    if kept:
        settings = ", ".join(f"{flag} {_shown(value)}" for flag, value in kept.items())
        observer.say(f"Settings kept from {runs[-1]}: {settings}. Pass a flag to change one.")
    return replace(request, flags=kept | request.flags)


def _run_sweep(request: Request, observer: Observer) -> Finished:
    configs = request.configs()
    inputs = [path for config in configs for path in input_paths(config)]
    keys = [run_key(request.command, config) for config in configs]
    # Each run has its own key, so finished runs are kept when the sweep's lists are edited.
    return execute(partial(_sweep, request, keys), request, "sweep", inputs, observer)


def _sweep(request: Request, keys: list[str], config: RunOptions, context: Context) -> Outcome:
    combinations = request.combinations()
    placement: dict[str, Any] = {"overwrite": False, "cluster": None}
    if config.device == ALL_GPUS:
        placement["device"] = "cuda"
    waiting = {}
    for key, swept in zip(keys, combinations, strict=True):
        if not is_run(context.scratch / key):
            flags = request.flags | swept | placement | {"out": context.scratch / key}
            waiting[key] = (Request(request.command, flags), swept)
    skipped = len(set(keys)) - len(waiting)
    resumed = f"; {skipped} finished earlier and are skipped" if skipped else ""
    context.say(f"A sweep of {len(keys)} runs{resumed}.")
    context.progress("Sweep", 0, len(waiting))
    for done, _ in enumerate(map_tasks(_run_one, waiting.values(), context.executor), 1):
        context.progress("Sweep", done, len(waiting))

    rows = []
    for number, (key, swept) in enumerate(zip(keys, combinations, strict=True), 1):
        name = _folder_name(number, swept)
        shutil.copytree(context.scratch / key, context.folder / name)
        metrics = json.loads((context.folder / name / "metrics.json").read_bytes())
        for warning in metrics["warnings"]:
            context.warn(warning)
        settings = {flag: _shown(value) for flag, value in swept.items()}
        rows.append({"run": name} | settings | metrics["headline"])
    comparison = pd.DataFrame(rows)
    write_table(comparison, context.folder / "comparison.csv")
    caution = (
        "The best of many runs scores a little better than it will on new data. Each run has its "
        "own report."
    )
    finding = (
        f"{len(rows):,} runs of `{request.command}` are compared, by their "
        f"{listing(request.sweep)}."
    )
    sections = [Section("Comparison", [Tabular(comparison)], finding=finding, advice=caution)]
    if request.command in ("train", "predict"):
        # scikit-learn and the baselines would cost other commands 0.5 s.
        from torchcrowd.report.scores import compare_runs

        sections += compare_runs(list(comparison.run), context.folder, context.say)
    return Outcome(
        title=f"A sweep of {request.command}",
        metrics={"runs": rows},
        sections=sections,
        summary=comparison.drop(columns="run"),
    )


def _run_one(task: tuple[Request, dict[str, Any]]) -> None:
    request, swept = task
    if is_run(request.flags["out"]):  # a cluster repeats the finished tasks of a worker that dies
        return
    # What only the sweep's other runs use would be refused here, and when this run is repeated.
    while unused := unused_flags(*request.configs()):
        flags = {name: value for name, value in request.flags.items() if name not in unused}
        request = Request(request.command, flags)
    try:
        run_job(request, Observer(warn=lambda text: None))
    except InputError as error:
        named = ", ".join(f"{flag} {_shown(value)}" for flag, value in swept.items())
        raise InputError(f"In the sweep's run with {named}: {error}") from error


def _shown(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, dict):
        return " ".join(f"{name}={_shown(part)}" for name, part in value.items())
    if isinstance(value, list):
        return "+".join(map(_shown, value))
    path = Path(str(value))
    return path.name if path.is_absolute() else str(value)


def _folder_name(number: int, swept: dict[str, Any]) -> str:
    words = re.sub(r"[^\w+]+", "-", " ".join(map(_shown, swept.values())))
    return f"{number:03d}-{words[:MAX_NAME_LENGTH]}".rstrip("-")
