"""Gradients reach the waveform, and an encoder's weights; finite differences are the oracle."""

import pytest
import torch

from torchcrowd import InputError
from torchcrowd.features.extract import extract_features
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.ragged import Ragged
from torchcrowd.features.sets import feature_set, frame_analysis
from torchcrowd.parallel import side_by_side


@pytest.fixture(params=["mfcc", "subband", "encoder", "mfcc frames", "encoder frames"])
def analysis(request):
    name, *frames = request.param.split()
    encoder = request.getfixturevalue("small_encoder") if name == "encoder" else None
    settings = FeatureOptions(rate=16000, encoder=encoder)
    return frame_analysis(settings) if frames else feature_set(name, settings)


@pytest.fixture
def encoder_settings(small_encoder):
    return FeatureOptions(rate=16000, sets=["encoder"], encoder=small_encoder, layer=3)


@pytest.fixture
def two_threads(monkeypatch):
    """With a batch for each clip."""
    monkeypatch.setattr("torchcrowd.features.analysis.batch_samples", lambda device, most: 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def flat(results):
    return torch.cat([result.flatten() for result in results]).nan_to_num()


def assert_slope_is_a_finite_difference(function, directions, step=1e-8):
    """Along `directions` from 0, for a random mixture of `function`'s outputs."""
    distance = torch.zeros((), dtype=torch.float64, requires_grad=True)
    outputs = function([distance * direction for direction in directions])
    with torch.no_grad():
        ahead, behind = (
            function([signed * direction for direction in directions]) for signed in (step, -step)
        )
    differences = (ahead - behind) / (2 * step)
    # Each output counts alike, whatever its units.
    mixture = torch.randn_like(differences) / (differences.abs() + 1)
    (slope,) = torch.autograd.grad(outputs @ mixture, distance)
    assert abs(slope) > 1e-3
    torch.testing.assert_close(slope, differences @ mixture, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("piece_samples", [2**20, 4000], ids=["whole", "in pieces"])
def test_the_waveforms_gradient_is_right(analysis, speech_like, piece_samples):
    torch.manual_seed(0)
    paused = torch.cat(
        [torch.zeros(800), speech_like(0.3), torch.zeros(4000), speech_like(0.9, seed=1)]
    )
    waves = [
        paused,
        speech_like(0.04, seed=2),
        speech_like(0.2, seed=3),
        torch.zeros(2000),
        speech_like(0.01),
    ]
    waves = [wave.double() for wave in waves]
    analysis.double().piece_samples = piece_samples

    def outputs(changes):
        return flat(analysis([wave + change for wave, change in zip(waves, changes, strict=True)]))

    assert_slope_is_a_finite_difference(
        outputs, [torch.randn_like(wave) * (wave != 0) for wave in waves]
    )


@pytest.mark.parametrize("keep_pauses", [False, True])
def test_silence_gives_finite_gradients_and_the_same_values(
    analysis, speech_like, keep_pauses, device
):
    analysis.to(device).keep_pauses = keep_pauses
    waves = [
        torch.cat([speech_like(0.3), torch.zeros(4000)]),
        torch.zeros(3000),
        torch.ones(3),
        torch.zeros(0),
    ]
    waves = [wave.to(device) for wave in waves]
    plain = flat(analysis(waves))
    tracked = flat(analysis([wave.requires_grad_() for wave in waves]))
    tracked.square().sum().backward()
    torch.testing.assert_close(tracked.detach().cpu(), plain.cpu(), atol=1e-4, rtol=1e-4)
    assert not plain.requires_grad
    assert waves[0].grad.any() and all(wave.grad.isfinite().all() for wave in waves[:3])


def test_deltas_of_short_segments_pass_gradcheck():
    values = torch.randn(16, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda rows: Ragged(rows, [6, 10], [1, 2, 3, 4, 6]).deltas().values, values
    )


@pytest.mark.parametrize("name", ["voice", "emobase"])
def test_other_sets_say_that_they_pass_no_gradient(name, speech_like):
    analysis, wave = feature_set(name, FeatureOptions(rate=16000)), speech_like().requires_grad_()
    with pytest.raises(InputError, match=f"{name} set cannot pass gradients"):
        analysis([wave])
    with torch.no_grad():
        assert analysis([wave]).isfinite().any()


def test_the_gradient_of_an_unfrozen_layer_is_right(encoder_settings, speech_like):
    torch.manual_seed(0)
    encoder = feature_set("encoder", encoder_settings).double()
    waves = [speech_like(0.5).double(), speech_like(0.3, seed=1).double()]
    top = {id(weight) for weight in encoder.layers[-1].parameters()}
    weights = {name: weight for name, weight in encoder.named_parameters() if id(weight) in top}

    def outputs(changes):
        moved = {
            name: weights[name] + change for name, change in zip(weights, changes, strict=True)
        }
        return flat(torch.func.functional_call(encoder, moved, (waves,)))

    assert len(encoder.layers) == 3
    assert_slope_is_a_finite_difference(
        outputs, [torch.randn_like(weight) for weight in weights.values()]
    )


def test_training_an_encoder_changes_no_other(
    encoder_settings, speech_like, saved_clip, empty_cache, two_threads
):
    waves = [speech_like(0.5), speech_like(0.3, seed=1)]
    encoder = feature_set("encoder", encoder_settings).train()
    before = encoder(waves)
    encoder.layers[-2:].requires_grad_()
    with torch.no_grad():
        assert torch.equal(encoder(waves), before)
    encoder(waves).square().sum().backward()
    torch.optim.SGD(encoder.parameters(), lr=0.1).step()

    assert not torch.allclose(encoder(waves), before, atol=1e-2)
    assert torch.equal(feature_set("encoder", encoder_settings)(waves), before)
    table = extract_features([saved_clip("a", waves[0])], encoder_settings, device="cpu")
    torch.testing.assert_close(torch.tensor(table.to_numpy()), before[:1], atol=1e-3, rtol=0)


def test_threads_follow_no_grad(two_threads):
    with torch.no_grad():
        assert not any(
            side_by_side(lambda _: torch.is_grad_enabled(), range(4), torch.device("cpu"))
        )
