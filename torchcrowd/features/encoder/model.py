"""A Hugging Face speech model, cut at a layer."""

import os
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcrowd.errors import InputError
from torchcrowd.features.encoder.files import load_extractor, load_model, model_depth, model_identity

# On a CPU, PyTorch keeps a plan for each length of input that a convolution meets. Clips all differ in length, and
# the default thousand plans scatter the heap by gigabytes.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
os.environ.setdefault("LRU_CACHE_CAPACITY", "16")


class _LayerReachedError(Exception):
    """Ends the forward pass early, whatever the architecture, and carries the states out."""


class SpeechEncoder(nn.Module):
    """A model up to `layer`, or a CTC model's output probabilities if `layer` is None.

    `rate` is the sample rate that it hears; it gives `per_second` frames of `dims` values.
    """

    def __init__(self, name: str, layer: int | None) -> None:
        super().__init__()
        self.extractor, model = load_extractor(name), load_model(name, with_ctc_head=layer is None)
        self.model = (model.get_encoder() if model.config.is_encoder_decoder else model).eval()
        self.gives_posteriors = layer is None
        if layer is not None and layer < (depth := model_depth(name)):
            self._stop_at(layer, depth)
        self.identity = model_identity(name)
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
