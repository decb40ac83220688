"""Fetching a Hugging Face speech model and cutting it at a layer. Only safetensors are read, and none of its code."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from torchcrowd.errors import InputError, listing
from torchcrowd.features.cache import file_digest

try:
    import transformers
    from huggingface_hub import snapshot_download
except ImportError as error:
    raise InputError('An encoder needs transformers. In the checkout, run: pip install ".[encoder]"') from error

MODEL_FILES = ["*.json", "*.safetensors"]


class _LayerReachedError(Exception):
    """Ends the forward pass early, whatever the architecture, and carries the states out."""


class SpeechEncoder(nn.Module):
    """A model up to `layer`, or a CTC model's output probabilities if `layer` is None.

    `rate` is the sample rate that it hears; it gives `per_second` frames of `dims` values.
    """

    def __init__(self, name: str, layer: int | None) -> None:
        super().__init__()
        folder = model_folder(name)
        kind = transformers.AutoModelForCTC if layer is None else transformers.AutoModel
        with _loading(name), _quietly():
            self.extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
            model, report = kind.from_pretrained(
                folder, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
        if absent := sorted(key for key in report["missing_keys"] if "masked_spec_embed" not in key):
            remedy = "--posteriorgram needs a model trained with CTC" if layer is None else "Use a complete model"
            raise InputError(f"--encoder {name} has no weights for {listing(absent, 3)}. {remedy}.")
        self.model = (model.get_encoder() if model.config.is_encoder_decoder else model).eval()
        self.gives_posteriors = layer is None
        if layer is not None and layer < (depth := model_depth(name)):
            self._stop_at(layer, depth)
        self.identity = tuple(file_digest(path) for pattern in MODEL_FILES for path in sorted(folder.glob(pattern)))
        self.rate: int = self.extractor.sampling_rate

        with torch.no_grad():
            one, two = (self([np.zeros(seconds * self.rate, np.float32)])[0] for seconds in (1, 2))
        # Whisper pads every input to `chunk_length` seconds.
        self.per_second: float = len(two) - len(one) or len(one) / getattr(self.extractor, "chunk_length", np.inf)
        self.dims: int = one.shape[-1]
        if not self.per_second:
            raise InputError(f"--encoder {name} does not give frames in time. Use a model like wav2vec 2.0 or Whisper.")

    def forward(self, waves: list[np.ndarray]) -> Tensor:
        """Waveforms of one length to [waves, frames, dims]."""
        prepared = self.extractor(waves, sampling_rate=self.rate, return_tensors="np")
        values = torch.from_numpy(prepared[self.extractor.model_input_names[0]]).to(self.model.device)
        try:
            output = self.model(values)
        except _LayerReachedError as reached:
            return reached.args[0]
        return output.logits.softmax(-1) if self.gives_posteriors else output.last_hidden_state

    def _stop_at(self, layer: int, depth: int) -> None:
        lists = [part for name, part in self.model.named_modules() if name.split(".")[-1] in ("layers", "layer")]
        stack = next((part for part in lists if isinstance(part, nn.ModuleList) and len(part) == depth), None)
        if stack is None:
            raise InputError(f"This encoder's layers cannot be told apart. Pass --layer {depth} to use its output.")

        def stop(_: nn.Module, positional: tuple, named: dict[str, Any]) -> None:
            raise _LayerReachedError(positional[0] if positional else named["hidden_states"])

        stack[layer].register_forward_pre_hook(stop, with_kwargs=True)
        del stack[layer + 1 :]


load_encoder = lru_cache(maxsize=1)(SpeechEncoder)


@lru_cache
def model_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    with _loading(name):
        return Path(snapshot_download(name, allow_patterns=MODEL_FILES))


def model_depth(name: str) -> int:
    folder = model_folder(name)
    with _loading(name):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).num_hidden_layers


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn the libraries' failures into one message."""
    try:
        yield
    except (OSError, ValueError, AttributeError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"--encoder {name} cannot be loaded: {reason}\n"
            "Give a folder or a Hugging Face name of a speech model with safetensors weights and no code of its own."
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the progress bar and the list of unused weights that transformers prints on every load."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
