"""The listening page, worked in Chromium and Firefox, and its file fed back to the commands."""

import importlib.util
import json
import random
from importlib import resources

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from browser import CHROMIUM, FIREFOX, PATIENCE, open_browser, open_firefox, wait_until
from scipy.signal import resample_poly

import torchcrowd
from torchcrowd.data.audio import Clip, read_audio, write_wav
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
# No sound starts until the test calls `unmute`, so it need not race one.
MUTED = """const unmuted = new Promise(done => (window.unmute = done));
const resume = AudioContext.prototype.resume;
AudioContext.prototype.resume = function () { return unmuted.then(() => resume.call(this)); };"""
# The first sound plays into a buffer, as Firefox's clock stands still without a sound card.
RECORDER = """void (() => {
  window.AudioContext = class extends OfflineAudioContext {
    constructor() { super(1, 48000, 48000); }
    async resume() {}
  };
  const start = AudioBufferSourceNode.prototype.start;
  window.recording = new Promise(done => {
    AudioBufferSourceNode.prototype.start = async function (...times) {
      await start.apply(this, times);
      const samples = (await this.context.startRendering()).getChannelData(0);
      done([1 / this.playbackRate.value, [...samples]]);
    };
  });
})()"""
SLIDERS = {"range": "[0,100]", "traits": "[G,R]", "annotator": "ann"}


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture
def visit(browser, request):
    """Opens a run's page in a new tab of one browser profile, a phone's width across.

    No tab may err or fetch. A test that takes `finger` gets a touch screen.
    """
    faults = []
    is_phone = "finger" in request.fixturenames
    with browser.new_context(
        viewport={"width": 340, "height": 700}, offline=True, has_touch=is_phone, is_mobile=is_phone
    ) as profile:
        profile.set_default_timeout(1000 * PATIENCE)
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


@pytest.fixture
def finger():
    def swipe(tab, control, share, across, down):
        """From a `share` of the control's width, by so many pixels."""
        control.scroll_into_view_if_needed()
        box = control.bounding_box()
        x, y = box["x"] + share * box["width"], box["y"] + box["height"] / 2
        screen = tab.context.new_cdp_session(tab)
        for step in range(6 if across or down else 1):
            point = {"x": x + across * step / 5, "y": y + down * step / 5}
            kind = "touchMove" if step else "touchStart"
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    return swipe


@pytest.fixture(scope="module")
def beeps(tmp_path_factory):
    """Twelve recordings that are quickly heard, and too low to be slowed."""
    folder = tmp_path_factory.mktemp("beeps")
    for k in range(12):
        write_wav(
            folder / f"voice{k:02d}.wav", 0.5 * np.sin(np.arange(800) * (k + 10) / 80), 16_000
        )
    return folder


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


@pytest.fixture(scope="module")
def hits(song):
    queries = pd.DataFrame({"path": [song], "start": 0.2, "end": 0.3, "label": "=up"})
    write_table(queries, path := song.with_name("queries.csv"))
    return torchcrowd.run("search", audio=song, queries=path, top_k=8, out=song.with_name("hits"))


@pytest.fixture(scope="module")
def clusters(song):
    return torchcrowd.run("segment", audio=song, clusters=2, out=song.with_name("clusters"))


def press(tab, keys):
    """Each once the item that is shown has had its first hearing."""
    for key in keys.split():
        listen(tab)
        tab.keyboard.press(key)


def listen(tab):
    if tab.locator(".unheard:visible").count():
        if not tab.evaluate("Boolean(player.playing)"):
            tab.keyboard.press("Space")
        tab.wait_for_function("() => !document.querySelector('.unheard')")


def begin(tab):
    press(tab, "Enter")
    listen(tab)
    return tab


def button(tab, name):
    return tab.get_by_role("button", name=name, exact=True)


def click_slider(tab, name, share):
    box = tab.get_by_role("slider", name=name).bounding_box()
    tab.mouse.click(box["x"] + share * box["width"], box["y"] + box["height"] / 2)


def fields(tab):
    return [field.input_value() for field in tab.locator("#questions").get_by_role("textbox").all()]


