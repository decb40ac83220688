import numpy as np
import pytest


@pytest.fixture(scope="session")
def make_calls():
    def make(each, rate=16000, seconds=0.03, seed=0):
        """Noisy rising, falling and level whistles of random length, loudness and pitch:
        (waveforms, labels).
        """
        rng, labels, waveforms = (
            np.random.default_rng(seed),
            np.array(["rise", "fall", "level"] * each),
            [],
        )
        for label in labels:
            time = np.linspace(-1, 1, round(rate * seconds * rng.uniform(0.85, 1.15)))
            cycles = (
                rng.uniform(0.17, 0.23) + 0.1 * time * {"rise": 1, "fall": -1, "level": 0}[label]
            )
            call = np.sin(2 * np.pi * cycles.cumsum()) + rng.normal(0, 0.1, len(time))
            waveforms.append((call * rng.uniform(0.05, 0.5)).astype(np.float32))
        return waveforms, labels

    return make
