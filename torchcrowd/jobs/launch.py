"""Starting any command or config."""

from pathlib import Path
from typing import Any

from torchcrowd.jobs.runner import Finished, Listener, run_job
from torchcrowd.jobs.schema.commands import COMMANDS
from torchcrowd.jobs.schema.files import Request, read_request
from torchcrowd.jobs.schema.unused import check_flags_apply
from torchcrowd.jobs.sweep import run_sweep


def run(job: str | Path, /, **flags: Any) -> Path:
    """Run a command, given by name, or a config file, as the command line would. Returns the run folder."""
    request = Request(str(job), flags) if job in COMMANDS else read_request(Path(job)).overridden(flags)
    return launch(request, Listener()).folder


def launch(request: Request, listener: Listener) -> Finished:
    check_flags_apply(request)
    return (run_sweep if request.sweep else run_job)(request, listener)