def status(tab):
    return tab.get_by_role("status").inner_text()


def cells(table, *columns):
    return table[list(columns)].to_numpy().tolist()


def save(tab, path):
    with tab.expect_download() as download:
        tab.keyboard.press("Control+s")
    download.value.save_as(path)
    return read_table(path)


def left(tab):
    return int(tab.inner_text("#left").split()[0])


def heard(tab, key):
    """The first sound that a key plays."""
    listen(tab)
    tab.evaluate("player.stop(); played.length = 0")
    tab.keyboard.press(key)
    return tab.evaluate(
        "new Promise(done => (function look() { played[0] ? done(played[0]) : setTimeout(look) "
        "})())"
    )


def check_layout(tab):
    """Nothing is wider than the screen, and a screen reader has a name for every control and
    picture.
    """
    assert tab.evaluate("document.documentElement.scrollWidth") <= tab.viewport_size["width"]
    nodes = tab.context.new_cdp_session(tab).send("Accessibility.getFullAXTree")["nodes"]
    roles = ("button", "textbox", "slider", "combobox", "image", "progressbar")
    controls = [node for node in nodes if not node["ignored"] and node["role"]["value"] in roles]
    assert len(controls) > 4 and all(node["name"]["value"] for node in controls)


def test_rate_by_keyboard_reload_save_and_train(visit, command, beeps, tmp_path):
    ids = [f'=secret{k}, "{MARKUP}' for k in range(12)]
    clips = pd.DataFrame({"item": ids, "path": [beeps / f"voice{k:02d}.wav" for k in range(12)]})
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
    assert (rate, offset, length) == pytest.approx((1, 0, held), abs=0.002)
    assert tab.inner_text("body").count(MARKUP) == 3 and not tab.locator("img").count()
    assert tab.title() == "Listen and rate"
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


def test_cells_are_escaped_as_write_table_escapes_them(visit, command, beeps):
    tab = visit(command("listen", audio=beeps, classes="[a,b]", count=1))
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("'=+-@ 1.ea"), rng.integers(1, 5))) for _ in range(2000)]
    assert tab.evaluate("texts => texts.map(csvCell)", texts) == escape(pa.array(texts)).to_pylist()


def test_sliders_for_several_traits_and_raters_who_share_a_browser(visit, command, beeps, tmp_path):
    flags = {"audio": beeps, "range": "[-3,3]", "traits": "[G,R]", "count": 2}
    run, other = command("listen", **flags), command("listen", **flags, seed=1)
    ann = visit(run)
    press(ann, "Enter A n n Enter")
    press(ann, "Enter 7 Enter")  # an untouched slider and a number off the scale are no answers
    assert "from -3 to 3" in ann.get_by_role("status").inner_text()
    press(ann, "- 1 , 5 Enter ? 2")
    check_layout(ann)
    ben = visit(run)
    press(ben, "B e n Enter")
    assert left(ben) == 2
    listen(ben)
    click_slider(ben, "R", 0.5)  # on its thumb, which does not move
    assert save(ben, tmp_path / "ben.csv")[["annotator", "trait", "label"]].to_numpy().tolist() == [
        ["Ben", "R", "0"]
    ]
    elsewhere = visit(other)
    press(elsewhere, "A n n Enter")
    assert left(elsewhere) == 2

    ann.reload()
    press(ann, "A n n Enter")
    saved = save(ann, tmp_path / "ann.csv")
    assert saved[["trait", "label"]].to_numpy().tolist() == [["G", "-1.5"], ["R", ""], ["G", "2"]]


