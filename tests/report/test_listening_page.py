"""The listening page, worked in headless Chromium, and its file fed back to the commands."""

import importlib.util
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from browser import CHROMIUM, open_browser

import torchcrowd
from torchcrowd.data.audio import write_wav
from torchcrowd.data.cells import escape
from torchcrowd.data.tables import read_table, write_table

pytestmark = pytest.mark.skipif(
    CHROMIUM is None or not importlib.util.find_spec("playwright"),
    reason="needs Chromium on the PATH, and Playwright",
)

MARKUP = "</script><img src=x onerror=\"document.title='ran'\">"
CLASSES = ["=1+1", MARKUP, 'say "é", twice']
# Notes each sound that is started: its speed, and its offset and length in the MP3.
SPY = """window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when, offset, length) {
  played.push([this.playbackRate.value, offset, length, this.buffer.duration]);
  start.call(this, when, offset, length);
};"""


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture
def visit(browser):
    """Opens a run's page in a new tab of one browser profile, a phone's width across.

    No tab may err or fetch.
    """
    faults = []
    with browser.new_context(viewport={"width": 340, "height": 700}, offline=True) as profile:
        profile.add_init_script(SPY)
        profile.on("weberror", lambda error: faults.append(error.error))
        profile.on(
            "console", lambda message: message.type == "error" and faults.append(message.text)
        )
        profile.on(
            "request",
            lambda request: request.url.endswith("listen.html") or faults.append(request.url),
        )

        def open_page(run, script=""):
            tab = profile.new_page()
            tab.add_init_script(script)
            tab.goto((run / "listen.html").as_uri())
            return tab

        yield open_page
    assert not faults


def press(tab, keys):
    for key in keys.split():
        tab.keyboard.press(key)


def save(tab, path):
    with tab.expect_download() as download:
        tab.keyboard.press("Control+s")
    download.value.save_as(path)
    return read_table(path)


def left(tab):
    return int(tab.inner_text("#left").split()[0])


def heard(tab, key):
    """The first sound that a key plays."""
    tab.evaluate("player.stop(); played.length = 0")
    press(tab, key)
    return tab.evaluate(
        "new Promise(done => (function look() { played[0] ? done(played[0]) : setTimeout(look) "
        "})())"
    )


def check_layout(tab):
    """Nothing is wider than the screen, and a screen reader has a name for every control and
    picture.
    """
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    nodes = tab.context.new_cdp_session(tab).send("Accessibility.getFullAXTree")["nodes"]
    roles = ("button", "textbox", "slider", "combobox", "image", "progressbar")
    controls = [node for node in nodes if not node["ignored"] and node["role"]["value"] in roles]
    assert len(controls) > 5 and all(node["name"]["value"] for node in controls)


def test_rate_by_keyboard_reload_save_and_train(visit, command, study, tmp_path):
    ids = [f'=secret{k}, "{MARKUP}' for k in range(12)]
    clips = pd.DataFrame(
        {"item": ids, "path": [study / f"audio/voice{k:03d}.wav" for k in range(12)]}
    )
    write_table(clips, audio := tmp_path / "clips.csv")
    earlier = pd.DataFrame({"item": ids[:6], "annotator": "ann", "label": CLASSES * 2})
    write_table(earlier, labels := tmp_path / "ratings.csv")
    flags = {
        "audio": audio,
        "sets": "mfcc",
        "model": "lda",
        "folds": 0,
        "classes": json.dumps(CLASSES),
    }
    rater = f"@Zoë {MARKUP}"
    run = command(
        "listen",
        command("train", labels=labels, **flags),
        annotator=rater,
        count=7,
        instructions=MARKUP,
    )
    queue = list(read_table(run / "queue.csv")["item"])

    tab = visit(run)
    press(tab, "Enter 1 2 3 1 Backspace ?")
    assert left(tab) == 3 and "cannot tell" in tab.get_by_role("status").inner_text()
    rate, offset, length, held = heard(tab, "Space")
    assert (rate, offset, length) == pytest.approx((1, 0, held), abs=0.002) and heard(tab, "<")[
        0
    ] == 0.5
    shown = tab.inner_text("body")
    assert (
        shown.count(MARKUP) == 3
        and tab.title() == "Listen and rate"
        and tab.locator("img").count() == 1
    )
    assert "secret" not in tab.inner_html("main") and "voice0" not in tab.content()
    check_layout(tab)
    save(tab, half := tmp_path / "half.csv")

    tab.reload()
    assert left(tab) == 3 and tab.inner_text("#heading") == "Item 5 of 7"
    press(tab, "ArrowRight 2")
    tab.close()
    tab = visit(run)
    press(tab, "ArrowLeft ArrowLeft")
    assert tab.get_by_role("button", pressed=True).inner_text().startswith(CLASSES[2])
    press(tab, "1 3")  # a correction, and then the item that was passed over
    assert left(tab) == 1
    saved = save(tab, whole := tmp_path / "whole.csv")
    expected = [CLASSES[0], CLASSES[1], CLASSES[0], "", CLASSES[2], CLASSES[1]]
    assert saved[["item", "label"]].to_numpy().tolist() == [
        list(pair) for pair in zip(queue, expected, strict=False)
    ]
    assert set(saved.annotator) == {rater}
    in_a_spreadsheet = pd.read_csv(whole, dtype=str, keep_default_na=False).stack()
    assert not in_a_spreadsheet.str.match(r"[=+\-@]").any()

    trained = command("train", "--labels", labels, half, whole, **flags)
    assert any(
        "11 ratings" in note
        for note in json.loads((trained / "metrics.json").read_bytes())["notes"]
    )


