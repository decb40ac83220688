"""The flags that `search` and `discover` share."""

from dataclasses import dataclass

from torchcrowd.data.options import AnnotationFormat, AudioOptions
from torchcrowd.features.options import FrameOptions
from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(RunOptions, FrameOptions, AudioOptions):
    """Posteriorgrams and ready-made frames are compared as they are, unless a flag asks for more."""

    frame_rate: float | None = option(None, "Frames a second in ready-made frames. HTK files give their own.")
    energy_column: int | None = option(None, "Column of ready-made frames, from 0, whose log energy shows the pauses.")
    skip_pauses: bool = option(True, "Leave pauses out of the statistics and of discovery, and trim query files.")
    normalise: bool | None = option(None, "Subtract the mean of the nearby speech, and scale. Default: for audio.")
    normalise_seconds: float = option(6.0, "How much speech that sliding mean covers.")
    project: bool | None = option(
        None,
        "Learn a projection from the corpus's own repeats. Default: as --normalise, but not to search with --encoder.",
    )
    merge_frames: bool | None = option(None, "Average neighbouring frames, to about 50 a second. Default: for audio.")
    export: list[AnnotationFormat] = option([], "Also write the results for other tools, such as [textgrid,elan].")
