"""`--export` and `--add_to`, for every command that finds spans."""

from collections.abc import Sequence

import pandas as pd

from torchcrowd.data.annotations.marks import OwnFile
from torchcrowd.data.annotations.own_files import find_own_files
from torchcrowd.data.annotations.writing import write_annotations
from torchcrowd.data.audio import Clip
from torchcrowd.data.options import ExportOptions
from torchcrowd.errors import listing
from torchcrowd.options import subset
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import RunOptions


class Exporter:
    """Make it before the work starts, so that a wrong --add_to is refused at once.

    `clips` are those of --audio.
    """

    def __init__(self, config: ExportOptions, context: Context, clips: Sequence[Clip]) -> None:
        self.formats, self.context = config.export, context
        # The run's folder is renamed at the end, and ELAN's relative link needs its final place.
        out = subset(config, RunOptions).out
        self.home = out and out / "annotations"
        self.own_files: list[OwnFile] = []
        if config.add_to is not None:
            self.own_files, strays = find_own_files(
                config.add_to, (clip.path for clip in clips), config
            )
            if strays:
                context.warn(
                    f"{len(strays):,} files of --add_to belong to no recording ({listing(strays)})."
                )

    def write(self, spans: pd.DataFrame) -> None:
        """`spans` are as `write_annotations` takes them."""
        if self.formats or self.own_files:
            folder = self.context.folder / "annotations"
            write_annotations(spans, folder, self.formats, home=self.home, add_to=self.own_files)
