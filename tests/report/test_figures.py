import base64
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from torchcrowd.data.audio import Clip
from torchcrowd.report.excerpts import Spectrogram
from torchcrowd.report.figures import Picture, interval_figure, new_figure, short_label
from torchcrowd.report.page import Card, Heatmap, Section, Shading, render_page

LABELS = ["嘶哑", "بحّة", "कर्कश", "<b>&amp;", "$x$ or $y$", "../up"]


def roc(labels):
    figure, axes = new_figure()
    for label in labels:
        axes.plot([0, 1], label=short_label(label))
    axes.set(xlabel="false alarms", ylabel="hits")
    axes.legend()
    return Picture(figure)


def texts(path):
    return {"".join(text.itertext()) for text in ElementTree.parse(path).findall(".//{*}text")}


@pytest.mark.filterwarnings("error")
def test_each_kind_of_figure_is_a_file_whose_labels_are_text(study, tmp_path):
    marks = [Clip(label, study, 0.05 * k, 0.05 * k + 0.04) for k, label in enumerate(LABELS)]
    blocks = [
        roc(LABELS),
        Card(
            "Confusion",
            [Heatmap(np.eye(6), pd.Index(LABELS), "reference", "predicted")],
        ),
        Spectrogram(Clip("a", study / "audio/voice000.wav"), marks, "Voice 0"),
        Shading(np.eye(3), "Path"),
    ]
    page = render_page("", [Section("Result", blocks)], audio=True, figures=tmp_path)
    labelled = ["hits-by-false-alarms", "confusion-predicted-by-reference", "voice-0"]
    assert {file.name for file in tmp_path.iterdir()} == {
        f"result-{name}.svg" for name in [*labelled, "path"]
    }
    assert all(texts(tmp_path / f"result-{name}.svg") >= set(LABELS) for name in labelled)
    (shown,) = re.findall(r'image/svg\+xml;base64,([^"]*)', page)
    assert base64.b64decode(shown) == (tmp_path / "result-hits-by-false-alarms.svg").read_bytes()


def test_titles_give_distinct_files_inside_the_folder(tmp_path):
    titles = [*LABELS, "Same", "same", "same.2", "長" * 300, "\x00"]
    heatmap = Heatmap(np.eye(2), pd.Index(["a\x07", "b"]), "x", "y")
    render_page("", [Section(title, [heatmap]) for title in titles], figures=tmp_path / "figures")
    files = list(tmp_path.rglob("*.svg"))
    assert len(files) == len(titles) and {file.parent.name for file in files} == {"figures"}
    assert {"कर्कश-y-by-x.svg", "same-y-by-x.2.svg"} <= {file.name for file in files}
    assert all("a\ufffd" in texts(file) for file in files)


def test_an_interval_chart_puts_each_row_at_its_estimate():
    table = pd.DataFrame({"bias": [0.0, 2, 1], "flagged": [False, True, False]})
    table = table.assign(bias_low=table.bias - [0.5, 0.5, 99], bias_high=table.bias + 0.5)
    (axes,) = interval_figure(table, pd.Series(["ann", "$b$", "c" * 99]), "bias").axes
    dots, lines = axes.collections
    assert dots.get_offsets().tolist() == [[0, 0], [2, 1], [1, 2]]
    assert [segment[:, 0].tolist() for segment in lines.get_segments()] == [
        [-0.5, 0.5],
        [1.5, 2.5],
        [-2, 1.5],
    ]
    assert [red > blue for red, _, blue, _ in dots.get_facecolors()] == table.flagged.tolist()
    ann, maths, long = (label.get_text() for label in axes.get_yticklabels())
    assert (ann, maths, len(long)) == ("ann", r"\$b\$", 32)


def test_a_plot_is_the_same_each_time():
    assert roc(["a"]).svg() == roc(["a"]).svg()


def test_without_audio_no_spectrogram_is_saved(study, tmp_path):
    render_page(
        "",
        [Section("", [Spectrogram(Clip("a", study / "audio/voice000.wav"), [])])],
        figures=tmp_path,
    )
    assert not list(tmp_path.iterdir())
