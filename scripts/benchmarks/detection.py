"""The learnt detector: its scan beside BirdNET's, its memory, and a GPU beside the CPU.

BIRDNET_MODEL names BirdNET 2.4's FP32 .tflite file.
"""

import os
import subprocess
import sys
import tempfile
from copy import deepcopy
from pathlib import Path

import pandas as pd
import torch

import torchcrowd
from benchmarks.events import RATE, peak_megabytes, write_recording
from benchmarks.harness import LIMIT, Measurement, MissingData, run_command, timed
from torchcrowd.data.audio import Clip
from torchcrowd.data.storage import Checkpoint
from torchcrowd.events.fitting import Fit, Frames, fit_together
from torchcrowd.events.network import CallDetector, propose, stream_levels
from torchcrowd.events.scoring import score_events
from torchcrowd.parallel import no_progress

FILES, MINUTES = 12, 10
FOLDS = 5
# No more than BirdNET must do: it neither resamples nor writes a table.
BIRDNET_SCRIPT = """
import pathlib, sys, soundfile
from ai_edge_litert.interpreter import Interpreter
model = Interpreter(sys.argv[1], num_threads=int(sys.argv[3]))
model.allocate_tensors()
heard, scores = model.get_input_details()[0]["index"], model.get_output_details()[0]["index"]
for path in pathlib.Path(sys.argv[2]).iterdir():
    for window in soundfile.blocks(path, 144_000, dtype="float32", fill_value=0):
        model.set_tensor(heard, window[None])
        model.invoke()
        model.get_tensor(scores).argmax()
"""


def trained(folder: Path, device: torch.device) -> Path:
    write_recording(folder / "marked.wav", 2).to_csv(folder / "marks.csv", index=False)
    flags = {"detect": True, "folds": 0, "steps": 60, "device": str(device)}
    return torchcrowd.run("train", audio=folder / "marks.csv", out=folder / "model", **flags)


def a_folder(device: torch.device) -> list[Measurement]:
    if not (birdnet := os.environ.get("BIRDNET_MODEL")):
        raise MissingData("Set BIRDNET_MODEL to BirdNET's .tflite file.")
    with tempfile.TemporaryDirectory() as name:
        folder, audio = Path(name), Path(name, "audio")
        audio.mkdir()
        truth = pd.concat(
            write_recording(audio / f"{k}.wav", MINUTES).assign(item=k) for k in range(FILES)
        )
        words = "predict", trained(folder, device), "--audio", audio, "--detect", "true"
        ours, _ = timed(
            lambda: run_command(*words, "--device", device, "--out", folder / "out"), 1, warm=False
        )
        assert score_events(pd.read_csv(folder / "out/events.csv"), truth)["event_f"] > 0.95
        peer = [sys.executable, "-c", BIRDNET_SCRIPT, birdnet, audio, str(torch.get_num_threads())]
        theirs, _ = timed(lambda: subprocess.run(peer, check=True), 1, warm=False)
    return [Measurement("scan two hours, as a command", ours, theirs, "BirdNET on LiteRT")]


def ten_hours(device: torch.device) -> list[Measurement]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_recording(folder / "night.wav", 600)
        words = "predict", trained(folder, device), "--audio", folder / "night.wav"
        peak = peak_megabytes(
            *words, "--detect", "true", "--device", device, "--out", folder / "out"
        )
    return [Measurement("memory, scanning a file of ten hours", peak, 2000, LIMIT, "MB")]


def seconds_a_step(device: torch.device, steps: int) -> float:
    """Of all the folds, with whatever must be set up and saved."""
    network = CallDetector(3, RATE, 0.12, (1000, 12_000)).to(device)
    with tempfile.TemporaryDirectory() as name:
        path, frames = Path(name, "marked.wav"), Frames(Path(name, "levels"))
        marks = write_recording(path, FOLDS)
        marks["kind"] = pd.factorize(marks.label)[0] + 1
        known = pd.DataFrame(
            [(60 * k, 60 * k + 60, k) for k in range(FOLDS)], columns=["start", "end", "fold"]
        )
        frames.add(network, Clip("0", path), marks, known)
        frames.finish(device)

        def fit() -> None:
            fits = [Fit(deepcopy(network), frames, fold, steps) for fold in range(FOLDS)]
            fit_together(fits, 0, Checkpoint(None), "", no_progress)

        return timed(fit, 1)[0] / steps


def on_a_gpu(device: torch.device) -> list[Measurement]:
    if device.type != "cuda":
        return []
    training = [seconds_a_step(device, 1000), seconds_a_step(torch.device("cpu"), 20)]
    network = CallDetector(3, RATE, 0.12, (1000, 12_000)).to(device)
    blocks = torch.randn(3600 * RATE).split(2**22)
    scanning, _ = timed(
        lambda: [propose(network, *batch).cpu() for batch in stream_levels(network, blocks)]
    )
    return [
        Measurement(f"a training step of {FOLDS} folds", *training, "the CPU"),
        Measurement("scan a decoded hour, against 20,000 times real time", scanning, 0.18, LIMIT),
    ]


def detector_outputs(device: torch.device) -> torch.Tensor:
    torch.manual_seed(0)
    network, waves = CallDetector(3, RATE, 0.12, (1000, 12_000)).eval(), torch.randn(2, 5 * RATE)
    scores, middle, reach = network.to(device)(waves.to(device))
    return torch.cat([scores, middle[..., None], reach], -1)


CASES = [a_folder, ten_hours, on_a_gpu]
DEVICE_CHECKS = [detector_outputs]
