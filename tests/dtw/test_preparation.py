import numpy as np
import pytest
import torch

from torchcrowd import InputError, discover, dtw, search
from torchcrowd.dtw.tracks import activity, activity_edges, merge_frames, runs_of


def test_a_sliding_mean_follows_a_change_of_speaker_and_ignores_pauses(meta_default):
    rng = np.random.default_rng(0)
    frames = torch.tensor(
        np.r_[rng.normal(4, 3, (4000, 2)), rng.normal(-4, 3, (4000, 2))], dtype=torch.float32
    )
    speech = np.arange(8000) % 400 < 200
    frames[~speech] = -50
    before = frames.clone()
    with meta_default:
        (found,) = dtw.normalise([frames], [speech])
    for part in (slice(0, 3000), slice(5000, 8000)):
        assert abs(found[part][speech[part]].mean()) < 0.25
    assert abs(found[speech].std() - 1) < 0.02 and torch.equal(frames, before)


def test_the_mask_follows_the_level_and_bridges_short_gaps():
    rng = np.random.default_rng(1)
    energy = rng.normal(-12, 0.1, 4000)
    words = [[start, start + 80] for start in range(50, 3900, 200)]
    for start, end in words:
        energy[start:end] += 8
        energy[start + 30 : start + 38] -= 8
    energy[150:170] += 3.3  # a faint noise just after a word
    energy[2000:] -= 3
    assert runs_of(dtw.speech_mask(energy)).tolist() == words
    assert dtw.speech_mask(np.zeros(50)).all() and not len(dtw.speech_mask([]))


def test_merging_shrinks_steady_sounds_and_keeps_changing_ones(meta_default):
    frames = torch.tensor(
        np.r_[np.ones((50, 8)), np.random.default_rng(2).normal(size=(50, 8))], dtype=torch.float32
    )
    with meta_default:
        edges = activity_edges(activity(frames, np.ones(100)), 0.4, 2)
        merged = merge_frames(frames, edges)
    assert np.diff(edges)[1:9].mean() == 5 and np.diff(edges)[-40:].max() <= 2
    np.testing.assert_allclose(
        merged, [part.mean(0) for part in np.split(frames.numpy(), edges[1:-1])], atol=1e-6
    )


def test_the_projection_discounts_what_differs_between_sayings(meta_default):
    rng = np.random.default_rng(3)
    lexicon, spread = rng.normal(size=(12, 20, 10)).repeat(3, 1), np.r_[[0.1] * 8, 1.0, 1.0]
    sayings = [
        word + spread * rng.normal(size=(20, 10)).repeat(3, 0) for _ in range(8) for word in lexicon
    ]
    with meta_default:
        projection = dtw.learn_projection(sayings, device="cpu")
    first, second = (
        torch.tensor(np.concatenate(sayings[k : k + 12]), dtype=torch.float32) for k in (0, 12)
    )
    before, after = (
        1 - torch.cosine_similarity(f(first), f(second)).mean() for f in (torch.clone, projection)
    )
    assert after < before / 2
    assert dtw.learn_projection([rng.normal(size=(900, 10))]) is None


@pytest.mark.parametrize("width", [13, 80])
def test_prepared_tracks_give_seconds_and_leave_the_arrays_alone(width, device):
    arrays = np.random.default_rng(4).normal(size=(2, 200, width)).astype(np.float32).repeat(4, 1)
    arrays[1, 500:580] = arrays[0, 100:180]
    recordings = [*torch.tensor(arrays, device=device), torch.zeros(0, width, device=device)]
    *tracks, query = dtw.prepare(
        recordings, [recordings[0][100:180]], frames_per_second=200, mfcc=True, project=False
    )
    hits = search([query], tracks, 2).sort_values("item")
    np.testing.assert_allclose(
        hits[["item", "start", "end"]], [[0, 0.5, 0.9], [1, 2.5, 2.9]], atol=0.05
    )
    pairs = discover(dtw.prepare(recordings, frames_per_second=200, task="discover")).pairs
    np.testing.assert_allclose(
        pairs.iloc[0, :6].astype(float), [0, 0.5, 0.9, 1, 2.5, 2.9], atol=0.05
    )
    np.testing.assert_array_equal(torch.stack(recordings[:2]).cpu(), arrays)
    with pytest.raises(InputError, match='task="discover"'):
        discover(tracks)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recordings": []}, "no recordings"),
        ({"queries": [np.ones((9, 2))]}, "differ in width"),
        ({"log_energy": [np.ones(49)]}, "log_energy must hold"),
        ({"task": "align"}, "discover"),
        ({"frames_per_second": 0}, "above 0"),
        ({"normalise_seconds": 0}, "above 0"),
    ],
)
def test_bad_preparation_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        dtw.prepare(**{"recordings": [np.ones((50, 3))]} | arguments)
