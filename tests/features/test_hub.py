"""Finding a model's files.

The Hub's cache is a folder of the test's own, and the Hub is never asked.
"""

import shutil
from pathlib import Path

import pytest

from torchcrowd import InputError
from torchcrowd.data.audio import probe
from torchcrowd.features.options import RECOMMENDED_ENCODER, FeatureOptions
from torchcrowd.features.settings import resolve_settings

constants = pytest.importorskip("huggingface_hub.constants")
pretrained = pytest.importorskip("torchcrowd.features.pretrained")
OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def downloaded(tmp_path, monkeypatch, small_encoder):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add(name):
        repository, commit = name.split("@")
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs/main").write_text(commit)
        return shutil.copytree(small_encoder, root / "snapshots" / commit)

    return add


def test_saved_settings_keep_their_weights_when_the_model_moves_on(
    downloaded, saved_clip, speech_like
):
    clip, first = saved_clip("a", speech_like()), downloaded(f"lab/model@{OLD}")
    settings = resolve_settings(
        FeatureOptions(sets=["encoder"], encoder="lab/model"), [clip], [probe(clip.path)]
    )
    second = downloaded(f"lab/model@{NEW}")
    assert (pretrained.model_folder(settings.encoder), pretrained.model_folder("lab/model")) == (
        first,
        second,
    )
    assert pretrained.pinned_name("lab/model@main") == f"lab/model@{NEW}"


def test_auto_is_the_recommended_model_even_beside_a_folder_of_that_name(
    downloaded, tmp_path, monkeypatch
):
    downloaded(RECOMMENDED_ENCODER)
    (tmp_path / "auto").mkdir()
    monkeypatch.chdir(tmp_path)
    assert pretrained.pinned_name("auto") == RECOMMENDED_ENCODER


def test_the_encoder_set_alone_means_auto(downloaded, saved_clip, speech_like):
    downloaded(RECOMMENDED_ENCODER)
    clip = saved_clip("a", speech_like())
    settings = resolve_settings(FeatureOptions(sets=["encoder"]), [clip], [probe(clip.path)])
    assert settings.encoder == RECOMMENDED_ENCODER


def test_what_auto_downloaded_is_found_offline_by_its_name(downloaded):
    folder = downloaded(RECOMMENDED_ENCODER)
    shutil.rmtree(folder.parents[1] / "refs")  # the download of a commit names no branch
    assert pretrained.pinned_name("openai/whisper-base") == RECOMMENDED_ENCODER


def test_offline_the_message_says_how_to_supply_a_folder(downloaded):
    with pytest.raises(
        InputError, match=r"(?s)hf download openai/whisper-base --revision e379.*--encoder FOLDER"
    ):
        pretrained.pinned_name("auto")


def test_the_advised_conversion_works(small_encoder, tmp_path, monkeypatch):
    import torch
    from safetensors.torch import load_file

    path = Path(small_encoder, "model.safetensors")
    weights = {name: values.clone() for name, values in load_file(path).items()}
    torch.save(weights, path.with_name("pytorch_model.bin"))
    path.unlink()
    with pytest.raises(InputError, match="pass --encoder converted") as refusal:
        pretrained.weight_files(small_encoder)
    monkeypatch.chdir(tmp_path)
    exec(
        "\n".join(
            line.strip() for line in str(refusal.value).splitlines() if line.startswith("    ")
        ),
        {},
    )
    torch.testing.assert_close(load_file(*pretrained.weight_files("converted")), weights)