def test_cells_are_escaped_as_write_table_escapes_them(visit, command, study):
    tab = visit(command("listen", audio=study / "audio", classes="[a,b]", count=1))
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("'=+-@ 1.ea"), rng.integers(1, 5))) for _ in range(2000)]
    assert tab.evaluate("texts => texts.map(csvCell)", texts) == escape(pa.array(texts)).to_pylist()


def test_sliders_for_several_traits_and_raters_who_share_a_browser(visit, command, study, tmp_path):
    flags = {"audio": study / "audio", "range": "[-3,3]", "traits": "[G,R]", "count": 2}
    run, other = command("listen", **flags), command("listen", **flags, seed=1)
    ann = visit(run)
    press(ann, "Enter A n n Enter")
    press(ann, "Enter 7 Enter")  # an untouched slider and a number off the scale are no answers
    assert "from -3 to 3" in ann.get_by_role("status").inner_text()
    press(ann, "Backspace - 1 , 5 Enter ? 2")
    check_layout(ann)
    ben = visit(run)
    press(ben, "B e n Enter")
    assert left(ben) == 2
    ben.get_by_role("slider", name="R").click()  # on its thumb, which does not move
    assert save(ben, tmp_path / "ben.csv")[["annotator", "trait", "label"]].to_numpy().tolist() == [
        ["Ben", "R", "0"]
    ]
    elsewhere = visit(other)
    press(elsewhere, "A n n Enter")
    assert left(elsewhere) == 2

    ann.reload()
    ann.get_by_role("button", name="Continue as Ann").click()
    saved = save(ann, tmp_path / "ann.csv")
    assert saved[["trait", "label"]].to_numpy().tolist() == [["G", "-1.5"], ["R", ""], ["G", "2"]]


def test_no_answer_is_lost_to_a_second_tab_a_new_page_or_a_browser_without_storage(
    visit, command, study, tmp_path
):
    flags = {
        "audio": study / "audio",
        "classes": "[calm,sad]",
        "annotator": "ann",
        "out": tmp_path / "page",
    }
    run = command("listen", **flags, count=4)
    one, two = visit(run), visit(run)
    press(one, "Enter 1")
    two.wait_for_function("() => localStorage.length > 2")
    press(two, "Enter")
    two.get_by_role("button", name="sad").dblclick()
    two.keyboard.down("1")
    two.keyboard.down("1")  # held down
    assert left(two) == 1
    one.close()

    command("listen", **flags, count=3, overwrite="true")
    two.reload()
    with two.expect_download() as download:
        two.get_by_role("button", name="Save ratings-ann").click()
    assert (
        list(pd.read_csv(download.value.path()).label) == ["calm", "sad", "calm"] and left(two) == 3
    )

    refusing = visit(run, "Storage.prototype.setItem = () => { throw new DOMException('full') }")
    press(refusing, "Enter 2")
    assert "will not keep" in refusing.get_by_role("alert").inner_text()
    assert list(save(refusing, tmp_path / "saved.csv").label) == ["sad"]