def test_no_answer_is_lost_to_a_second_tab_a_new_page_or_a_browser_without_storage(
    visit, command, beeps, tmp_path
):
    flags = {
        "audio": beeps,
        "classes": "[calm,sad]",
        "annotator": "ann",
        "out": tmp_path / "page",
    }
    run = command("listen", **flags, count=4)
    one, two = visit(run), visit(run)
    press(one, "Enter 1")
    one.close()
    two.wait_for_function("() => new Answers('ann').openCards().length === 3")
    begin(two)
    two.get_by_role("button", name="sad").dblclick()
    listen(two)
    two.keyboard.down("1")
    listen(two)
    two.keyboard.down("1")  # held down
    assert left(two) == 1

    command("listen", **flags, count=3, overwrite="true")
    two.reload()
    with two.expect_download() as download:
        two.get_by_role("button", name="Save ratings-ann").click()
    assert (
        list(pd.read_csv(download.value.path()).label) == ["calm", "sad", "calm"] and left(two) == 3
    )

    for refused in "setItem", "getItem = Storage.prototype.setItem":
        refusing = visit(run, f"Storage.prototype.{refused} = () => {{ throw new Error() }}")
        press(refusing, "Enter 2")
        assert "will not keep" in refusing.get_by_role("alert").inner_text()
        [(label, time)] = cells(save(refusing, tmp_path / "saved.csv"), "label", "timestamp")
        assert label == "sad" and time


def test_unsaved_answers_of_a_page_of_release_0_2_0_are_offered(visit, command, beeps):
    text = "item,annotator,label,listen_page,timestamp\r\nv,ann,a,page-0,2026\r\n"
    kept = json.dumps({"name": "ratings-ann-0.csv", "text": text, "page": "page-0"})
    keep = f"localStorage[`torchcrowd unsaved ${{location.pathname}} ratings-ann-0.csv`] = {kept!r}"
    tab = visit(command("listen", audio=beeps, classes="[a,b]", count=1), keep)
    with tab.expect_download() as download:
        button(tab, "Save ratings-ann-0.csv").click()
    assert download.value.path().read_bytes().decode("utf-8-sig") == text


def test_many_classes_are_a_list_and_a_file_that_was_cut_short_says_so(
    visit, command, beeps, tmp_path
):
    classes = [f"sp{k}" for k in range(40)] + ["wren"]
    run = command("listen", audio=beeps, classes=json.dumps(classes), annotator="ann", count=3)
    page = (run / "listen.html").read_text("utf-8")
    (run / "listen.html").write_text(page[: page.index('id="sound-2"') + 500], "utf-8")
    tab = visit(run)
    press(tab, "Enter w Enter s Enter")
    assert "cut short" in tab.inner_text("main") and list(save(tab, tmp_path / "a.csv").label) == [
        "wren",
        "sp0",
    ]


def test_judge_hits_and_search_again(visit, command, song, hits, tmp_path):
    assert "for ratings" in command("listen", hits, classes="[a,b]", refused=True)
    tab = visit(command("listen", hits, count=4))
    press(tab, "Enter")
    rate, offset, length, held = heard(tab, "Space")
    assert rate == 0.5 and (length, offset, held) == pytest.approx((0.1, 0.3, 0.7), rel=0.25)
    assert heard(tab, "c")[1:3] == pytest.approx([0, held], abs=0.002)
    assert heard(tab, "e")[1:3] == pytest.approx([0.2, 0.1])
    assert heard(tab, "<")[0] == 0.25
    check_layout(tab)
    press(tab, "y n ?")
    saved = save(tab, tmp_path / "saved.csv")
    assert list(saved.verdict) == ["yes", "no", "?"] and set(saved["query"]) == {"=up"}

    again = command("search", "--queries", hits, tmp_path / "saved.csv", audio=song, top_k=8)
    asked = pd.read_csv(command("listen", again) / "queue.csv").start.to_numpy()
    assert len(asked) and np.abs(asked[:, None] - saved.start.to_numpy(float)).min() > 0.1


def test_name_clusters_strike_out_outliers_and_train(visit, command, song, clusters, tmp_path):
    tab = visit(command("listen", clusters))
    press(tab, "Enter ArrowDown ArrowDown Delete ArrowDown Delete Control+z")
    tab.keyboard.type("-x 1?")
    check_layout(tab)
    press(tab, "Enter")
    tab.keyboard.insert_text(MARKUP)
    tab.reload()  # before Enter
    saved = save(tab, tmp_path / "saved.csv")
    assert saved.label.value_counts().to_dict() == {MARKUP: 16, "-x 1?": 15, "": 1}
    assert list(saved.verdict).index("no") == 1

    trained = command("train", audio=tmp_path / "saved.csv", sets="mfcc", model="lda", folds=0)
    notes = json.loads((trained / "metrics.json").read_bytes())["notes"]
    assert any("31 items in 5 groups" in note for note in notes)
    again = command("segment", "--names", clusters, tmp_path / "saved.csv", audio=song, clusters=2)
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


