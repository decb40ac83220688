import numpy as np
import pytest

from torchcrowd.data.audio import write_wav
from torchcrowd.data.options import LabelOptions
from torchcrowd.data.sheets.labels import read_labels


@pytest.fixture
def save(tmp_path):
    """Write text or bytes below the test's folder."""

    def save(content, name="ratings.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return save


@pytest.fixture
def record(tmp_path):
    """Write a tone below the test's folder."""

    def record(name, seconds=0.25, rate=8000, level=0.5):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_wav(path, level * np.sin(np.arange(round(seconds * rate)) / 3), rate)
        return path

    return record


@pytest.fixture
def rows_in():
    """The sorted rows of a file of ratings: (item, annotator, label), or (item, label, count) if
    anonymous.
    """

    def rows_in(path, trait="label", **options):
        ratings = read_labels(path, LabelOptions(**options)).traits[trait]
        return sorted(ratings.to_frame().itertuples(index=False, name=None))

    return rows_in
