"""Writes a tutorial's synthetic data to runs/NAME: python scripts/tutorials/make_data.py NAME

Each folder also gets truth.csv, which only the simulated listener and the tests read.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from pympi import Eaf
from scipy.signal import istft, sawtooth, stft

from torchcrowd.data.audio import write_wav
from torchcrowd.data.voices import RATE, graded_vowel
from torchcrowd.raters.simulate import simulate_ratings

CLINICIANS = pd.DataFrame(
    {"noise": [0.25, 0.4, 0.3, 1.8], "bias": [0.0, 0.0, 0.6, 0.0]},
    index=["ana", "ben", "carla", "dev"],
)
# A call's pitch in Hz, by the share of the call that has passed.
CALLS = {
    "trill": lambda at: 3500 + 500 * np.sin(2 * np.pi * 7 * at),
    "whistle": lambda at: 1500 + 1500 * at,
    "grunt": lambda at: 600 + 300 * np.sin(np.pi * at),
    "gate": lambda at: 1900 + 700 * at + 120 * np.sin(2 * np.pi * 3 * at),
}
RAVEN = ["Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)", "Annotation"]
# A phone's three formants in Hz, and its loudness.
PHONES = {
    "a": (750, 1250, 2600, 1.0),
    "e": (480, 1900, 2600, 0.9),
    "i": (290, 2300, 3000, 0.7),
    "o": (480, 850, 2500, 0.9),
    "u": (310, 750, 2300, 0.7),
    "m": (250, 1000, 2200, 0.2),
    "n": (250, 1600, 2700, 0.2),
    "l": (360, 1200, 2900, 0.4),
    "s": (4500, 5500, 6500, 0.2),
}
MARKED = ["malu", "sino", "nemi"]
WORDS = [*MARKED, "lasa", "umeli", "osuna", "melo", "nuse", "ilamo", "sulo", "anesi", "mina"]
SPEAKERS = {"ama": (210, 1.05), "bo": (120, 0.96), "cai": (165, 1.0)}  # pitch, formant scale


def save(path, wave):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_wav(path, 0.5 * wave / np.abs(wave).max(), RATE)


def clinic(folder, rng):
    """80 graded vowels, and six new ones, of which two were recorded in other ways."""
    severity = pd.Series(rng.uniform(-0.4, 3.4, 80), [f"patient{k:02d}" for k in range(1, 81)])
    for item, level in severity.items():
        save(folder / "voices" / f"{item}.wav", graded_vowel(rng, level))
    ratings = simulate_ratings(
        severity, noise=CLINICIANS.noise, bias=CLINICIANS.bias, classes=[0, 1, 2, 3], missing=0.15
    )
    table = replace(ratings, annotators=CLINICIANS.index).to_frame()
    table[["item", "annotator", "label"]].to_csv(folder / "ratings.csv", index=False)

    levels = {"new1": 0, "new2": 1, "new3": 2, "new4": 3, "noisy": 0, "short": 1}
    waves = {item: graded_vowel(rng, level) for item, level in levels.items()}
    waves["noisy"] += rng.normal(0, 0.5 * waves["noisy"].std(), len(waves["noisy"]))
    waves["short"] = waves["short"][: RATE // 4]
    for item, wave in waves.items():
        save(folder / "new" / f"{item}.wav", wave)
    grades = pd.concat([severity, pd.Series(levels)]).round().clip(0, 3).astype(int)
    return grades.rename_axis("item").reset_index(name="label")


def soundscape(rng, path, kinds, seconds=20, noise=0.25):
    """Calls of random `kinds` in wind. Returns their marks."""
    wave = rng.normal(0, noise, seconds * RATE)
    wave += 6 * np.convolve(rng.normal(0, noise, len(wave)), np.ones(40) / 40, "same")
    marks, start = [], rng.uniform(0.2, 0.5)
    while start < seconds - 0.6:
        kind, length = rng.choice(kinds), round(rng.uniform(0.25, 0.4) * RATE)
        at = np.linspace(0, 1, length)
        pitch = CALLS[kind](at) * rng.uniform(0.94, 1.06)
        harmonics = range(1, 6 if kind == "grunt" else 2)
        call = sum(np.sin(2 * np.pi * k * pitch.cumsum() / RATE) / k for k in harmonics)
        first = round(start * RATE)
        wave[first : first + length] += rng.uniform(0.2, 1) * call * np.sin(np.pi * at) ** 0.3
        box = pitch.min() - 200, pitch.max() * harmonics[-1] + 200
        marks.append((path, start, start + length / RATE, *box, kind))
        start += length / RATE + rng.uniform(0.3, 0.075 * seconds)
    save(path, wave)
    return pd.DataFrame(marks, columns=["path", "start", "end", "low", "high", "label"])


def write_raven(marks):
    """Beside their recording. Nobody marks the gate."""
    path, calls = marks.path[0], marks[marks.label != "gate"]
    table = calls.drop(columns="path").round(3)
    table.columns = RAVEN
    table.index = pd.RangeIndex(1, len(table) + 1, name="Selection")
    table.to_csv(path.with_suffix(".Table.1.selections.txt"), sep="\t")


def survey(folder, rng):
    """Two birds. At the farm, a gate squeaks like one of them, which lives only in the wood."""
    sites = {"wood": ["trill", "whistle"], "farm": ["trill", "gate"]}
    marked = [soundscape(rng, folder / f"marked/wood{k}.wav", sites["wood"]) for k in range(1, 7)]
    test = [soundscape(rng, folder / f"test/{site}.wav", sites[site], 30) for site in sites]
    for marks in marked + test:
        write_raven(marks)
    scanned = [
        soundscape(rng, folder / f"survey/{site}/20240501_0{hour}0000.wav", kinds)
        for site, kinds in sites.items()
        for hour in range(4, 10)
    ]
    return pd.concat(scanned)


def songs(folder, rng):
    """Clean recordings without marks, for the README's picture."""
    paths = [*(folder / f"songs/song{k}.wav" for k in range(1, 7)), folder / "new_songs/new.wav"]
    kinds = ["trill", "whistle", "grunt"]
    return pd.concat(soundscape(rng, path, kinds, 8, noise=0.004) for path in paths)