def test_every_run_is_a_page_of_its_own(visit, command, beeps):
    flags = {"audio": beeps, "classes": "[a,b]", "annotator": "ann", "count": 1}
    files = set()
    for instructions in "Roughness", "Breathiness", "Breathiness":
        tab = visit(command("listen", **flags, instructions=instructions))
        assert left(tab) == 1
        press(tab, "Enter a")
        with tab.expect_download() as download:
            press(tab, "Control+s")
        files.add(download.value.suggested_filename)
    assert len(files) == 3


def test_scrolling_from_a_slider_changes_nothing(visit, finger, command, beeps, tmp_path):
    flags = SLIDERS | {"traits": "[G,R,B,A,S,I]"}
    tab = begin(visit(command("listen", audio=beeps, **flags, count=1)))
    press(tab, "5 1 Escape")
    for name, across in ("G", 0), ("B", 20):  # one that is set, and one that is not
        tab.evaluate("scrollTo(0, 0)")
        finger(tab, tab.get_by_role("slider", name=name), 0.95, across, -90)
        tab.wait_for_function("() => scrollY > 0")
    assert cells(save(tab, tmp_path / "saved.csv"), "trait", "label") == [["G", "51"]]
    assert fields(tab) == ["51", "", "", "", "", ""]


def test_a_tap_or_a_sideways_drag_sets_a_slider(visit, finger, command, beeps, tmp_path):
    tab = begin(visit(command("listen", audio=beeps, **SLIDERS, count=1)))
    finger(tab, tab.get_by_role("slider", name="G"), 0.5, 0, 0)
    wait_until(lambda: fields(tab)[0])
    finger(tab, tab.get_by_role("slider", name="R"), 0.8, -300, 10)
    wait_until(lambda: not left(tab))
    button(tab, "Next").tap()
    assert list(save(tab, tmp_path / "saved.csv").label) == ["50", "0"]


def test_arrows_move_between_questions_and_items_and_change_no_answer(
    visit, command, beeps, tmp_path
):
    tab = begin(visit(command("listen", audio=beeps, **SLIDERS, count=4)))
    press(tab, "4 ArrowDown 5 Enter")
    assert tab.inner_text("#heading") == "Item 2 of 4"
    listen(tab)
    click_slider(tab, "G", 0.999)
    click_slider(tab, "R", 0.5)
    press(tab, "ArrowRight 1 ArrowUp 2 ArrowDown 3 ArrowDown 4 ArrowRight")
    assert tab.inner_text("#heading") == "Item 4 of 4"
    assert list(save(tab, tmp_path / "saved.csv").label) == ["4", "5", "100", "50", "2", "4"]

    classes = json.dumps([f"sp{k}" for k in range(40)] + ["wren", "yak"])
    flags = {"classes": classes, "traits": "[G,R]", "annotator": "ann", "count": 2}
    tab = visit(command("listen", audio=beeps, **flags))
    press(tab, "Enter w ArrowDown w ArrowRight")
    assert tab.inner_text("#heading") == "Item 2 of 2"
    assert list(save(tab, tmp_path / "saved.csv").label) == ["wren", "wren"]


def test_a_number_off_the_scale_leaves_the_old_answer_and_says_so(visit, command, beeps, tmp_path):
    tab = begin(visit(command("listen", audio=beeps, **SLIDERS, count=2)))
    press(tab, "5 1 Enter ? ArrowLeft")
    for keys in "1 5 0", "Enter 5 Backspace Backspace 1 5 0 ArrowRight", "4 x", "Escape":
        press(tab, keys)
        assert list(save(tab, tmp_path / "saved.csv").label) == ["51", ""]
        press(tab, "Escape 1 0 1")
        assert status(tab) == "Give a number from 0 to 100. The answer stays 51."
    press(tab, "ArrowDown ArrowDown 2 0 0 Escape")
    assert (
        fields(tab) == ["51", ""]
        and button(tab, "Cannot tell").last.get_attribute("aria-pressed") == "true"
    )


