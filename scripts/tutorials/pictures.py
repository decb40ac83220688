"""Remakes the pictures of the tutorials and the README, from runs of their own commands.

    PYTHONPATH=scripts python -m tutorials.pictures [clinic survey corpus readme]

It needs the extra `dev`, and Chromium on the PATH.
"""

import io
import sys
import tempfile
from pathlib import Path

import pandas as pd
from browser import open_browser
from examples import ROOT, blocks, enter_checkout, run_shell
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image
from tutorials.answer import form_of, heard

from torchcrowd.data.audio import Clip, read_audio
from torchcrowd.data.voices import RATE

PAGES = ROOT / "docs/tutorials"
BLUE, ORANGE, GREY = "#1f66a8", "#c8590a", "#9a9a9a"
SONGS = """python scripts/tutorials/make_data.py songs
cd runs/songs
torchcrowd segment --audio songs --clusters 3 --out sounds
torchcrowd listen sounds --out page
python ../../scripts/tutorials/answer.py page names.csv
torchcrowd train --audio names.csv --out model
torchcrowd predict model --audio new_songs --detect --export raven --out events
"""


def save(image, path):
    """With few colours, so that the file is small."""
    image.convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def drawn(figure):
    figure.savefig(file := io.BytesIO(), dpi=100)
    return Image.open(file)


def plot(width, height, columns=1):
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots(1, columns, sharey=True, squeeze=False)[0]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def screenshot(path, first, last, width=760, prepare=lambda tab: None):
    """The page from the top of the element `first` to the bottom of `last`."""
    with open_browser() as browser:
        tab = browser.new_page(viewport={"width": width, "height": 2400})
        tab.goto(Path(path).resolve().as_uri())
        prepare(tab)
        top, bottom = (tab.locator(part).first.bounding_box() for part in (first, last))
        height = bottom["y"] + bottom["height"] - top["y"]
        clip = {"x": 0, "y": max(top["y"] - 8, 0), "width": width, "height": height + 16}
        return Image.open(io.BytesIO(tab.screenshot(clip=clip, full_page=True)))


def listening_page(folder, card=0, typed="", last="#card", width=760):
    def prepare(tab):
        if tab.locator("#name").is_visible():
            tab.fill("#name", "you")
        tab.click("#start")
        for _ in range(card):
            tab.click("#next")
        tab.keyboard.type(typed)
        tab.wait_for_timeout(3000)  # until the sound has played

    return screenshot(f"{folder}/listen.html", "header", last, width, prepare)


def naming_page(folder, names, **options):
    """The first cluster, with the name that the simulated listener gave it."""
    return listening_page(folder, typed=pd.read_csv(names).label.dropna().iloc[0], **options)


def clinic():
    raters, result = 'h2:text-is("Raters")', 'h2:text-is("Result")'
    yield "raters", screenshot("audit/report.html", raters, f"{raters} + div figure", 900)
    yield "scores", screenshot("model/report.html", result, f"{result} + div table", 900)
    yield "page", listening_page("page")

    new = pd.read_csv("graded/predictions.csv", keep_default_na=False)
    figure, (axes,) = plot(7, 2.4)
    for row in new.itertuples():
        colour = ORANGE if row.unfamiliar else BLUE
        axes.plot([row.low, row.high], [row.item] * 2, color=colour, linewidth=2)
        axes.plot(row.expected, row.item, "o", color=colour)
        if row.unfamiliar:
            axes.text(row.high + 0.06, row.item, f"unfamiliar: {row.unfamiliar}", va="center")
    axes.set(
        xticks=range(4), xlabel="expected grade, from low to high", ylim=(len(new) - 0.5, -0.5)
    )
    yield "new", drawn(figure)


