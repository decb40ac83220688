"""A report is for someone who did not make the run, on a laptop or on a phone."""

import base64
import html
import re
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from browser import CHROMIUM, open_browser

import torchcrowd
from torchcrowd import DawidSkene, InputError, Ratings, simulate_ratings
from torchcrowd.data.audio import Clip, write_wav
from torchcrowd.options import refuse_unused
from torchcrowd.report.page import Section, render_page
from torchcrowd.report.raters import rater_sections
from torchcrowd.report.spans import event_section, repertoire_sections
from torchcrowd.report.terms import hit_sections
from torchcrowd.runs.config import read_request

BOXES = "all => all.map(element => element.getBoundingClientRect().toJSON())"
LONG_NAME = "recorded_in_the_north_valley_" * 3


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.split("</h1>")[1])).split())


def opening(run):
    """The words between the title and everything else."""
    return words(re.split('<nav|<p class="warning', (run / "report.html").read_text("utf-8"))[0])


def rows_under(title, page):
    part = page.split(f">{title}</h2>")[1].split("<h2")[0]
    rows = re.findall("<tr>(.*?)</tr>", part, re.S)
    names, *cells = (re.findall("<t[hd][^>]*>(.*?)</t[hd]>", row, re.S) for row in rows)
    return pd.DataFrame(cells, columns=names)


def tone(path, hertz, rate=16_000, seconds=4):
    write_wav(path, 0.3 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate), rate)
    return path


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    """21 crowded calls, whose labels come in another order than the alphabet's."""
    starts = 0.1 + 0.15 * np.arange(21)
    return pd.DataFrame(
        {
            "item": LONG_NAME,
            "path": tone(tmp_path_factory.mktemp("calls") / "a.wav", 1000),
            "start": starts,
            "end": starts + 0.1,
            "label": ["mwána_alarm", "Erithacus song", "chirp"] * 7,
            "distance": 0.0,
        }
    )