def test_a_later_file_withdraws_a_rating_that_was_undone(visit, command, beeps, tmp_path):
    tab = visit(command("listen", audio=beeps, classes="[a,b]", annotator="ann", count=3))
    press(tab, "Enter a b a")
    save(tab, first := tmp_path / "first.csv")
    tab.evaluate("Date.now = () => 0")  # the clock is put back
    press(tab, "Backspace")
    saved = save(tab, second := tmp_path / "second.csv")
    for files in (first, second), (second, first):
        consensus = read_table(command("aggregate", "--labels", *files) / "consensus.csv")
        assert set(consensus["item"]) == set(saved["item"][:2])


def test_a_later_file_withdraws_a_verdict(visit, command, song, hits, tmp_path):
    tab = visit(command("listen", hits, count=3))
    press(tab, "Enter y y y")
    save(tab, first := tmp_path / "first.csv")
    press(tab, "Backspace ArrowLeft ?")
    saved = save(tab, second := tmp_path / "second.csv")
    assert list(saved.verdict) == ["yes", "?", ""]
    again = command("search", "--queries", hits, first, second, audio=song, top_k=8)
    assert list(read_table(again / "verdicts.csv").verdict).count("yes") == 1


def test_a_hit_is_given_another_label(visit, command, song, hits, tmp_path):
    tab = visit(command("listen", hits, count=4))
    press(tab, "Enter l")
    tab.keyboard.type(f"yn? {MARKUP}")
    press(tab, "Enter")
    tab.get_by_role("textbox", name="Another label").click()
    check_layout(tab)
    button(tab, f"yn? {MARKUP}").click()
    press(tab, "l = u p Enter y ArrowLeft l q Backspace")
    saved = save(tab, tmp_path / "saved.csv")
    assert cells(saved, "verdict", "label") == [["no", f"yn? {MARKUP}"]] * 2 + [["yes", "=up"]] * 2
    again = command("search", "--queries", hits, tmp_path / "saved.csv", audio=song, top_k=8)
    assert f"yn? {MARKUP}" in set(read_table(again / "hits.csv")["query"])


def test_typing_on_the_naming_page_goes_into_the_field(visit, command, clusters, tmp_path):
    tab = visit(command("listen", clusters))
    press(tab, "Enter ArrowDown x i ArrowDown ? < Space 1 ArrowLeft Backspace ArrowUp Enter")
    press(tab, "Backspace Escape Backspace Enter")
    assert "Type a name" in status(tab)
    button(tab, "Play 2").click()
    press(tab, "x q ArrowDown Backspace Enter Backspace")
    saved = save(tab, tmp_path / "saved.csv")
    assert saved.label.value_counts().to_dict() == {"xi?<1": 16, "x": 16}


def test_names_are_offered_cleared_and_dropped(visit, command, song, clusters, tmp_path):
    tab = visit(command("listen", clusters))
    press(tab, "Enter")
    tab.get_by_role("textbox").fill("trill")
    press(tab, "Enter")
    assert button(tab, "trill").count()
    button(tab, "trill").click()
    saved = save(tab, first := tmp_path / "first.csv")
    assert set(saved.label) == {"trill"}
    named = command("segment", "--names", clusters, first, audio=song, clusters=2)

    tab = visit(command("listen", named))
    press(tab, "Enter z")
    assert not button(tab, "trill").count()
    press(tab, "Backspace")
    assert button(tab, "trill").count()
    press(tab, "Enter")
    button(tab, "Drop the group").click()
    save(tab, second := tmp_path / "second.csv")
    again = command("segment", "--names", named, second, audio=song, clusters=2)
    labels = read_table(again / "segments.csv").label
    assert len(labels) == 16 and "trill" not in set(labels)


def test_a_name_is_found_without_its_accents_and_keeps_one_spelling(
    visit, command, clusters, tmp_path
):
    tab = begin(visit(command("listen", clusters)))
    tab.get_by_role("textbox").fill("mw\u00e1na")
    press(tab, "Enter W a n")
    assert button(tab, "mw\u00e1na").count()
    tab.get_by_role("textbox").fill("mwa\u0301na")
    assert set(save(tab, tmp_path / "saved.csv").label) == {"mw\u00e1na"}


