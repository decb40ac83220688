import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from torchcrowd import InputError
from torchcrowd.cli import main, parse_request
from torchcrowd.runs.config import build_config, config_class, config_text, read_request
from torchcrowd.runs.schema import COMMANDS

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


def configured(*words):
    request = parse_request([str(word) for word in words])
    return build_config(request.command, request.flags)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_every_flag(name, capsys):
    assert main([name, "--help", "all"]) == 0
    shown = capsys.readouterr().out
    assert all(f"--{flag.name} " in shown for flag in fields(config_class(name)))


@pytest.mark.parametrize("name", COMMANDS)
def test_plain_help_is_short_and_points_to_the_rest(name, capsys):
    assert main([name, "--help"]) == 0
    shown = capsys.readouterr().out
    assert 5 <= shown.count("\n  --") <= 15 and "\nRun:\n" in shown and "--help all" in shown


def test_help_loads_no_numerical_library():
    script = (
        "import sys; from torchcrowd.cli import main, COMMANDS\n"
        "for name in COMMANDS: main([name, '--help']); main([name, '--help', 'all'])\n"
        "sys.exit(str({'torch', 'numpy', 'pandas'} & set(sys.modules)))"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True
        ).stderr.strip()
        == "set()"
    )


@pytest.mark.parametrize(
    "spelling", [["[mfcc,voice]"], ["[mfcc, voice]"], ["mfcc,voice"], ["mfcc", "voice"]]
)
def test_a_list_may_be_spelt_in_several_ways(spelling):
    assert configured("train", "--sets", *spelling).sets == ["mfcc", "voice"]


def test_flags_take_their_declared_types():
    config = configured(
        *(
            "train",
            "--classes",
            "[no,007,1e3]",
            "--penalty",
            "1e-3",
            "--folds",
            "loo",
            "--missing",
            "-1",
        ),
        *("--skip-missing", "--group", "none", "--band=[100,4000]", "--overwrite", "false"),
    )
    assert (config.classes, config.penalty, config.folds) == (["no", "007", "1e3"], [0.001], "loo")
    assert (config.skip_missing, config.overwrite, config.group, config.band) == (
        True,
        False,
        "none",
        (100, 4000),
    )
    assert configured("predict", "runs/a").run == Path("runs/a").absolute()


def test_a_configs_paths_are_relative_to_it_and_flags_override_it(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "job: train\naudio: clips\\day1\nlabels: r.csv\nfolds: 3\nencoder: org/name\n"
    )
    config = configured("run", tmp_path / "a.yaml", "--folds", 0, "--labels", "other.csv")
    assert (config.audio, config.labels) == (tmp_path / "clips/day1", Path("other.csv").absolute())
    assert (config.folds, config.encoder) == (0, "org/name")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_may_come_from_notepad(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("job: train\r\nclasses: [légère, no]\r\n".encode(encoding))
    assert configured("run", tmp_path / "a.yaml").classes == ["légère", "no"]


@pytest.mark.parametrize("name", ["~$ratings.csv", "[2020] ratings.csv"])
def test_a_name_may_begin_with_a_tilde_or_a_bracket(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).touch()
    (tmp_path / "a.yaml").write_text(f"job: aggregate\nlabels: '{name}'\nsheet: '{name}'")
    assert configured("aggregate", "--labels", name).labels == tmp_path / name
    from_file = configured("run", tmp_path / "a.yaml")
    assert (from_file.labels, from_file.sheet) == (tmp_path / name, name)


def test_the_resolved_config_reads_back_equal(tmp_path):
    request = parse_request(
        ["train", "--classes", "['null',no,007]", "--merge", "{a: [1,2]}", "--audio", "é x"]
    )
    (tmp_path / "config.yaml").write_text(config_text(request), encoding="utf-8")
    assert configured("run", tmp_path / "config.yaml") == build_config("train", request.flags)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("job: train\nlables: a.csv", "Did you mean labels"),
        ("job: train\nsweep: {modle: [gp]}", "Did you mean model"),
        ("job: train\nsweep: {model: gp}", "list of values"),
        ("labels: a.csv", "`job` must name a command"),
        ("", "key: value"),
        ("job: train\nseed: 1\nseed: 2", "line 3: seed is set twice. Keep one.\n"),
        ("job: train\nsweep: {a: [{seed: 1, seed: 2}]}", "line 2: seed is set twice"),
        ("job: train\n\tseed: 1", "line 2: not valid YAML"),
        ("job: train\nseed: many", "--seed cannot be 'many'"),
        ("job: train\nmodel: forest", "auto|softmax"),
        ("job: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("job: train\nsets: " + "[" * 5000, "20 levels"),
        ("job: train\nsets: &a [*a]", "20 levels"),
        (
            "a0: &a0 [x,x]\n"
            + "".join(f"a{k}: &a{k} [*a{k - 1},*a{k - 1}]\n" for k in range(1, 60)),
            "100,000 values",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, command, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    assert cause in command("run", tmp_path / "a.yaml", refused=True)


def test_bad_words_are_refused_with_a_suggestion(command):
    assert "Did you mean train" in command("trian", refused=True)
    assert "Did you mean folds" in command("train", fold=3, refused=True)
    assert "not a device" in command("demo", device="gpu", refused=True)
    assert "--device cpu" in command(
        "demo", device=f"cuda:{torch.cuda.device_count()}", refused=True
    )


def test_a_huge_sweep_is_refused(tmp_path):
    values = list(range(200))
    (tmp_path / "a.yaml").write_text(f"job: train\nsweep:\n  seed: {values}\n  folds: {values}")
    with pytest.raises(InputError, match="40,000 runs"):
        read_request(tmp_path / "a.yaml").combinations()


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_every_shipped_config_is_valid(path):
    request = read_request(path)
    assert all(
        build_config(request.command, request.flags | swept) for swept in request.combinations()
    )
