"""A loaded model as a torch module, and on inputs that are not files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import wavfile

import torchcrowd
from torchcrowd.data.audio import Clip, read_audio
from torchcrowd.data.media import IN_MEMORY

STORED = Path(__file__).parents[1] / "stored/v1"
TABLE_MODELS = ["blend", "continuous", "ensemble", "lda", "majority", "pairwise", "pca", "traits"]
PATHS = sorted((STORED / "audio").iterdir())[:3]

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")


def assert_same_answers(found, wanted):
    pd.testing.assert_frame_equal(
        found.drop(columns="item"), wanted.drop(columns="item"), atol=1e-4
    )


def assert_forward_is_predict(model, x, predictions):
    outputs = model(x.requires_grad_())
    for trait, output in outputs.items() if isinstance(outputs, dict) else [(None, outputs)]:
        rows = predictions if trait is None else predictions[predictions.trait == trait]
        found, wanted = (
            (output, rows.expected)
            if output.ndim == 1
            else (output.softmax(1), rows.filter(regex="^p_"))
        )
        np.testing.assert_allclose(found.detach().cpu(), wanted, atol=1e-6)
        (gradient,) = torch.autograd.grad(output.square().sum(), x, retain_graph=True)
        assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("name", TABLE_MODELS)
def test_arrays_tensors_and_forward_answer_as_the_file_does(name, device):
    model = torchcrowd.load(STORED / "models" / name, device)
    wanted = model.predict(features=STORED / "features.csv")
    values = pd.read_csv(STORED / "features.csv")[model.columns].to_numpy()
    assert_same_answers(model.predict(values), wanted)
    assert_same_answers(model.predict(features=torch.tensor(values, requires_grad=True)), wanted)
    assert_forward_is_predict(model, torch.tensor(values, device=device), wanted)


@pytest.mark.parametrize("scale", ["nominal", "ordinal"])
def test_forward_follows_class_weights_and_gaps(scale, tmp_path):
    rng = np.random.default_rng(0)
    label = rng.choice(3, 90, p=[0.6, 0.3, 0.1])
    table = pd.DataFrame(np.exp(rng.normal(size=(90, 3)) + label[:, None]), columns=list("abc"))
    table = table.mask(rng.random((90, 3)) < 0.05)
    table.assign(label=label).to_csv(tmp_path / "table.csv", index_label="item")
    flags = {"scale": scale, "class_weight": "balanced", "folds": 0, "out": tmp_path / "run"}
    model = torchcrowd.load(torchcrowd.run("train", features=tmp_path / "table.csv", **flags))
    assert_forward_is_predict(model, model.measure(table), model.predict(table))
    assert torch.autograd.gradcheck(
        model, torch.tensor([[1.3, 2.1, 0.7]], dtype=torch.float64, requires_grad=True)
    )


def test_lists_and_waveforms_answer_as_the_files_do(tmp_path):
    model = torchcrowd.load(STORED / "models/voices")
    wanted = model.predict(STORED / "audio").head(len(PATHS))
    pd.testing.assert_frame_equal(model.predict(PATHS), wanted, atol=1e-4)
    assert_forward_is_predict(model, model.measure(PATHS), model.predict(PATHS))

    rate = wavfile.read(PATHS[0])[0]
    pcm = [wavfile.read(path)[1] for path in PATHS]
    assert_same_answers(model.predict(pcm, rate=rate), wanted)
    assert_same_answers(
        model.predict([torch.tensor(wave / 32768)[None] for wave in pcm], rate=rate), wanted
    )
    assert_same_answers(model.predict(pcm[0] / 32768, rate=rate), wanted.head(1))

    wavfile.write(tmp_path / "stereo.wav", rate, np.c_[pcm[0][::-1] // 9, pcm[0]])
    clips = [Clip("right", tmp_path / "stereo.wav", channel=1), Clip("start", PATHS[1], 0.0, 0.25)]
    found = model.predict(clips)
    assert list(found.item) == ["right", "start"]
    assert (found.path[0], found.channel[0], found.end[1]) == (
        str(tmp_path / "stereo.wav"),
        2,
        0.25,
    )
    answers = found.drop(columns=["path", "start", "end", "channel"])
    assert_same_answers(answers, model.predict([pcm[0], pcm[1][: rate // 4]], rate=rate))


@pytest.mark.parametrize(
    ("rate", "channels", "kind"), [(44100, 2, "int16"), (22050, 3, "float32"), (16000, 1, "uint8")]
)
def test_waveforms_are_heard_as_files_are_and_never_written(
    rate, channels, kind, tmp_path, monkeypatch
):
    model = torchcrowd.load(STORED / "models/voices")
    vowel = np.tile(read_audio(Clip("", PATHS[0]), rate), 3)
    quiet = np.random.default_rng(0).normal(0, 1e-3, 7 * rate)
    samples = np.outer([1, -0.5, 0.2][:channels], np.r_[quiet, vowel, quiet])  # one is inverted
    pcm = {"int16": samples * 32767, "uint8": samples * 127 + 128}.get(kind, samples).astype(kind)
    wavfile.write(tmp_path / "0.wav", rate, pcm.T)
    wanted = model.measure(tmp_path / "0.wav")
    events = model.detect(tmp_path / "0.wav", reject=False)

    monkeypatch.setenv("TORCHCROWD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "no such folder"))
    torch.testing.assert_close(model.measure([pcm], rate=rate), wanted, atol=1e-3, rtol=1e-4)
    found = model.detect([pcm], rate=rate, reject=False)
    columns = ["start", "end", "expected"]
    pd.testing.assert_frame_equal(found[columns], events[columns], atol=1e-4)
    assert len(found) and not IN_MEMORY and not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("name", "audio", "rate", "cause"),
    [
        ("voices", np.ones(8000), None, "Pass rate="),
        ("voices", PATHS, 8000, "files state their own"),
        ("voices", np.ones((8000, 2)), 8000, r"Give \[items, samples\]"),
        ("voices", np.arange(8000), 8000, "int64"),
        ("voices", np.full(8000, np.nan), 8000, "NaN"),
        ("voices", np.zeros(8000), 8000, "waveform 0: it is silent"),
        ("voices", np.zeros(0), 8000, "no length"),
        ("voices", Clip("early", PATHS[0], -1.0, 0.2), None, "start"),
        ("voices", [], None, "empty"),
        ("voices", PATHS * 2, None, "List each item once"),
        ("lda", np.ones((3, 99)), None, "in that order"),
    ],
)
def test_bad_input_is_refused(name, audio, rate, cause):
    with pytest.raises(torchcrowd.InputError, match=cause):
        torchcrowd.load(STORED / "models" / name).predict(audio, rate=rate)