def test_a_cleared_name_is_withdrawn_and_a_group_is_dropped(visit, command, clusters, tmp_path):
    tab = visit(command("listen", clusters))
    press(tab, "Enter")
    tab.get_by_role("textbox").fill("trill")
    save(tab, tmp_path / "saved.csv")
    tab.reload()
    press(tab, "ArrowLeft")
    tab.get_by_role("textbox").fill("")
    saved = save(tab, tmp_path / "saved.csv")
    assert cells(saved, "verdict", "label") == [["?", ""]] * 16 + [["", ""]] * 16
    button(tab, "Drop the group").click()
    assert list(save(tab, tmp_path / "saved.csv").verdict) == ["no"] * 16 + [""] * 16


def test_a_rating_page_is_blind(visit, command, beeps):
    tab = begin(visit(command("listen", audio=beeps, classes="[a,b]", annotator="ann", count=1)))
    assert not tab.locator("img").count() and '"jpeg"' not in tab.content()
    press(tab, "<")
    assert not tab.get_by_role("combobox").count() and heard(tab, "Space")[0] == 1
    press(tab, "a")
    tab.get_by_text("If no file appears").click()
    tab.evaluate("addEventListener('copy', () => (window.copied = `${getSelection()}`))")
    button(tab, "Copy the answers as text").click()
    assert "voice" in tab.evaluate("copied")
    assert "voice" not in tab.inner_html("main") and not tab.locator("textarea").count()


def test_a_rating_needs_a_first_hearing_whose_time_is_saved(visit, command, study, tmp_path):
    flags = {"audio": study / "audio", "annotator": "ann", "count": 2}
    tab = visit(command("listen", **flags, classes="[a,b]"), MUTED)
    for key in "Enter", "a", "?":
        tab.keyboard.press(key)
    button(tab, "b").click()
    assert left(tab) == 2 and "Listen first" in status(tab)
    tab.evaluate("unmute()")
    press(tab, "a")
    length = tab.evaluate("played[0][2]")
    [seconds] = save(tab, tmp_path / "saved.csv").seconds_heard
    assert float(seconds) == pytest.approx(length, 0.02)

    # A number that is begun too early must not lose its first digit.
    tab = visit(command("listen", **flags, range="[0,100]"), MUTED)
    for key in "Enter", "7", "ArrowRight":
        tab.keyboard.press(key)
    assert left(tab) == 2 and "not heard" in status(tab)
    tab.keyboard.press("4")
    tab.evaluate("unmute()")
    press(tab, "5 Enter")
    assert list(save(tab, tmp_path / "saved.csv").label) == ["45"]


def test_ten_seconds_are_a_first_hearing_of_a_long_item(visit, command, song):
    tab = visit(command("listen", audio=song, classes="[a,b]", annotator="ann"))
    tab.evaluate("Object.defineProperty(AudioContext.prototype, 'currentTime', {get: () => now})")
    tab.evaluate("window.now = 1000")
    tab.keyboard.press("Enter")
    tab.wait_for_function("() => played.length")
    for seconds, unanswered in (9, 1), (11, 0):
        tab.evaluate(f"now = 1000 + {seconds}")
        tab.wait_for_function(f"() => answers.secondsHeard(0) > {seconds - 1}")
        tab.keyboard.press("a")
        assert left(tab) == unanswered


def test_a_hit_without_a_picture_is_boxed_and_played(visit, command, hits, monkeypatch):
    monkeypatch.setattr("torchcrowd.report.listening.MAX_DRAWN_SAMPLES", 0)
    tab = begin(visit(command("listen", hits, count=1)))
    assert tab.locator(".box").count() == 2 and not tab.locator("img").count()
    assert heard(tab, "e")[1:3] == pytest.approx([0.2, 0.1])


