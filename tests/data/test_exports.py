import pandas as pd
import parselmouth
import pytest
from parselmouth.praat import call
from pympi.Elan import Eaf

from torchcrowd.data.annotations.own_files import find_own_files
from torchcrowd.data.annotations.writing import Exporter, write_annotations
from torchcrowd.data.audio import Clip
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions, ExportOptions
from torchcrowd.errors import InputError


@pytest.fixture
def events(record):
    rows = [(0.1, 0.3, "1", 0.93, 500, 3000), (0.5, 0.75, 'ŋ "<&>"', 0.4, None, None)]
    table = pd.DataFrame(rows, columns=["start", "end", "label", "confidence", "low_hz", "high_hz"])
    return table.assign(path=record("audio/take.wav", 1), item="take", seconds=1.0)


def add(events, source, folder):
    own_files, _ = find_own_files(source, events.path, AudioOptions())
    (written,) = write_annotations(events, folder, [], add_to=own_files)
    return written


def spans_of(path, **options):
    manifest = read_manifest(path, AudioOptions(**options))
    return [
        (round(c.start, 6), round(c.end, 6), text)
        for c, text in zip(manifest.clips, manifest.table.label, strict=True)
    ]


def tier_names(grid):
    return [
        call(grid, "Get tier name", number + 1)
        for number in range(call(grid, "Get number of tiers"))
    ]


@pytest.mark.parametrize("name", ["textgrid", "elan", "audacity", "raven"])
def test_scores_do_not_come_back_as_labels(name, events, tmp_path):
    (written,) = write_annotations(events, tmp_path / "out", [name])
    assert written.name.startswith("take.torchcrowd.")
    assert spans_of(written, audio=tmp_path / "audio") == list(
        events[["start", "end", "label"]].itertuples(False, None)
    )


def test_each_format_holds_the_score_and_the_band(events, tmp_path):
    grid, document, labels, table = write_annotations(
        events, tmp_path, ["textgrid", "elan", "audacity", "raven"]
    )
    grid = parselmouth.read(str(grid))
    assert tier_names(grid) == ["torchcrowd", "torchcrowd score", "torchcrowd Hz"]
    assert [call(grid, "Get label of interval", tier, 2) for tier in (1, 2, 3)] == [
        "1",
        "0.93",
        "500-3000",
    ]
    document = Eaf(str(document))
    assert document.get_annotation_data_for_tier("torchcrowd score")[0] == (100, 300, "0.93", "1")
    assert document.get_annotation_data_for_tier("torchcrowd Hz")[0] == (100, 300, "500-3000", "1")
    assert labels.read_text("utf-8").startswith(
        "0.100000\t0.300000\t1 (score 0.93)\n\\\t500.000000\t3000.000000\n"
    )
    first = pd.read_csv(table, sep="\t").iloc[0]
    assert first[["Score", "Low Freq (Hz)", "High Freq (Hz)"]].tolist() == [0.93, 500, 3000]


@pytest.mark.parametrize("origin", [0, 20])
@pytest.mark.parametrize(
    "form", ["Save as text file", "Save as short text file", "Save as chronological text file"]
)
def test_a_copied_grid_is_the_users_own_with_new_tiers(form, origin, events, tmp_path):
    theirs, path = (
        call("Create TextGrid", origin, origin + 1, "words bell", "bell"),
        tmp_path / "take.TextGrid",
    )
    call(theirs, "Insert boundary", 1, origin + 1 / 3)
    call(theirs, "Set interval text", 1, 2, ' ðə "two"\nlines ')
    call(theirs, "Insert point", 2, origin + 1e-5, "ding")
    call(theirs, form, str(path))
    before = path.read_bytes()
    written = add(events, path, tmp_path / "out")
    assert path.read_bytes() == before and written.name != path.name
    copy = parselmouth.read(str(written))
    assert call(copy, "Get start time of interval", 3, 2) == pytest.approx(origin + 0.1)
    for _ in range(3):
        call(copy, "Remove tier", 3)
    assert copy == parselmouth.read(str(path))


