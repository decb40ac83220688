"""A room's noise is taken out of new recordings, unless noise is what is rated."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import butter, sosfilt
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

import torchcrowd
from torchcrowd.data.audio import write_wav
from torchcrowd.data.voices import RATE, graded_vowel
from torchcrowd.grading import denoising
from torchcrowd.grading.denoising import Denoiser, in_a_room

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training data")


def with_hiss(wave, snr, rng, order=2, band=(300, 5000)):
    """A band of noise, by default none of the kinds that are learnt from."""
    hiss = sosfilt(butter(order, band, "band", fs=RATE, output="sos"), rng.normal(size=len(wave)))
    return wave + hiss * wave.std() / hiss.std() * 10 ** (-snr / 20)


def trained(folder, waves, labels, **flags):
    for number, wave in enumerate(waves):
        write_wav(folder / f"v{number}.wav", wave / np.abs(wave).max() / 2, RATE)
    items = [f"v{number}" for number in range(len(waves))]
    pd.DataFrame({"item": items, "label": labels}).to_csv(folder / "labels.csv", index=False)
    inputs = {"audio": folder, "labels": folder / "labels.csv", "scale": "continuous"}
    return torchcrowd.train(torchcrowd.TrainOptions(**inputs, **{"folds": 0} | flags), device="cpu")


def test_the_change_is_that_of_scikit_learn_and_a_fold_hides_its_copies_too():
    rng = np.random.default_rng(0)
    clips, original, fold = rng.normal(size=(30, 4)), np.arange(50) % 25, np.arange(30) % 3
    copies = clips[original] + rng.random((50, 1)) * [3, 1, 0, 0]
    denoiser, denoised = Denoiser.fit(clips, copies, original, fold)
    points, of_clip = np.r_[clips, copies], np.r_[:30, original]
    kernel = rbf_kernel(points / points.std(0, ddof=1), gamma=denoising.GAMMA / 4)
    target = np.c_[np.arange(80) >= 30, points - clips[of_clip]]

    def change(kept):
        peer = KernelRidge(denoising.PENALTY, kernel="precomputed")
        estimate = peer.fit(kernel[kept][:, kept], target[kept]).predict(kernel[:, kept])
        return denoising.GAIN * (estimate[:, :1] + denoising.SUSPICION).clip(0, 1) * estimate[:, 1:]

    np.testing.assert_allclose(
        denoiser.change(torch.tensor(points)), change(slice(None)), atol=1e-3
    )
    wanted = clips - change(fold[of_clip] != 1)[:30]
    np.testing.assert_allclose(denoised[fold == 1], wanted[fold == 1], atol=1e-3)


@pytest.mark.parametrize(("samples", "rate"), [(128, 250_000), (4096, 8000), (9000, 16000)])
def test_a_room_keeps_the_length_and_adds_at_most_the_clips_own_power(samples, rate):
    rng = np.random.default_rng(0)
    wave = np.sin(np.arange(samples) / 5)
    added = np.array([in_a_room(wave, rate, rng) - wave for _ in range(40)])
    snr = 20 * np.log10(wave.std() / added.std(1))
    assert 0 <= snr.min() < 10 and 20 < snr.max() <= 32


@pytest.mark.filterwarnings("error")
def test_a_silent_clip_stays_silent_in_any_room():
    rng = np.random.default_rng(0)
    assert not any(in_a_room(np.zeros(500), 16000, rng).any() for _ in range(20))


def test_noise_moves_grades_less_and_is_marked_and_the_saved_module_agrees(tmp_path, device):
    rng = np.random.default_rng(0)
    severity = rng.uniform(0, 3, 60)
    waves = [graded_vowel(rng, level) for level in severity]
    flags = {"sets": ["mfcc", "voice"]}
    plain = trained(tmp_path, waves, severity, denoise=False, **flags).grader
    trained(tmp_path, waves, severity, **flags).grader.save(tmp_path / "model")
    robust = torchcrowd.load(tmp_path / "model", device)

    healthy = [graded_vowel(rng, 0.3) for _ in range(10)]
    noisy = [with_hiss(wave, 18, rng) for wave in healthy]
    (plain_before, plain_after), (before, after) = (
        [model.predict(waves, rate=RATE) for waves in (healthy, noisy)] for model in (plain, robust)
    )
    plain_shift = (plain_after.expected - plain_before.expected).mean()
    assert plain_shift > 0.3 and abs((after.expected - before.expected).mean()) < plain_shift / 2
    assert after.unfamiliar.str.contains("noise").mean() > 0.5 > (before.unfamiliar != "").mean()
    outputs = robust(robust.measure(noisy, rate=RATE)).detach().cpu()
    np.testing.assert_allclose(outputs, after.expected, atol=1e-4)


def test_it_turns_itself_off_where_noise_is_rated_and_no_fold_sees_held_out_copies(
    tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    snr = rng.uniform(8, 35, 60)
    waves = [
        with_hiss(
            graded_vowel(rng, rng.uniform(0, 1)), level, rng, 1, [10, 10 ** rng.uniform(1.5, 3.8)]
        )
        for level in snr
    ]
    fit, sizes = Denoiser.fit, []
    monkeypatch.setattr(
        Denoiser, "fit", lambda *arrays: sizes.append(tuple(map(len, arrays[:2]))) or fit(*arrays)
    )
    training = trained(tmp_path, waves, snr, sets=["mfcc"], folds=2)
    (part,) = training.grader.blend.components
    assert not part.denoiser.is_active
    assert training.evaluations["label"].scores["model"]["correlation"]["value"] > 0.6
    assert sizes == [(60, 240), (30, 120), (30, 120)]
