"""Running a request: from its flags to a finished run folder."""

import hashlib
import json
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import torchcrowd
from torchcrowd.execution import Progress, no_progress
from torchcrowd.jobs.context import Context, Outcome
from torchcrowd.jobs.executors import open_executor, task_device
from torchcrowd.jobs.fingerprint import input_paths, input_stamps
from torchcrowd.jobs.placement import run_on_device
from torchcrowd.jobs.run_folder import writing_run
from torchcrowd.jobs.schema.commands import build_config
from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.jobs.schema.files import Request, config_text, settings_of
from torchcrowd.report.page import render_page

Job = Callable[[Any, Context], Outcome]

# These change where and how fast a run goes, not what it finds, so changing them keeps its checkpoints.
INCIDENTAL = ("device", "cluster", "report_audio")
EXCERPTS = "excerpts"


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
    job = import_module(f"torchcrowd.jobs.{request.command}").run
    return execute(job, request, run_key(request.command, config), input_paths(config), listener)


def execute(job: Job, request: Request, key: str, inputs: list[Path], listener: Listener) -> Finished:
    """Give a job its context, and add the files that every run folder holds."""
    config = build_config(request.command, request.flags)
    out = config.out or Path("runs", request.command).absolute()
    device = task_device(config.device)
    notes: list[str] = []
    cautions: list[str] = []
    with (
        writing_run(out, key, overwrite=config.overwrite, inputs=inputs, warn=listener.warn) as workspace,
        open_executor(config.device, config.cluster) as executor,
    ):
        context = Context(
            folder=workspace.output,
            scratch=workspace.scratch,
            device=device,
            executor=executor,
            progress=listener.progress,
            say=_recording(listener.say, notes),
            warn=_recording(listener.warn, cautions),
        )
        outcome, used = run_on_device(partial(job, replace(config, out=out)), context, config.device)
        metrics = outcome.metrics | {"headline": outcome.headline, "device": used, "notes": notes, "warnings": cautions}
        files = {
            "config.yaml": config_text(request),
            "metrics.json": json.dumps(_json_values(metrics), indent=2, ensure_ascii=False),
            "report.html": render_page(
                outcome.title,
                outcome.sections,
                notes=notes,
                warnings=cautions,
                audio=workspace.output / EXCERPTS if config.report_audio is None else config.report_audio,
            ),
        }
        for name, text in files.items():
            (workspace.output / name).write_text(text, encoding="utf-8")
    return Finished(out, outcome)


def run_key(command: str, config: RunOptions) -> str:
    """Equal for two runs only if the one may resume the other."""
    settings = {name: value for name, value in settings_of(config).items() if name not in INCIDENTAL}
    identity = [torchcrowd.__version__, command, settings, input_stamps(config)]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _recording(listen: Callable[[str], None], heard: list[str]) -> Callable[[str], None]:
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
