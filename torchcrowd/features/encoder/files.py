"""Fetching and reading a Hugging Face speech model, so that a stranger's runs no code.

Given a folder, transformers lets its config choose a pickled weights file or kernels to download. So the weights are
read here, as safetensors, and the config is passed on without such choices.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from torchcrowd.errors import InputError, first_line, listing
from torchcrowd.features.cache import file_digest

try:
    import transformers
    from huggingface_hub import snapshot_download
except ImportError as error:
    raise InputError('An encoder needs transformers. In the checkout, run: pip install ".[encoder]"') from error

SETTINGS_FILES = ["config.json", "*processor_config.json"]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]
CHOICES_OF_CODE = ("implementation", "quantization", "transformers_weights", "auto_map")


def load_model(name: str, *, with_ctc_head: bool) -> Any:
    config, paths = _config(name), _files(_folder(name), WEIGHT_FILES)
    kinds = transformers.MODEL_FOR_CTC_MAPPING if with_ctc_head else transformers.MODEL_MAPPING
    remedy = "--posteriorgram needs a model trained with CTC" if with_ctc_head else "Use a complete speech model"
    with _loading(name), _quietly():
        if not paths:
            raise ValueError("it has no model.safetensors.")
        kind = kinds.get(type(config), None)
        if getattr(kind, "main_input_name", None) not in ("input_values", "input_features"):
            raise ValueError(f"it is a {config.model_type} model. {remedy}.")
        weights = {key: tensor for path in paths for key, tensor in load_file(path).items()}
        model, report = kind.from_pretrained(
            None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
        )
    if absent := sorted(key for key in report["missing_keys"] if "masked_spec_embed" not in key):
        raise InputError(f"--encoder {name} has no weights for {listing(absent, 3)}. {remedy}.")
    return model


def load_extractor(name: str) -> Any:
    """What scales a waveform for the model, or makes its spectrogram."""
    folder = _folder(name)
    with _loading(name), _quietly():
        return transformers.AutoFeatureExtractor.from_pretrained(folder, config=_config(name), trust_remote_code=False)


def model_depth(name: str) -> int:
    config = _config(name)
    with _loading(name):
        return config.num_hidden_layers


def model_identity(name: str) -> tuple[str, ...]:
    return tuple(map(file_digest, _files(_folder(name), SETTINGS_FILES + WEIGHT_FILES)))


@lru_cache
def _folder(name: str) -> Path:
    """A downloaded model is not updated, since graders trained on it rely on its weights."""
    if Path(name).is_dir():
        return Path(name)
    with _loading(name):
        with suppress(FileNotFoundError):
            folder = Path(snapshot_download(name, allow_patterns=SETTINGS_FILES + WEIGHT_FILES, local_files_only=True))
            if len(_files(folder, SETTINGS_FILES)) > 1 and _files(folder, WEIGHT_FILES):
                return folder
        return Path(snapshot_download(name, allow_patterns=SETTINGS_FILES + WEIGHT_FILES))


def _files(folder: Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _config(name: str) -> Any:
    def architecture(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if not any(word in key for word in CHOICES_OF_CODE)}

    path = _folder(name) / "config.json"
    with _loading(name), _quietly():
        fields = json.loads(path.read_bytes(), object_hook=architecture)
        if fields.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers does not know the model type {fields.get('model_type')}.")
        return transformers.AutoConfig.for_model(**fields)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn the libraries' failures into one message."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"--encoder {name} cannot be loaded: {first_line(error)}\n"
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