@pytest.mark.parametrize("domain", [(0, 0.4), (0, 0.6), (0.2, 0.45), (0.8, 1)])
def test_a_grid_of_part_of_the_recording_is_extended_to_hold_every_span(domain, events, tmp_path):
    theirs, path = (
        call("Create TextGrid", *domain, "words bell", "bell"),
        tmp_path / "take.TextGrid",
    )
    call(theirs, "Set interval text", 1, 1, "mine")
    theirs.save(str(path))
    written, audio = add(events, path, tmp_path / "out"), tmp_path / "audio"
    assert spans_of(written, tier="words", audio=audio) == [(*domain, "mine")]
    assert spans_of(written, tier="torchcrowd", audio=audio) == list(
        events[["start", "end", "label"]].itertuples(False, None)
    )
    copy = parselmouth.read(str(written))
    assert (copy.xmin, copy.xmax) == (min(domain[0], 0.1), max(domain[1], 0.75))
    last = call(copy, "Get number of intervals", 1)
    assert call(copy, "Get start time of interval", 1, 1) == copy.xmin
    assert call(copy, "Get end time of interval", 1, last) == copy.xmax


def test_an_earlier_export_keeps_its_tiers_and_its_name(events, tmp_path):
    (first,) = write_annotations(
        events[["start", "end", "label", "path", "seconds"]], tmp_path, ["textgrid"]
    )
    first = first.rename(tmp_path / "audio" / first.name)
    second = add(events[:1].assign(label="new"), first, tmp_path / "out")
    assert second.name != first.name
    assert len(spans_of(second, tier="torchcrowd", audio=tmp_path / "audio")) == 2
    assert spans_of(second, tier="torchcrowd 2", audio=tmp_path / "audio") == [(0.1, 0.3, "new")]


def test_a_copied_elan_document_keeps_its_tiers_its_clock_and_its_link(events, tmp_path):
    theirs, path = Eaf(), tmp_path / "session.eaf"
    theirs.add_linked_file(
        "file:///gone/take.wav", "./audio/take.wav", "audio/x-wav", time_origin=50
    )
    theirs.add_annotation("default", 10, 400, "theirs")
    theirs.to_file(str(path))
    written = add(events, path, tmp_path / "out")
    copy = Eaf(str(written))
    assert copy.get_annotation_data_for_tier("default") == [(10, 400, "theirs")]
    assert copy.get_annotation_data_for_tier("torchcrowd")[0] == (50, 250, "1")
    assert len(copy.annotations) == 7
    assert (written.parent / copy.media_descriptors[0]["RELATIVE_MEDIA_URL"]).samefile(
        events.path[0]
    )
    assert spans_of(written, tier="torchcrowd")[0] == (0.1, 0.3, "1")
    warnings = []
    Exporter(ExportOptions(add_to=path), [Clip("take", events.path[0])], warnings.append)
    assert "session.eaf begin after the recording" in warnings[0]


def test_files_that_fit_no_recording_or_the_same_one_are_refused(events, record, tmp_path):
    def refusal(**grids):
        folder = tmp_path / "-".join(grids)
        for name, seconds in grids.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            call("Create TextGrid", 0, seconds, "words", "").save(
                str(folder / name / "take.TextGrid")
            )
        with pytest.raises(InputError) as error:
            find_own_files(folder, events.path, AudioOptions())
        return str(error.value)

    assert "both annotate" in refusal(ann=1, bo=1)
    assert "its times are not this recording's" in refusal(long=9)
    record("other/other/take.wav", 2)
    assert "no recording of --audio belongs" in refusal(other=2)
    with pytest.raises(InputError, match="no TextGrid or ELAN file"):
        find_own_files(tmp_path / "audio", events.path, AudioOptions())
