import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
import reference
from examples import ROOT, blocks, run_shell
from nbclient import NotebookClient

import torchcrowd

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def assert_links_lead_somewhere(page, text):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`]*`", "", text)
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, study, tmp_path, monkeypatch):
    text, names = page.read_text(encoding="utf-8"), {}
    assert_links_lead_somewhere(page, text)
    monkeypatch.chdir(shutil.copytree(study, tmp_path / "data"))
    shutil.copytree(ROOT / "configs", "configs")
    for language, file, block in blocks(text):
        if file:  # an input, as in ```csv marks.csv
            Path(file).write_text(block, encoding="utf-8")
        elif language == "bash":
            run_shell(block)
        elif language == "python" and block.startswith("# Without torchcrowd"):
            barred = ["torchcrowd", "gpytorch", "torchaudio"]
            barring = f"import sys; sys.modules.update(dict.fromkeys({barred}))\n"
            subprocess.run([sys.executable, "-c", barring + block], check=True)
        elif language == "python":
            exec(block, names)
        elif language == "yaml" and (named := re.match(r"# (\S+\.yaml)", block)):
            Path(named[1]).write_text(block, encoding="utf-8")


def test_the_flag_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), (
        "run scripts/reference.py"
    )


def test_every_public_name_exists_and_is_documented():
    text = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert all(getattr(torchcrowd, name) and f"`{name}" in text for name in torchcrowd.__all__)
    assert all(f"`{name}`" in text for name in torchcrowd.nn.__all__)
    paths = re.findall(r"^\| `(torchcrowd\.[\w.]+)` \| ([^|]*)", text, re.M)
    assert paths and all(
        hasattr(import_module(path), name)
        for path, names in paths
        for name in re.findall(r"\w+", names)
    )


@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name
)
def test_a_notebook_runs_and_is_stored_with_its_outputs(path, tmp_path):
    stored = nbformat.read(path, 4)
    for cell in stored.cells:
        if cell.cell_type == "markdown":
            assert_links_lead_somewhere(path, cell.source)
        else:
            assert cell.execution_count, "run scripts/notebooks.py"
            shown = [output.get("data", {}).get("text/plain", "") for output in cell.outputs]
            assert not re.search(r"/(tmp|home|Users)/", str(shown))
    notebook = NotebookClient(stored, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-1].outputs and list(tmp_path.glob("**/report.html"))