def test_the_next_person_starts_afresh(visit, command, beeps):
    tab = visit(command("listen", audio=beeps, classes="[a,b]", count=2))
    press(tab, "A n n Enter a")
    tab.reload()
    assert tab.get_by_role("button").all_inner_texts() == ["Start"] and "Ann" in status(tab)
    press(tab, "a n n")
    assert "someone else" in status(tab)
    press(tab, "Enter")
    assert left(tab) == 1
    check_layout(tab)
    with tab.expect_download() as download:
        button(tab, "Next person").click()
    assert cells(pd.read_csv(download.value.path()), "annotator", "label") == [["Ann", "a"]]
    press(tab, "B e n Enter Backspace")
    assert left(tab) == 2 and not tab.get_by_role("button", pressed=True).count()


def test_next_is_on_a_phones_screen(visit, finger, command, beeps, hits, clusters):
    sliders = SLIDERS | {"audio": beeps, "traits": "[G,R,B,A,S]", "count": 1}
    for run in command("listen", clusters), command("listen", hits), command("listen", **sliders):
        tab = visit(run)
        button(tab, "Start").tap()
        box = button(tab, "Next").bounding_box()
        assert box["x"] + box["width"] <= 340 and box["y"] + box["height"] <= 700
        assert tab.evaluate("document.activeElement.tagName") != "INPUT"  # no keyboard covers it
        check_layout(tab)


@pytest.mark.parametrize("mode", ["ratings", "verdicts", "names"])
def test_any_sequence_of_actions_leaves_the_answers_of_a_plain_dictionary(
    mode, visit, command, beeps, hits, clusters, tmp_path
):
    """The files are read as a user's are: all together, and the latest time wins."""
    words = {"ratings": [], "verdicts": [hits], "names": [clusters]}[mode]
    flags = SLIDERS | {"audio": beeps} if mode == "ratings" else {}
    run = command("listen", *words, **flags, count=2)
    # For each question: the keys that give an answer, and the verdict and label that it saves.
    answers = {
        "ratings": {"7 Enter": ("", "7"), "1 0 0 Enter": ("", "100"), "?": ("", "")},
        "verdicts": {
            "y": ("yes", "=up"),
            "n": ("no", ""),
            "?": ("?", ""),
            "l x Enter": ("no", "x"),
        },
        "names": {"x Enter": ("yes", "x"), "0 0 7 Enter": ("yes", "007"), "Tab Enter": ("no", "")},
    }[mode]
    traits = ["G", "R"] if mode == "ratings" else [""]
    asked = {"ratings": "item", "verdicts": "start", "names": "cluster"}[mode]

    tab, rng = begin(visit(run)), random.Random(mode)
    ids = tab.evaluate(f"form.cards.map(card => card.rows[0].{asked})")
    given, history, files = {}, [], []
    for action in [
        "answer",
        *rng.choices(["answer", "undo", "reload", "save"], [5, 3, 1, 3], k=50),
    ]:
        if action == "answer":
            card, trait, keys = rng.randrange(2), rng.choice(traits), rng.choice(list(answers))
            press(tab, " ".join(["Escape", "ArrowLeft", "ArrowLeft", *["ArrowRight"] * card]))
            if mode == "ratings":
                press(tab, "ArrowUp" if trait == "G" else "ArrowDown")
            is_repeated = history and history[-1][0] == (card, trait)
            if not (is_repeated and given.get((ids[card], trait)) == answers[keys]):
                history.append(((card, trait), dict(given)))
                press(tab, keys)
                given[ids[card], trait] = answers[keys]
        elif action == "undo":
            press(tab, "Control+z")
            given = history.pop()[1] if history else given
        elif action == "reload":
            tab.reload()
            history = []
        else:
            files.insert(rng.randint(0, len(files)), save(tab, tmp_path / "saved.csv"))
            rows = pd.concat(files).sort_values("timestamp")
            saved = {}
            for row in rows.to_dict("records"):
                is_undone = row.get("undone") or row.get("verdict") == ""
                answer = None if is_undone else (row.get("verdict", ""), row["label"])
                saved[row[asked], row.get("trait", "")] = answer
            assert {key: answer for key, answer in saved.items() if answer} == given
        assert left(tab) == sum(any((key, trait) not in given for trait in traits) for key in ids)


