import os
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
CACHES = (".pyc", ".nbi", ".nbc")


def python(*words, **options):
    done = subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def source_files(package):
    return {
        path.relative_to(package): path.read_bytes()
        for path in package.rglob("*.*")
        if path.suffix not in CACHES
    }


@pytest.mark.skipif(
    not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs a git checkout"
)
def test_the_wheel_the_sdist_and_a_git_install_are_whole_and_run_the_demo(tmp_path):
    checkout = tmp_path / "checkout"
    subprocess.run(["git", "clone", "--quiet", ROOT, checkout], check=True)
    python("-m", "build", "--no-isolation", "--sdist", "--wheel", "--outdir", tmp_path, checkout)
    sources = {"wheel": next(tmp_path.glob("*.whl")), "sdist": next(tmp_path.glob("*.tar.gz"))}
    for name, source in (sources | {"git": f"git+{checkout.as_uri()}"}).items():
        python(
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-build-isolation",
            "--no-compile",
            "-t",
            tmp_path / name,
            source,
        )
        assert source_files(tmp_path / name / "torchcrowd") == source_files(checkout / "torchcrowd")
    assert (tmp_path / "wheel/torchcrowd/py.typed").exists()

    # The three are equal to the byte, so one run speaks for all.
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "wheel")}}
    assert python("-c", "import torchcrowd; print(torchcrowd.__file__)", **outside).startswith(
        str(tmp_path)
    )
    python(tmp_path / "wheel/bin/torchcrowd", "demo", "--voices", 20, **outside)
    assert (tmp_path / "runs/demo/report.html").exists()


def test_a_small_aggregate_imports_no_heavy_library(study, tmp_path):
    script = (
        "import sys; from torchcrowd.cli import main\n"
        "assert main(sys.argv[1:]) == 0\n"
        "print({'gpytorch', 'pymoo', 'numba', 'torchaudio', 'sklearn'} & "
        "set(sys.modules))"
    )
    words = ["aggregate", "--labels", study / "ratings.csv", "--out", tmp_path / "run"]
    assert python("-c", script, *words).splitlines()[-1] == "set()"


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("torchcrowd", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError, which names one
    assert order.index("torchcrowd.errors") < order.index("torchcrowd.cli")