@pytest.fixture(scope="module")
def trained(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    ratings = pd.read_csv(study / "ratings.csv").replace({"annotator": {"careful": LONG_NAME}})
    ratings.to_csv(folder / "ratings.csv", index=False)
    return torchcrowd.run(
        "train",
        audio=study / "audio",
        labels=folder / "ratings.csv",
        scale="ordinal",
        sets=["mfcc"],
        model="softmax",
        folds=2,
        out=folder / "run",
    )


@pytest.fixture(scope="module")
def show():
    if CHROMIUM is None:
        pytest.skip("no Chromium on the PATH")
    with open_browser() as browser:
        tab = browser.new_page()

        def show(page, width):
            tab.set_viewport_size({"width": width, "height": 800})
            tab.set_content(page)
            return tab

        yield show


@pytest.mark.parametrize("width", [1280, 390])
def test_no_label_covers_another_or_is_cut_short(show, sounds, width):
    tab = show(render_page("", [event_section(sounds, count=1)], audio=True), width)
    labels = tab.locator(".plot b")
    assert labels.all_inner_texts() == sounds.label.tolist()
    for first, second in combinations(labels.evaluate_all(BOXES), 2):
        across = min(first["right"], second["right"]) - max(first["left"], second["left"])
        down = min(first["bottom"], second["bottom"]) - max(first["top"], second["top"])
        assert min(across, down) <= 0
    assert labels.evaluate_all("all => all.every(b => b.scrollWidth <= b.clientWidth)")


@pytest.mark.parametrize("width", [1280, 390])
def test_a_spectrogram_is_300_pixels_wide_and_a_card_s_fit_the_screen(show, sounds, width):
    tab = show(render_page("", repertoire_sections(sounds), audio=True), width)
    assert min(box["width"] for box in tab.locator(".plot img").evaluate_all(BOXES)) >= 300
    assert max(box["right"] for box in tab.locator(".card img").evaluate_all(BOXES)) < width - 10


def test_a_cluster_has_its_card_s_colour_everywhere(show, sounds):
    tab = show(render_page("", repertoire_sections(sounds), audio=True), 1280)
    read = "all => all.map(b => [b.textContent, getComputedStyle(b).backgroundColor])"
    pairs = set(map(tuple, tab.locator(".plot b").evaluate_all(read)))
    assert len(pairs) == len({colour for _, colour in pairs}) == 3


def test_on_a_phone_the_page_and_its_players_fit(show, sounds, trained):
    notes = [f"/home/dana/{LONG_NAME}.csv was read."]
    repertoire = render_page(LONG_NAME, repertoire_sections(sounds), notes=notes, audio=True)
    for page in repertoire, (trained / "report.html").read_text("utf-8"):
        tab = show(page, 390)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390
        players = tab.locator("audio").evaluate_all(BOXES)
        assert players and all(box["width"] > 200 and box["right"] <= 390 for box in players)


def test_on_a_phone_a_chart_fits_and_its_text_is_legible(show, trained):
    tab = show((trained / "report.html").read_text("utf-8"), 390)
    charts = tab.locator("img[src^='data:image/svg']")
    assert charts.count() > 5
    for uri, width in charts.evaluate_all("all => all.map(image => [image.src, image.width])"):
        svg = base64.b64decode(uri.split(",")[1]).decode()
        scale = width / float(ElementTree.fromstring(svg).get("viewBox").split()[2])
        sizes = re.findall(r"font(?:-size)?: ([\d.]+)px", svg)
        assert width <= 370 and scale * min(map(float, sizes)) >= 10


def search_page(sounds, examples, verdicts, exported=False):
    hits = sounds[: len(verdicts)].assign(query="q", own=False, verdict=verdicts)
    hits = hits.assign(cost=0.123, score=0.9 - 0.1 * hits.index)
    summary = pd.DataFrame({"query": ["q"], "hits": len(hits)})
    sections = hit_sections(summary, examples.assign(query="q"), hits, exported=exported)
    return render_page("", sections, audio=True)


def test_an_example_and_its_hits_share_a_frequency_axis(sounds, tmp_path):
    example = sounds[:1].assign(path=tone(tmp_path / "high.wav", 15_000, rate=44_100))
    plots = search_page(sounds, example, ["", ""]).split('class="plot"')[1:]
    axes = [re.findall('"frequency" style="([^"]*)">([^<]*)', plot) for plot in plots]
    assert len(axes) == 3 and axes[0] == axes[1] == axes[2] and axes[0][-1][1] == "20 kHz"


def test_a_final_search_lists_and_plays_the_confirmed_hits(sounds):
    page = search_page(sounds, sounds[-1:], ["yes"] * 7)
    listed = rows_under("Confirmed hits", page).start.astype(float)
    assert listed.tolist() == pytest.approx(sounds.start[:7].tolist())
    played = rows_under("Hits", page)
    assert played.kind.tolist() == ["example"] + ["confirmed"] * 5
    assert played.listen.str.contains("<audio").all()
    assert "7 are confirmed, and 0 are new" in words(page) and "--export" in words(page)
    assert "--export" not in words(search_page(sounds, sounds[-1:], ["yes"], exported=True))


def test_hits_show_their_score_and_not_their_cost(sounds):
    page = search_page(sounds, sounds[-1:], ["", "?", ""])
    assert rows_under("Hits", page).score.tolist() == ["", "0.900", "0.700"]
    assert "cost" not in words(page) and "0.123" not in words(page)


@pytest.fixture(scope="module")
def listening_test(tmp_path_factory):
    """Ten sound listeners, each with their own idea of "good", and one who answers at random."""
    rng = np.random.default_rng(0)
    quality = rng.uniform(0.5, 3.5, 120)
    ratings = simulate_ratings(
        quality, noise=[0.4] * 11, bias=[0.7, -0.7] * 5 + [0], classes=range(5)
    )
    sheet = ratings.to_frame().assign(
        system=lambda rows: np.where(quality[rows.item] > 2, "a", "b")
    )
    sheet.loc[sheet.annotator == 10, "label"] = rng.integers(5, size=120)
    folder = tmp_path_factory.mktemp("test")
    sheet.to_csv(folder / "ratings.csv", index=False)
    return {"labels": folder / "ratings.csv", "scale": "ordinal"}


@pytest.mark.parametrize(
    ("direction", "generous", "sparing"),
    [(None, "high", "low"), (True, "lenient", "harsh"), (False, "harsh", "lenient")],
)
def test_only_a_given_direction_makes_a_rater_harsh(
    listening_test, direction, generous, sparing, tmp_path
):
    flags = {} if direction is None else {"higher_is_better": direction}
    run = torchcrowd.run("aggregate", **listening_test, **flags, out=tmp_path / "run")
    verdicts = pd.read_csv(run / "annotators.csv", index_col="annotator").verdict
    assert verdicts[range(10)].tolist() == [generous, sparing] * 5


def test_a_bias_alone_flags_nobody(listening_test, tmp_path):
    run = torchcrowd.run("aggregate", **listening_test, out=tmp_path / "run")
    page = (run / "report.html").read_text("utf-8")
    assert re.findall('<h3>([^<]*) <span class="badge alert', page) == ["10"]
    assert "1 of 11 raters" in opening(run)


def test_an_item_is_disputed_only_if_its_raters_differ():
    rows = [(f"agreed{k}", rater, k % 2) for k in range(20) for rater in "abc"]
    rows += [(f"single{k}", "a", k % 2) for k in range(20)]
    rows += [("retested", "a", 0), ("retested", "a", 1), ("split", "a", 0), ("split", "b", 1)]
    ratings = Ratings.from_frame(pd.DataFrame(rows, columns=["item", "annotator", "label"]))
    page = render_page("", rater_sections(DawidSkene().fit(ratings).audit(), ratings))
    assert rows_under("Most disputed items", page)["item"].tolist() == ["split"]


def test_train_opens_with_its_score_and_the_next_step(trained):
    rmse = rows_under("Result", (trained / "report.html").read_text("utf-8")).set_index("held out")
    text = opening(trained)
    plain = rmse["vote + logistic"]["RMSE"].split()[0]
    assert f"(RMSE) is {rmse.model['RMSE']}, beside {plain} for a plain linear model." in text
    assert "That is clearly better" in text
    assert "torchcrowd predict $RUN --audio NEW_RECORDINGS" in text and "--detect true" in text


def test_each_trait_has_a_finding_and_a_useless_model_is_called_that(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["x", "y"])
    table.to_csv(tmp_path / "features.csv", index_label="item")
    labels = pd.DataFrame({"luck": ["a", "b"] * 30, "sign": np.where(table.x > 0, "up", "down")})
    labels.to_csv(tmp_path / "labels.csv", index_label="item")
    files = {name: tmp_path / f"{name}.csv" for name in ("features", "labels")}
    run = torchcrowd.run("train", **files, traits=["luck", "sign"], model="lda", out=tmp_path / "r")
    assert re.fullmatch(
        "luck: Tested .* is not clearly better .* before you rely on it. "
        r"sign: Tested .* is clearly better .* predict \$RUN --features NEW_FEATURES.csv .*",
        opening(run),
    )


def test_other_commands_open_with_a_finding_and_the_next_step(
    study, trained, listening_test, tmp_path
):
    def opens(command, **flags):
        return opening(torchcrowd.run(command, **flags, out=tmp_path / "run", overwrite=True))

    plain = opens("aggregate", labels=study / "gold.csv")
    assert re.match("Each item has one label .* rated by two people", plain)
    one = study / "audio/voice000.wav"
    compared = opens("aggregate", **listening_test, by="system")
    assert re.match(r"By system, the mean is highest for a .* lowest for b .* p_holm", compared)
    assert re.match(r"1 item was .* predictions\.csv", opens("predict", run=trained, audio=one))
    assert re.search(r"were measured .* features\.csv", opens("features", audio=one, sets=["mfcc"]))
    write_wav(tmp_path / "hiss.wav", np.random.default_rng(0).normal(0, 0.01, 16_000), 16_000)
    with pytest.warns(UserWarning, match="Nothing stands out"):
        assert re.match("Nothing was found.* --band", opens("segment", audio=tmp_path / "hiss.wav"))


def test_a_player_says_when_its_sound_is_slowed_or_cut_short(tmp_path):
    clips = [
        Clip("bat", tone(tmp_path / "bat.wav", 40_000, rate=200_000, seconds=1)),
        Clip("talk", tone(tmp_path / "talk.wav", 200, rate=8000, seconds=11)),
        Clip("word", tmp_path / "talk.wav", 1, 2),
    ]
    page = render_page("", [Section("A", [pd.DataFrame({"listen": clips})])], audio=True)
    notes = rows_under("A", page).listen.str.replace("<[^>]*>", "", regex=True).str.strip()
    assert notes.tolist() == ["slowed 10 times", "the first 10 s", ""]


def test_a_median_is_called_that(sounds):
    sounds = sounds.assign(end=sounds.end.mask(sounds.index < 3, 3.9))
    page = render_page("", repertoire_sections(sounds)).split('<div class="card">')[0]
    assert rows_under("Repertoire", page).median_seconds.tolist() == ["0.100"] * 3


def test_the_page_says_so_if_its_players_need_a_folder(sounds, tmp_path):
    sections = repertoire_sections(sounds[:1])
    assert "need the folder excerpts/" in render_page("", sections, audio=tmp_path / "excerpts")
    assert "need the folder" not in render_page("", sections, audio=True)


@pytest.mark.parametrize("release", ["v1", "v2"])
@pytest.mark.parametrize("command", ["aggregate", "train"])
def test_a_stored_config_of_classes_is_not_refused_for_the_direction_that_it_spells_out(
    release, command
):
    path = Path(__file__).parents[1] / "stored" / release / f"configs/{command}.yaml"
    request = read_request(path).overridden({"scale": "nominal"})
    (config,) = request.configs()
    assert config.higher_is_better is False
    refuse_unused(config)
    with pytest.raises(InputError, match="--higher_is_better would go unused"):
        refuse_unused(*request.overridden({"higher_is_better": True}).configs())


def test_a_table_gives_times_to_the_millisecond():
    table = pd.DataFrame({"start": [1055.7812, np.nan], "score": 55.7812})
    shown = rows_under("A", render_page("", [Section("A", [table])]))
    assert shown.to_numpy().tolist() == [["1055.781", "55.8"], ["", "55.8"]]