def test_storage_works_however_early_the_script_runs(visit, tmp_path):
    """With no markup before it, the script often outruns a busy Chromium."""
    script = (resources.files("torchcrowd.report") / "listening_page/answers.js").read_text("utf-8")
    count = 'storage.set(["visits"], (storage.get("visits") ?? 0) + 1);'
    (tmp_path / "listen.html").write_text(
        f'<script type="application/json" id="form">{{}}</script><script>{script}{count}</script>'
    )
    tab = visit(tmp_path)
    for _ in range(39):
        tab.reload()
    assert tab.evaluate("storage.get('visits')") == 40


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    if FIREFOX is None:
        pytest.skip("needs Firefox on the PATH")
    with open_firefox(profile := tmp_path_factory.mktemp("firefox")) as tab:
        yield tab, profile


@pytest.mark.parametrize("name", ["chromium", "firefox"])
def test_the_samples_that_are_played_are_those_of_the_span(name, request, command, song, hits):
    samples = read_audio(Clip("song", song))

    def check(run, keys, start, end):
        if name == "firefox":
            tab, _ = request.getfixturevalue("firefox")
            tab.goto((run / "listen.html").as_uri())
        else:
            tab = request.getfixturevalue("visit")(run)
        tab.evaluate(RECORDER)
        tab.evaluate("document.getElementById('autoplay').checked = false")
        tab.click("#start")
        (tab if name == "firefox" else tab.keyboard).type(keys)
        slowdown, played = tab.evaluate("window.recording")
        played = np.array(played)[2400:]  # after the lead of 0.05 s
        expected = resample_poly(samples, 3 * round(slowdown), 1)
        expected = expected[round(start * 48_000 * slowdown) : round(end * 48_000 * slowdown)]
        within, after = np.split(played, [len(expected)])
        assert np.corrcoef(within, expected)[0, 1] > 0.95 and np.abs(after).max() < 0.01
        assert np.abs(within).max() > 0.5

    for end in 0.252, 0.27:
        spans = song.with_name(f"{name}{end}.csv")
        write_table(pd.DataFrame({"path": [song], "start": 0.24, "end": end}), spans)
        check(command("listen", audio=spans, classes="[a,b]", annotator="ann"), " ", 0.24, end)
    check(command("listen", hits, count=1), "e", 0.2, 0.3)


def test_firefox_takes_the_same_keys_and_saves_the_same_file(firefox, command, beeps, clusters):
    tab, downloads = firefox
    backspace, enter, right, down, delete = "\ue003\ue006\ue014\ue015\ue017"

    def begin(run):
        tab.goto((run / "listen.html").as_uri())
        tab.evaluate(RECORDER)
        tab.click("#start")
        wait_until(lambda: tab.evaluate("!document.querySelector('.unheard')"))

    def saved(mode):
        tab.click("#save")
        [path] = wait_until(lambda: list(downloads.glob(f"{mode}-*[0-9a-f].csv")))
        wait_until(lambda: path.stat().st_size and not list(downloads.glob("*.part")))
        table = read_table(path)
        path.unlink()
        return table

    begin(command("listen", audio=beeps, **SLIDERS | {"traits": "[G,R,B]"}, count=1))
    tab.click("fieldset:last-child .slider")
    tab.click("legend")
    tab.type(f"4{down}5{down}150{right}{right}")
    tab.call("WebDriver:Refresh")
    *typed, clicked = saved("ratings").label.astype(int)
    assert typed == [4, 5] and 35 < clicked < 65

    classes = json.dumps([f"sp{k}" for k in range(40)] + ["wren", "yak"])
    flags = {"classes": classes, "traits": "[G,R]", "annotator": "ann", "count": 1}
    begin(command("listen", audio=beeps, **flags))
    tab.type(f"w{down}w{right}")
    assert list(saved("ratings").label) == ["wren", "wren"]

    tab.goto((command("listen", clusters) / "listen.html").as_uri())
    tab.type(f"{enter}{down}{delete}xi{down}/'q{backspace}{enter}{backspace}")
    assert saved("names").label.value_counts().to_dict() == {"": 17, "xi/'": 15}