def survey():
    truth = pd.read_csv("truth.csv")
    sounds = [heard(card["rows"][0], truth) for card in form_of("page")["cards"]]
    yield "page", listening_page("page", sounds.index("gate"))

    counts = {
        name: pd.read_csv(f"{run}/by_folder.csv").set_index(["by_folder", "label"]).sounds
        for name, run in (("first detector", "scan"), ("second detector", "final"))
    }
    counts["truth"] = truth.groupby([truth.path.str.split("/").str[1], "label"]).size()
    table = pd.DataFrame(counts).drop("gate", level=1).fillna(0)
    table.index = [f"{label}, {site}" for site, label in table.index]
    figure, (axes,) = plot(7, 2.6)
    table.plot.bar(ax=axes, rot=0, color=[ORANGE, BLUE, GREY], ylabel="calls", legend=False)
    for bars in axes.containers:
        axes.bar_label(bars)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    yield "counts", drawn(figure)


def corpus():
    truth, hits = pd.read_csv("truth.csv"), pd.read_csv("hits/hits.csv").query("~own")
    hits["right"] = [heard(row, truth) == row["query"] for row in hits.to_dict("records")]
    figure, panels = plot(7.6, 2.5, columns=3)
    for axes, (word, own) in zip(panels, hits.groupby("query"), strict=True):
        own.index = range(1, len(own) + 1)
        axes.plot(own.score[own.right], "o", color=BLUE, label="right")
        axes.plot(own.score[~own.right], "x", color=ORANGE, label="wrong", markeredgewidth=2)
        axes.set(title=word, xlabel="rank", xticks=[1, 5, 10, 15])
    panels[0].set_ylabel("score")
    panels[0].legend(frameon=False)
    yield "hits", drawn(figure)
    yield "page", listening_page("page")
    yield "naming", naming_page("naming", "names.csv", last="#sounds figure")


def readme():
    """The naming page, beside the events of a new song and their Raven table."""
    page = naming_page("page", "names.csv", last="#sounds figure", width=560)
    (export,) = Path("events/annotations/raven").iterdir()
    events = pd.read_csv(export, sep="\t").filter(regex="Selection|Time|Freq|Annotation").head(5)
    figure = Figure((6.4, page.height / 100), layout="constrained")
    above, below = figure.subplots(2, height_ratios=[3, 2])
    wave = read_audio(Clip("new", Path("new_songs/new.wav")), RATE)
    above.specgram(wave, Fs=RATE, noverlap=192, cmap="Greys", vmin=-85)
    for _, start, end, low, high, label in events.itertuples(index=False):
        above.add_patch(Rectangle((start, low), end - start, high - low, fill=False, color=BLUE))
        above.text((start + end) / 2, high + 120, label, ha="center")
    above.set(xlim=(0, end + 0.2), ylim=(0, 6000), xlabel="seconds", ylabel="Hz")
    above.set_title("Each sound of a new song, labelled", loc="left", weight="bold")
    table = below.table(events.round(2).values, colLabels=events.columns, bbox=(0, 0, 1, 1))
    table.auto_set_font_size(False)
    table.set_fontsize(8)
    for cell in table.get_celld().values():
        cell.set_edgecolor(GREY)
    below.set_title("Its Raven table", loc="left", weight="bold")
    below.set_axis_off()

    both = Image.new("RGB", (page.width + 640, page.height), "white")
    both.paste(page)
    both.paste(drawn(figure), (page.width, 0))
    return both


def main(names):
    tutorials = {"clinic": clinic, "survey": survey, "corpus": corpus}
    for name in names or [*tutorials, "readme"]:
        with tempfile.TemporaryDirectory() as folder:
            enter_checkout(folder)
            if name == "readme":
                run_shell(SONGS)
                save(readme(), ROOT / "docs/path.png")
                continue
            for language, _, block in blocks((PAGES / f"{name}.md").read_text(encoding="utf-8")):
                if language == "bash":
                    run_shell(block)
            for picture, image in tutorials[name]():
                save(image, PAGES / f"{name}-{picture}.png")


if __name__ == "__main__":
    main(sys.argv[1:])
