"""What we take from torchaudio, whose library loads only beside a PyTorch of the same build."""

import torch

from torchcrowd.errors import InputError, first_line

__all__ = ["create_dct", "melscale_fbanks", "resample"]


def matching_install(version: str) -> str:
    """The command that mends torchaudio beside this release of PyTorch, such as `2.11.0+cu130`."""
    release, _, build = version.partition("+")
    wanted = "torchaudio==2.11.0" if release.startswith("2.11.") else "torchaudio>2.11.0"
    command = f'pip install --force-reinstall --no-deps "{wanted}"'
    if not build or build.startswith("cu13"):
        return command
    return f"{command} --index-url INDEX, with the index that PyTorch's {build} build came from"


try:
    from torchaudio.functional import create_dct, melscale_fbanks, resample
except (ImportError, OSError, RuntimeError) as error:
    raise InputError(
        f"torchaudio does not match PyTorch {torch.__version__} ({first_line(error)}).\n"
        f"Run: {matching_install(torch.__version__)}"
    ) from error
