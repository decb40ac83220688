"""Input past a limit is refused at once, and a disk that fills loses nothing.

Both run under the kernel's caps.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from torchcrowd.data.audio import write_wav

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
from torchcrowd.cli import main
results = []
for file_size, words in json.loads(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, resource.RLIM_INFINITY))
    with contextlib.redirect_stderr(io.StringIO()) as error:
        results.append([main(words), error.getvalue()])
print(json.dumps(results))
"""
ANY_SIZE = -1


def capped(commands, folder):
    """The exit status and the messages of each (largest file allowed, words)."""
    environment = os.environ | {
        "TORCHCROWD_CACHE": str(folder / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    words = [sys.executable, "-B", "-c", CAPPED, json.dumps(commands, default=str)]
    done = subprocess.run(words, capture_output=True, text=True, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_input_past_each_limit_is_refused(study, tmp_path):
    from torchcrowd.features.formulas.formula_set import FormulaSet

    (tmp_path / "classes.csv").write_text(
        "item,label\n" + "".join(f"i{k},c{k}\n" for k in range(50_000))
    )
    (tmp_path / "nested.yaml").write_text("job: train\nsets: " + "[" * 200_000)
    aliases = "".join(f"a{k}: &a{k} [*a{k - 1},*a{k - 1}]\n" for k in range(1, 99))
    (tmp_path / "aliases.yaml").write_text("a0: &a0 [x,x]\n" + aliases)
    FormulaSet.parse(["Mean(x)"], rate=16000).write(tmp_path / "deep.json")
    shallow = (tmp_path / "deep.json").read_text()
    (tmp_path / "deep.json").write_text(
        shallow.replace("Mean(x)", f"Mean({'Abs(' * 500}x{')' * 500})")
    )
    write_wav(tmp_path / "hour.wav", np.random.default_rng(0).uniform(-1, 1, 1000 * 3600), 1000)
    (tmp_path / "years.csv").write_text(
        "item,path\n" + "".join(f"i{k},hour.wav\n" for k in range(20_000))
    )
    causes = {
        "10,000 classes": ["aggregate", "--labels", "classes.csv"],
        "20 levels": ["run", "nested.yaml"],
        "100,000 values": ["run", "aliases.yaml"],
        "32": ["features", "--audio", study / "audio", "--formulas", "deep.json"],
        "pairs": ["discover", "--audio", "years.csv", "--frame", 0.2],
        "10,000,000 clips": ["features", "--audio", "years.csv", "--clip_seconds", 1],
    }
    results = capped([(ANY_SIZE, words) for words in causes.values()], tmp_path)
    for cause, (status, message) in zip(causes, results, strict=True):
        assert status == 2 and cause in message, message
    assert not list(tmp_path.glob("runs/*"))


def test_a_full_disk_leaves_the_earlier_run_and_the_cache_intact(study, tmp_path):
    train = [
        "train",
        "--audio",
        study / "audio",
        "--labels",
        study / "ratings.csv",
        "--model",
        "gp",
        "--folds",
        2,
    ]
    train += ["--scale", "ordinal", "--sets", "mfcc"]
    again = [*train, "--mfcc_count", 6, "--overwrite"]
    full = [(size, [*again, "--out", "earlier"]) for size in (0, 100, 1000, 5000, 50_000)]
    first = [(ANY_SIZE, [*train, "--out", out]) for out in ("earlier", "twin")]
    results = capped([*first, *full, (ANY_SIZE, [*again, "--out", "later"])], tmp_path)
    assert [status for status, _ in results] == [0, 0, 1, 1, 1, 1, 1, 0], results
    assert all("Earlier runs are intact" in message for _, message in results[2:-1])

    def contents(name):
        return {
            path.relative_to(tmp_path / name): path.read_bytes()
            for path in (tmp_path / name).rglob("*.*")
            if path.name != ".torchcrowd.json"  # which holds the run's own place
        }

    assert contents("earlier") == contents("twin")
    cold = tmp_path / "cold"
    cold.mkdir()
    capped([(ANY_SIZE, [*again, "--out", "run"])], cold)
    assert (tmp_path / "later/held_out.csv").read_bytes() == (
        cold / "run/held_out.csv"
    ).read_bytes()


@pytest.mark.parametrize(
    "locale",
    [
        {"PYTHONIOENCODING": "cp1252"},
        {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    ],
)
def test_a_terminal_without_the_users_letters_is_no_obstacle(locale, tmp_path):
    (tmp_path / "a.csv").write_text("item,ann,chloé\n1,ŋ,ŋ\n2,ʃ,ʃ\n3,ŋ,ʃ\n", encoding="utf-8")
    words = [sys.executable, "-m", "torchcrowd", "aggregate", "--labels", "a.csv"]
    subprocess.run(words, cwd=tmp_path, env=os.environ | locale, check=True)
    assert "ʃ" in (tmp_path / "runs/aggregate/consensus.csv").read_text(encoding="utf-8")
