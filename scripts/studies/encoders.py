"""Which encoder to make the default: `train` on each, for PVQD's Grade and for RAVDESS's emotions.

Usage: scripts/study encoders [ENCODER ...]
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import data_set

import torchcrowd

ENCODERS = ["facebook/wav2vec2-base-960h", "openai/whisper-tiny", "auto"]


def held_out(metric, **flags):
    with tempfile.TemporaryDirectory() as scratch:
        run = torchcrowd.run("train", out=Path(scratch, "run"), **flags)
        return json.loads((run / "metrics.json").read_bytes())["headline"][metric]


if __name__ == "__main__":
    voices, emotions = data_set("pvqd"), data_set("ravdess")
    pvqd = {
        "audio": voices / "audio",
        "labels": voices / "ratings.csv",
        "scale": "ordinal",
        "skip_missing": True,
    }
    for name in sys.argv[1:] or ENCODERS:
        scores = [
            held_out("correlation", **pvqd, sets=sets, encoder=name)
            for sets in ("encoder", "voice,encoder")
        ]
        scores.append(
            held_out("accuracy", audio=emotions / "manifest.csv", sets="encoder", encoder=name)
        )
        print(f"| `{name}` |", *(f"{score:.3f} |" for score in scores), flush=True)
