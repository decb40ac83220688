"""BirdNET's embeddings, from its makers' .tflite file. LiteRT runs it, always on the CPU."""

import threading
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcrowd.data.cache import file_digest
from torchcrowd.data.media import file_version
from torchcrowd.devices import MAX_THREADS
from torchcrowd.errors import InputError, first_line
from torchcrowd.features.analysis import FeatureSet, pooled_names
from torchcrowd.features.frontend import Framing, FrontEnd, resample
from torchcrowd.features.options import BIRDNET_RATE, FeatureOptions
from torchcrowd.features.ragged import Ragged

WINDOW_SECONDS, DIMS = 3, 1024
WINDOW = WINDOW_SECONDS * BIRDNET_RATE
SOURCE = (
    "BirdNET 2.4 is audio-model.tflite, in BirdNET_v2.4_tflite.zip at "
    "https://zenodo.org/records/15050749. Its licence is non-commercial."
)


def embed_windows(model: str | Path, wave: Tensor) -> Tensor:
    """[windows, 1024] of a mono wave at 48 kHz, on its device. Silence fills the last window."""
    network, heard, embedding = _network(model)
    rows = []
    for window in wave.detach().cpu().float().split(WINDOW):
        filled = pad(window, (0, WINDOW - len(window)))
        network.set_tensor(heard, filled[None].numpy())
        network.invoke()
        rows.append(network.get_tensor(embedding))
    return torch.from_numpy(np.concatenate(rows)).to(wave.device)


class BirdNet(FeatureSet):
    """The `encoder` set of a .tflite file: the mean embedding of a clip's windows.

    A window counts by how much of it the clip fills.
    """

    sample_seconds = 0.0  # a GPU saves nothing

    def __init__(self, settings: FeatureOptions) -> None:
        super().__init__(settings)
        self.model = Path(str(settings.encoder))
        _network(self.model)
        self.framing, self.reach = Framing(1, WINDOW_SECONDS * self.rate), 1
        self.key = ("encoder", self.rate, file_digest(self.model))
        self.names = pooled_names([f"h{k}" for k in range(DIMS)], "mean")

    def measure(self, front: FrontEnd) -> Ragged:
        """A row for each window: its weight, then its weighted embedding."""
        rows = []
        for wave in front.waves:
            heard = resample(wave if len(wave) else wave.new_zeros(1), self.rate, BIRDNET_RATE)
            weights = heard.new_tensor([[len(part) / WINDOW] for part in heard.split(WINDOW)])
            rows.append(torch.hstack([weights, weights * embed_windows(self.model, heard)]))
        return Ragged.join(rows)

    def summarise(self, rows: Ragged) -> Tensor:
        sums = rows.sum()
        return (sums[:, 1:] / sums[:, :1]).float()


def _network(model: str | Path) -> Any:
    """An interpreter, and where it holds its input and the embedding. Each thread has its own."""
    path = Path(model).resolve()
    if not path.is_file():
        raise InputError(f"--encoder {model}: there is no such file. {SOURCE}")
    return _loaded(path, file_version(path), threading.get_ident())


@lru_cache(maxsize=MAX_THREADS + 1)
def _loaded(path: Path, version: tuple[int, ...], thread: int) -> Any:
    try:
        from ai_edge_litert.interpreter import Interpreter  # an extra
    except ImportError as error:
        raise InputError(
            "BirdNET needs ai-edge-litert, and Python 3.14 or earlier. In the checkout, run: "
            'pip install ".[birdnet]"'
        ) from error
    try:
        with warnings.catch_warnings(action="ignore"):  # of the 100 MB that keeping tensors takes
            network = Interpreter(
                str(path),
                num_threads=torch.get_num_threads(),
                experimental_preserve_all_tensors=True,
            )
        network.allocate_tensors()
        shapes = {part["index"]: list(part["shape"]) for part in network.get_tensor_details()}
        heard = network.get_input_details()[0]["index"]
        embedding = network.get_output_details()[0]["index"] - 1  # just before the species' scores
        if [shapes[heard], shapes.get(embedding)] != [[1, WINDOW], [1, DIMS]]:
            raise ValueError(f"it does not turn {WINDOW_SECONDS} s of sound into {DIMS} values.")
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"--encoder {path} is not BirdNET: {first_line(error)}\n{SOURCE}"
        ) from error
    return network, heard, embedding