def test_many_classes_are_a_list_and_a_file_that_was_cut_short_says_so(
    visit, command, study, tmp_path
):
    classes = [f"sp{k}" for k in range(40)] + ["wren"]
    run = command(
        "listen", audio=study / "audio", classes=json.dumps(classes), annotator="ann", count=3
    )
    page = (run / "listen.html").read_text("utf-8")
    (run / "listen.html").write_text(page[: page.index('id="sound-2"') + 500], "utf-8")
    tab = visit(run)
    press(tab, "Enter w Enter s Enter")
    assert "cut short" in tab.inner_text("main") and list(save(tab, tmp_path / "a.csv").label) == [
        "wren",
        "sp0",
    ]


@pytest.fixture(scope="module")
def song(tmp_path_factory):
    """Sixteen rising and sixteen falling sweeps of 0.1 s, one every half second."""
    rate, rng = 16_000, np.random.default_rng(0)
    time = np.arange(rate // 10) / rate
    rising = (
        0.5 * np.sin(2 * np.pi * (1500 * time + 15_000 * time**2)) * np.hanning(len(time)) ** 0.3
    )
    units = [
        np.pad(sweep, rate // 5)
        for sweep in (rising, rising[::-1] * np.cos(2 * np.pi * 900 * time))
    ]
    samples = np.tile(np.concatenate(units), 16)
    path = tmp_path_factory.mktemp("song") / "song.wav"
    write_wav(path, samples + rng.normal(0, 0.003, len(samples)), rate)
    return path


def test_judge_hits_and_search_again(visit, command, song, tmp_path):
    write_table(
        pd.DataFrame({"path": [song], "start": 0.2, "end": 0.3, "label": "=up"}),
        tmp_path / "queries.csv",
    )
    found = command("search", audio=song, queries=tmp_path / "queries.csv", top_k=8)
    assert "for ratings" in command("listen", found, classes="[a,b]", refused=True)
    tab = visit(command("listen", found, count=4))
    press(tab, "Enter")
    rate, offset, length, held = heard(tab, "Space")
    assert rate == 0.5 and (length, offset, held) == pytest.approx((0.1, 0.3, 0.7), rel=0.25)
    assert heard(tab, "c")[1:3] == pytest.approx([0, held], abs=0.002)
    assert heard(tab, "e")[1:3] == pytest.approx([0.2, 0.1])
    check_layout(tab)
    press(tab, "y n ?")
    saved = save(tab, tmp_path / "saved.csv")
    assert list(saved.verdict) == ["yes", "no", "?"] and set(saved.label) == {"=up"}

    again = command("search", "--queries", found, tmp_path / "saved.csv", audio=song, top_k=8)
    asked = pd.read_csv(command("listen", again) / "queue.csv").start.to_numpy()
    assert len(asked) and np.abs(asked[:, None] - saved.start.to_numpy(float)).min() > 0.1


def test_name_clusters_strike_out_outliers_and_train(visit, command, song, tmp_path):
    found = torchcrowd.run("segment", audio=song, clusters=2, out=tmp_path / "found")
    tab = visit(command("listen", found))
    press(tab, "Enter ArrowDown ArrowDown x ArrowDown x Backspace Enter")
    tab.keyboard.type("-x 1?")
    check_layout(tab)
    press(tab, "Enter Enter")
    tab.keyboard.insert_text(MARKUP)
    tab.reload()  # before Enter
    saved = save(tab, tmp_path / "saved.csv")
    assert saved.label.value_counts().to_dict() == {MARKUP: 16, "-x 1?": 15, "": 1}
    assert list(saved.verdict).index("no") == 1

    trained = command("train", audio=tmp_path / "saved.csv", sets="mfcc", model="lda", folds=0)
    notes = json.loads((trained / "metrics.json").read_bytes())["notes"]
    assert any("31 items in 5 groups" in note for note in notes)
    again = command("segment", "--names", found, tmp_path / "saved.csv", audio=song, clusters=2)
    assert read_table(again / "segments.csv").label.value_counts().to_dict() == {
        MARKUP: 16,
        "-x 1?": 15,
    }
    tab = visit(command("listen", again, count=1))
    press(tab, "Enter")
    assert (
        tab.get_by_role("textbox").input_value() == MARKUP
        and len(save(tab, tmp_path / "later.csv")) == 31
    )
