"""Finding a pretrained model's files: in a folder, among earlier downloads, or on the Hugging Face
Hub.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from torchcrowd.errors import InputError, first_line
from torchcrowd.features.options import RECOMMENDED_ENCODER
from torchcrowd.parallel import Progress

NOT_INSTALLED = 'An encoder needs transformers. In the checkout, run: pip install ".[encoder]"'
try:
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils import tqdm
except ImportError as error:
    raise InputError(NOT_INSTALLED) from error

SETTINGS_FILES = ["config.json", "*processor_config.json"]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]


def pinned_name(name: str, progress: Progress | None = None) -> str:
    """What finds the same weights later and from anywhere: a folder's whole path, or name@commit.

    A first download reports to `progress`, or else shows the Hub's own bars.
    """
    if _is_folder(name):
        return str(Path(name).resolve())
    return f"{_repository_and_revision(name)[0]}@{model_folder(name, progress).name}"


def model_folder(name: str, progress: Progress | None = None) -> Path:
    """A downloaded model is not updated, since graders trained on it rely on its weights."""
    if _is_folder(name):
        return Path(name)
    repository, revision = _repository_and_revision(name)
    patterns = SETTINGS_FILES + WEIGHT_FILES
    fetch = partial(
        huggingface_hub.snapshot_download, repository, revision=revision, allow_patterns=patterns
    )
    with loading(name):
        with suppress(FileNotFoundError):
            folder = Path(str(fetch(local_files_only=True)))
            if len(files_in(folder, SETTINGS_FILES)) > 1 and files_in(folder, WEIGHT_FILES):
                return folder
        try:
            return Path(str(fetch(tqdm_class=progress and _reporting_to(progress, repository))))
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
    if paths := files_in(model_folder(name), WEIGHT_FILES):
        return paths
    repository, revision = (name, None) if _is_folder(name) else _repository_and_revision(name)
    source = repr(Path(repository).as_posix()) + (f", revision={revision!r}" if revision else "")
    raise InputError(
        f"--encoder {name} has no model.safetensors, and other weight files are not read, since "
        "they can run code. If you trust the checkpoint, convert it in Python, and then pass "
        "--encoder converted:\n"
        "    from transformers import AutoFeatureExtractor, AutoModel\n"
        f"    AutoModel.from_pretrained({source}).save_pretrained('converted')\n"
        f"    AutoFeatureExtractor.from_pretrained({source}).save_pretrained('converted')\n"
        "For --posteriorgram, use AutoModelForCTC in place of AutoModel."
    )


def files_in(folder: Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the libraries' failures into one message."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"--encoder {name} cannot be loaded: {first_line(error)}\n"
            "Give a folder or a Hugging Face name of a speech model with safetensors weights and "
            "no code of its own."
        ) from error


def _is_folder(name: str) -> bool:
    return name != "auto" and Path(name).is_dir()


def _repository_and_revision(name: str) -> tuple[str, str | None]:
    repository, _, revision = (RECOMMENDED_ENCODER if name == "auto" else name).partition("@")
    return repository, revision or None


def _reporting_to(progress: Progress, repository: str) -> Any:
    """A class of bars that draws nothing. The Hub keeps several at once, so the furthest counts."""
    furthest = 0

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            nonlocal furthest
            if self.unit == "B" and self.total:
                furthest = max(furthest, self.n)
                progress(
                    f"Downloading megabytes of {repository}",
                    int(furthest // 1e6),
                    int(self.total // 1e6),
                )

    return Bar
