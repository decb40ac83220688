"""A Hugging Face speech model, cut at a layer, that hears clips of different lengths in one batch.

Given a folder, transformers lets its config choose a pickled weights file or kernels to download.
So the weights are read here, as safetensors, and the config is passed on without such choices.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from torchcrowd.data.locating import digest_of
from torchcrowd.devices import float32_precision
from torchcrowd.errors import InputError, first_line, listing
from torchcrowd.features.options import RECOMMENDED_ENCODER
from torchcrowd.features.whisper import PackedLayer, whisper_states

try:
    import huggingface_hub
    import transformers
    from huggingface_hub.errors import LocalEntryNotFoundError
except ImportError as error:
    raise InputError(
        'An encoder needs transformers. In the checkout, run: pip install ".[encoder]"'
    ) from error

CHOICES_OF_CODE = re.compile("implementation|quantization|transformers_weights|auto_map")

WAVEFORM = "Wav2Vec2FeatureExtractor"
# A mask hides padding from every layer of these but their first norm. Others mix it in by pooling
# or convolutions.
MASKED_MODELS = ("wav2vec2", "hubert", "wavlm")
WAVEFORM_EPS = 1e-7  # as in its feature extractor
UNMASKED_PARTS = ("add_adapter", "conv_pos_batch_norm")

_passed_states = ContextVar[list[Tensor]]("passed_states")  # of the forward pass on this thread

SETTINGS_FILES = ["config.json", "*processor_config.json"]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]


class SpeechEncoder(nn.Module):
    """A model's `outputs` layers side by side, or a CTC model's probabilities if there are none.

    `identity` has the digests of its files.
    `rate` is the sample rate that it hears; it gives `per_second` frames of `dims` values. If it
    `masks` or `is_whisper`, the clips of a batch may differ in length, and each gets the states
    that it would get alone.
    """

    def __init__(self, name: str, outputs: tuple[int, ...], identity: tuple[str, ...]) -> None:
        super().__init__()
        # On a CPU, PyTorch keeps a plan for each length that a convolution meets. Over 100 clips of
        # wav2vec 2.0 base, memory grew by 880 MB with the default 1,024 plans, and by 110 MB with
        # 16. Only the environment sets the limit, before the process's first convolution.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "16")

        config = read_config(name)
        self.extractor = transformers.AutoFeatureExtractor.from_pretrained(
            model_folder(name), config=config, trust_remote_code=False
        )
        self.model = _load_model(name, config, with_ctc_head=not outputs)
        self.outputs = outputs
        self.depth = config.num_hidden_layers
        self.top = max(outputs, default=self.depth)
        self.is_whisper = config.model_type == "whisper"
        if self.is_whisper:
            self.model.layers = nn.ModuleList(map(PackedLayer, self.model.layers[: self.top]))
        elif inner := [layer for layer in outputs if layer < self.depth]:
            stack = self._stack(self.depth)
            for layer in inner:
                hook = partial(_keep_input, is_last=layer == self.top)
                stack[layer].register_forward_pre_hook(hook, with_kwargs=True)
            del stack[self.top + 1 :]
        self.identity = identity
        self.rate: int = self.extractor.sampling_rate
        self.kind = type(self.extractor).__name__
        has_unmasked_part = any(getattr(config, part, False) for part in UNMASKED_PARTS)
        self.masks = (
            self.kind == WAVEFORM and config.model_type in MASKED_MODELS and not has_unmasked_part
        )

        # The states of a second of silence, and of some more, show the frames' rate and width. An
        # adapter's frames are so long that a second holds no whole number of them.
        second = torch.zeros(self.rate, device="cpu")
        more = 4 if getattr(config, "add_adapter", False) else 1
        (one,), (longer,) = self([second]), self([second.repeat(1 + more)])
        # Whisper's feature extractor, which other models borrow, pads to `chunk_length` seconds.
        fixed_seconds = getattr(self.extractor, "chunk_length", np.inf)
        self.per_second = (len(longer) - len(one)) / more or len(one) / fixed_seconds
        self.dims: int = one.shape[-1]
        if not self.per_second:
            raise InputError(
                f"--encoder {name} does not give frames in time. Use a model like wav2vec 2.0 or "
                "Whisper."
            )

    @property
    def layers(self) -> nn.ModuleList:
        """The transformer layers that are run."""
        if self.is_whisper:
            return self.model.layers
        return self._stack(min(self.top + 1, self.depth))[: self.top]

    def train(self, mode: bool = True) -> Self:
        """The model stays in evaluation mode, or it could skip the layer that ends the pass."""
        self.training = mode
        return self

    def forward(self, waves: Sequence[Tensor], width: int = 0) -> list[Tensor]:
        """Each wave's states [frames, dims]. They are padded to `width` samples."""
        if self.is_whisper:
            if width:
                waves = [pad(wave, (0, width - len(wave))) for wave in waves]
            return whisper_states(self.model, self.extractor, waves, self.outputs).split()
        lengths = [len(wave) for wave in waves]
        width = max(width, *lengths)
        batch = pad_sequence(list(waves), batch_first=True)
        # cuDNN's default, TF32, would move the states by 1e-3, in a cache that the CPU shares. The
        # setting's lock also keeps other threads from meeting the hook of `_masked_states`.
        convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        with float32_precision(convolutions, "ieee") if batch.is_cuda else nullcontext():
            if self.masks and min(lengths) < width:
                return self._masked_states(pad(batch, (0, width - batch.shape[1])), lengths)
            return list(self._states(self._inputs(batch)))

    def _inputs(self, batch: Tensor) -> Tensor:
        """What the model's feature extractor gives, made on the device for the common kind."""
        if self.kind == WAVEFORM:
            if not self.extractor.do_normalize:
                return batch
            return layer_norm(batch, batch.shape[1:], eps=WAVEFORM_EPS)
        if batch.requires_grad:
            raise InputError(
                f"This encoder's {self.kind} cannot pass gradients to a waveform. Detach the "
                "waveforms."
            )
        prepared = self.extractor(
            list(batch.cpu().numpy()), sampling_rate=self.rate, return_tensors="np"
        )
        return torch.from_numpy(prepared[self.extractor.model_input_names[0]]).to(batch.device)

    def _states(self, inputs: Tensor, **mask: Tensor) -> Tensor:
        states: list[Tensor] = []
        before = _passed_states.set(states)
        try:
            output = self.model(inputs.to(self.model.dtype), **mask)
            states.append(output.last_hidden_state if self.outputs else output.logits.softmax(-1))
        except _LayerReachedError:
            pass
        finally:
            _passed_states.reset(before)
        if states[0].shape != states[-1].shape:
            raise InputError(
                f"This encoder's last layer has another frame rate or width than the others. Pass "
                f"--layer {self.depth} alone, or leave it out."
            )
        return torch.cat(states, dim=-1).to(inputs.dtype)

    def _masked_states(self, batch: Tensor, lengths: list[int]) -> list[Tensor]:
        config, counts = self.model.config, [np.array(lengths)]
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            counts.append((counts[-1] - kernel) // stride + 1)
        heard = _within(counts[0], batch)
        if self.extractor.do_normalize:
            batch = _standardised(batch, heard, WAVEFORM_EPS) * heard

        def norm_without_padding(norm: Any, given: tuple[Tensor], _: Tensor) -> Tensor:
            """It has a group for each channel, and so standardises each over time."""
            scaled = _standardised(given[0], _within(counts[1], given[0])[:, None], norm.eps)
            return torch.addcmul(norm.bias[:, None], scaled, norm.weight[:, None])

        norms = [part for part in self.model.modules() if isinstance(part, nn.GroupNorm)]
        with norms[0].register_forward_hook(norm_without_padding) if norms else nullcontext():
            states = self._states(batch, attention_mask=heard.long())
        return [frames[:count] for frames, count in zip(states, counts[-1].tolist(), strict=True)]

    def _stack(self, length: int) -> nn.ModuleList:
        for name, part in self.model.named_modules():
            is_named = name.split(".")[-1] in ("layers", "layer")
            if is_named and isinstance(part, nn.ModuleList) and len(part) == length:
                return part
        raise InputError(
            f"This encoder's layers cannot be told apart. Pass --layer {self.depth} to use its "
            "output."
        )


def load_encoder(name: str, outputs: tuple[int, ...]) -> SpeechEncoder:
    """The last one loaded is kept and shared, until its files are saved again."""
    paths = _files_in(model_folder(name), SETTINGS_FILES) + weight_files(name)
    with _loading(name), _quietly():
        return _kept_encoder(name, outputs, tuple(map(digest_of, paths)))


_kept_encoder = lru_cache(maxsize=1)(SpeechEncoder)


def _load_model(name: str, config: Any, *, with_ctc_head: bool) -> Any:
    """Frozen, and without a decoder."""
    kinds, remedy = transformers.MODEL_MAPPING, "Use a complete speech model"
    if with_ctc_head:
        kinds = transformers.MODEL_FOR_CTC_MAPPING
        remedy = "--posteriorgram needs a model trained with CTC"
    kind = kinds.get(type(config), None)
    if getattr(kind, "main_input_name", None) not in ("input_values", "input_features"):
        raise ValueError(f"it is a {config.model_type} model. {remedy}.")
    weights = {key: value for path in weight_files(name) for key, value in load_file(path).items()}
    if config.model_type == "whisper":  # the decoder is never run, and a classifier has none
        kind = transformers.models.whisper.modeling_whisper.WhisperEncoder
        weights = _under("encoder.", _under("model.", weights))
    model, report = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    if absent := sorted(key for key in report["missing_keys"] if "masked_spec_embed" not in key):
        raise InputError(f"--encoder {name} has no weights for {listing(absent, 3)}. {remedy}.")
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    # A weight norm cannot be pickled, and nor can the hook that it leaves.
    for part in list(filter(parametrize.is_parametrized, model.modules())):
        parametrize.remove_parametrizations(part, "weight")._load_state_dict_pre_hooks.clear()
    return model.requires_grad_(False).eval()


def _under(prefix: str, weights: dict) -> dict:
    """The weights of the part that has this prefix; all of them if there is no such part."""
    part = {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}
    return part or weights


def read_config(name: str) -> Any:
    """The architecture, which has `num_hidden_layers`, without any field that chooses code."""

    def without_code(fields: dict) -> dict:
        return {key: value for key, value in fields.items() if not CHOICES_OF_CODE.search(key)}

    path = model_folder(name) / "config.json"
    with _loading(name), _quietly():
        fields = json.loads(path.read_bytes(), object_hook=without_code)
        if (kind := fields.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers does not know the model type {kind}.")
        config = transformers.AutoConfig.for_model(**fields)
        if not hasattr(config, "num_hidden_layers"):
            raise ValueError(f"a {kind} model has no stack of layers.")
        return config


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the progress bar and the list of unused weights that transformers prints."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


class _LayerReachedError(Exception):
    """Ends the forward pass early, whatever the architecture."""


def _keep_input(layer: nn.Module, positional: tuple, named: dict, *, is_last: bool) -> None:
    _passed_states.get().append(positional[0] if positional else named["hidden_states"])
    if is_last:
        raise _LayerReachedError


def _within(lengths: np.ndarray, values: Tensor) -> Tensor:
    """[clips, time]: which positions on the last axis of `values` are not padding."""
    time = torch.arange(values.shape[-1], device=values.device)
    return time < time.new_tensor(lengths)[:, None]


def _standardised(values: Tensor, within: Tensor, eps: float) -> Tensor:
    """To zero mean and unit variance along the last axis, by the values `within` the clip."""
    weights = (within / within.sum(-1, keepdim=True)).to(values.dtype)
    centred = values - (values * weights).sum(-1, keepdim=True)
    return centred * ((centred.square() * weights).sum(-1, keepdim=True) + eps).rsqrt()


def pinned_name(name: str) -> str:
    """What finds the same weights later and from anywhere: a whole path, or name@commit."""
    if _is_folder(name):
        return str(Path(name).resolve())
    return f"{_repository_and_revision(name)[0]}@{model_folder(name).name}"


def model_folder(name: str) -> Path:
    """A downloaded model is not updated, since graders trained on it rely on its weights."""
    if _is_folder(name):
        return Path(name)
    repository, revision = _repository_and_revision(name)
    patterns = SETTINGS_FILES + WEIGHT_FILES
    fetch = partial(
        huggingface_hub.snapshot_download, repository, revision=revision, allow_patterns=patterns
    )
    with _loading(name):
        with suppress(FileNotFoundError):
            folder = Path(str(fetch(local_files_only=True)))
            if len(_files_in(folder, SETTINGS_FILES)) > 1 and _files_in(folder, WEIGHT_FILES):
                return folder
        try:
            return Path(str(fetch()))
        except LocalEntryNotFoundError as error:
            version = f" --revision {revision}" if revision else ""
            raise InputError(
                f"--encoder {name} has not been downloaded, and Hugging Face does not give it now "
                f"({first_line(error)})\n"
                f"On a machine that is online, run: hf download {repository}{version} --include "
                "'*.json' --include '*.safetensors' --local-dir FOLDER\n"
                "Copy the folder here, and pass --encoder FOLDER. For a model that is already "
                "trained, drop --local-dir and copy the Hub's cache to "
                f"{huggingface_hub.constants.HF_HUB_CACHE}."
            ) from error


def weight_files(name: str) -> list[Path]:
    if paths := _files_in(model_folder(name), WEIGHT_FILES):
        return paths
    repository, revision = (name, None) if _is_folder(name) else _repository_and_revision(name)
    source = repr(Path(repository).as_posix())
    if revision:
        source += f", revision={revision!r}"
    raise InputError(
        f"--encoder {name} has no model.safetensors, and other weight files are not read, since "
        "they can run code. If you trust the checkpoint, convert it in Python, and then pass "
        "--encoder converted:\n"
        "    from transformers import AutoFeatureExtractor, AutoModel\n"
        f"    AutoModel.from_pretrained({source}).save_pretrained('converted')\n"
        f"    AutoFeatureExtractor.from_pretrained({source}).save_pretrained('converted')\n"
        "For --posteriorgram, use AutoModelForCTC in place of AutoModel."
    )


def _files_in(folder: Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn the libraries' failures into one message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"--encoder {name} cannot be loaded: {first_line(error)}\n"
            "Give a folder or a Hugging Face name of a speech model with safetensors weights and "
            "no code of its own."
        ) from error


def _is_folder(name: str) -> bool:
    return name != "auto" and Path(name).is_dir()


def _repository_and_revision(name: str) -> tuple[str, str | None]:
    """The recommended model's bare name is `auto` too: offline, the Hub knows only its commit."""
    if name in ("auto", RECOMMENDED_ENCODER.partition("@")[0]):
        name = RECOMMENDED_ENCODER
    repository, _, revision = name.partition("@")
    return repository, revision or None
