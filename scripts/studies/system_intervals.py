"""How often the 95% intervals of `aggregate --by` cover the truth, in simulated listening tests.

Usage: scripts/study system_intervals [TESTS]
"""

import sys

import numpy as np
import pandas as pd

from torchcrowd import compare_systems

TRUTH = np.array([0.0, 0.0, 0.4, 1.0])
# Listeners, sentences, the share of items that a listener hears, and whether the systems speak the
# same sentences.
DESIGNS = {
    "crossed, 4 listeners": (4, 20, 1, True),
    "crossed, 20 listeners, 5 sentences": (20, 5, 1, True),
    "crossed, 20 listeners, 12 sentences": (20, 12, 1, True),
    "crossed, own sentences": (10, 10, 1, False),
    "sparse, 6 listeners": (6, 40, 0.3, True),
    "sparse, 100 listeners": (100, 50, 0.04, True),
    "sparse, own sentences": (60, 40, 0.05, False),
    "very sparse, 200 listeners": (200, 100, 0.008, True),
}
# SDs of: listener, sentence, listener x system, sentence x system, listener x sentence, noise.
SPREADS = {
    "usual": (0.5, 0.3, 0.25, 0.3, 0.2, 0.6),
    "noise only": (0, 0, 0, 0, 0, 1),
    "offsets only": (1, 0.7, 0, 0, 0, 0.4),
    "strong tastes": (0.3, 0.3, 0.6, 0.6, 0.2, 0.4),
}


def listening_test(rng, listeners, sentences, heard, shared, spreads=SPREADS["usual"]):
    grid = np.indices((listeners, sentences, len(TRUTH))).reshape(3, -1)
    listener, sentence, system = grid[:, rng.random(grid.shape[1]) < heard]
    sentence = sentence if shared else sentence * len(TRUTH) + system
    sources = [listener], [sentence], [listener, system], [sentence, system], [listener, sentence]
    label = TRUTH[system] + rng.normal(0, spreads[-1], len(system))
    for levels, spread in zip(sources, spreads[:-1], strict=True):
        label += rng.normal(0, spread, [level.max() + 1 for level in levels])[tuple(levels)]
    item = [f"{own}/s{text}" for own, text in zip(system, sentence, strict=True)]
    return pd.DataFrame(
        {
            "item": item,
            "annotator": listener,
            "label": label,
            "system": system,
            "sentence": sentence,
        }
    )


def covered(frame):
    """The shares of the means and of the differences whose interval holds the truth, and whether
    Holm's test errs.
    """
    found = compare_systems(frame, frame.set_index("item").system)
    means, pairs = found.means, found.contrasts
    truth, gap = TRUTH[means.system], TRUTH[pairs.system] - TRUTH[pairs.other]
    return {
        "means": ((means.mean_low <= truth) & (truth <= means.mean_high)).mean(),
        "contrasts": ((pairs.difference_low <= gap) & (gap <= pairs.difference_high)).mean(),
        "false difference": (pairs.p_holm[gap == 0] < 0.05).any(),
    }


def coverage(rng, design, spreads, tests):
    return pd.DataFrame(
        [covered(listening_test(rng, *design, spreads)) for _ in range(tests)]
    ).mean()


if __name__ == "__main__":
    rng, tests = np.random.default_rng(0), int(sys.argv[1]) if sys.argv[1:] else 300
    rows = {
        (name, kind): coverage(rng, DESIGNS[name], SPREADS[kind], tests)
        for name in DESIGNS
        for kind in SPREADS
    }
    print(pd.DataFrame(rows).T.round(3).to_string())
