"""The flags that every command takes."""

from dataclasses import dataclass
from pathlib import Path

from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    out: Path | None = option(None, "The run folder to write. Default: runs/<command>.")
    overwrite: bool = option(False, "Replace an earlier run in --out, once the new one is complete.")
    seed: int = option(0, "Seeds every random choice.")
    device: str = option(
        "auto", "cpu, cuda, cuda:N, cuda:all (a worker per GPU), or auto: a GPU for the stages that it speeds up."
    )
    cluster: str | None = option(None, "The address of a running Dask scheduler, whose workers share the work.")
    report_audio: bool | None = option(
        None, "true embeds recordings in report.html; false plays none. Default: it plays them from excerpts/."
    )