def speak(rng, words, pitch, scale):
    """A sentence without pauses between its words, and the seconds at which they begin and end."""
    hop, phones = RATE // 100, "".join(words)
    frames = (rng.uniform(0.8, 1.2) * rng.uniform(7, 13, len(phones))).astype(int)
    targets = np.array([PHONES[phone] for phone in phones]) * rng.normal(1, 0.08, (len(phones), 4))
    glide = np.hanning(7) / np.hanning(7).sum()
    *formants, loudness = (
        np.convolve(np.pad(track.repeat(frames), (3, 4), "edge"), glide, "valid")
        for track in targets.T
    )
    is_hiss = np.array([phone == "s" for phone in phones]).repeat(frames * hop)
    contour = pitch * rng.uniform(0.9, 1.1) * np.linspace(1.15, 0.85, len(is_hiss))
    buzz = np.diff(sawtooth(2 * np.pi * contour.cumsum() / RATE), prepend=-1)
    source = np.where(is_hiss, rng.normal(0, 0.2, len(buzz)), buzz)
    hertz, _, spectrum = stft(source, RATE, nperseg=2 * hop)
    tract = sum(
        0.5**k / (1 + ((hertz[:, None] - scale * formant) / (60 + formant / 25)) ** 2)
        for k, formant in enumerate(formants)
    )
    edges = np.r_[0, frames.cumsum()[np.cumsum([len(word) for word in words]) - 1]] / 100
    return istft(spectrum * tract * loudness, RATE)[1], edges


def corpus(folder, rng):
    """Three speakers of a made-up language. One example each of three words is marked in ELAN."""
    rows = []
    for speaker, voice in SPEAKERS.items():
        path, pieces = folder / "corpus" / f"{speaker}.wav", []
        for _ in range(20):
            pieces.append(np.zeros(round(rng.uniform(0.3, 0.6) * RATE)))
            words = rng.choice(WORDS, rng.integers(3, 6), replace=False)
            sentence, edges = speak(rng, words, *voice)
            edges += sum(map(len, pieces)) / RATE
            rows += [(path, *span) for span in zip(edges[:-1], edges[1:], words, strict=True)]
            pieces.append(sentence)
        wave = np.concatenate([*pieces, np.zeros(RATE // 2)])
        save(path, wave + rng.normal(0, 0.06 * wave.std(), len(wave)))
    tokens = pd.DataFrame(rows, columns=["path", "start", "end", "label"])

    document = Eaf()
    document.add_linked_file("ama.wav", relpath="./ama.wav")
    document.add_tier("words")
    document.remove_tier("default")
    for word in tokens[tokens.label.isin(MARKED)].drop_duplicates("label").itertuples():
        document.add_annotation("words", int(1000 * word.start), int(1000 * word.end), word.label)
    document.to_file(folder / "corpus" / "ama.eaf")
    return tokens


def main(name):
    folder = Path("runs", name)
    if folder.exists():
        sys.exit(f"{folder} exists. Delete it to start again.")
    truth = MAKERS[name](folder, np.random.default_rng(0))
    if "path" in truth:
        truth["path"] = [path.relative_to(folder).as_posix() for path in truth.path]
    truth.round(3).to_csv(folder / "truth.csv", index=False)
    print(f"Wrote synthetic data to {folder}.")


MAKERS = {maker.__name__: maker for maker in (clinic, survey, corpus, songs)}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in MAKERS:
        sys.exit(f"Name one of these: {', '.join(MAKERS)}.")
    main(sys.argv[1])
