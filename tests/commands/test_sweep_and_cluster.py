import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch

from torchcrowd.parallel import map_tasks, worker_per_device
from torchcrowd.runs import runner


@pytest.fixture
def config(study, tmp_path):
    path = tmp_path / "sweep.yaml"
    path.write_text(
        "job: aggregate\n"
        f"labels: {study}/ratings.csv\n"
        f"gold: {study}/gold.csv\n"
        "sweep:\n"
        "  model: [majority, dawid_skene]\n"
        "  reading: [{scale: nominal}, {scale: ordinal, seed: 1}]\n"
    )
    return path


def test_a_sweep_gives_a_run_per_combination_and_compares_them(config, command):
    run = command("run", config)
    comparison = pd.read_csv(run / "comparison.csv")
    assert list(comparison.model + " " + comparison.scale) == [
        *("majority nominal", "majority ordinal", "dawid_skene nominal", "dawid_skene ordinal")
    ]
    alone = command("run", run / comparison.run[3] / "config.yaml")
    assert json.loads((alone / "metrics.json").read_text())["headline"][
        "accuracy"
    ] == pytest.approx(comparison.accuracy[3])
    assert (command("run", run / "config.yaml") / "comparison.csv").read_text() == (
        run / "comparison.csv"
    ).read_text()


def test_a_restarted_sweep_skips_finished_runs(config, tmp_path, monkeypatch):
    from torchcrowd.cli import main

    started, run_job = [], runner.run_job

    def interrupted_once(request, listener):
        if not request.sweep:
            started.append(request.flags["model"])
            if len(started) == 3:
                raise KeyboardInterrupt
        return run_job(request, listener)

    monkeypatch.setattr(runner, "run_job", interrupted_once)
    words = ["run", config, "--out", tmp_path / "out"]
    assert main(words) == 130 and not (tmp_path / "out").exists()
    assert main(words) == 0 and len(pd.read_csv(tmp_path / "out/comparison.csv")) == 4
    assert started == ["majority"] * 2 + ["dawid_skene"] * 3


def test_kill_9_leaves_the_earlier_run_and_the_same_command_finishes(study, tmp_path, command):
    flags = {
        "audio": study / "audio",
        "labels": study / "ratings.csv",
        "sets": "mfcc",
        "model": "softmax",
    }
    out = command("train", **flags, folds=0)
    earlier = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    words = [
        part
        for name, value in (flags | {"folds": 8, "out": out}).items()
        for part in (f"--{name}", str(value))
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "torchcrowd", "train", *words, "--overwrite"]
    ) as process:
        while process.poll() is None and not list(
            tmp_path.glob("*.partial/*/fold-1/held-out.safetensors")
        ):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == earlier
    resumed, fresh = (
        command("train", **flags, folds=8, out=out, overwrite=True),
        command("train", **flags, folds=8),
    )
    pd.testing.assert_frame_equal(
        pd.read_csv(resumed / "held_out.csv"), pd.read_csv(fresh / "held_out.csv")
    )
    assert not list(tmp_path.glob("*.partial"))


def test_a_changed_input_starts_afresh(study, tmp_path):
    from torchcrowd.runs.config import build_config
    from torchcrowd.runs.runner import run_key

    (tmp_path / "a.wav").write_bytes((study / "audio/voice000.wav").read_bytes())
    (tmp_path / "list.csv").write_text("item,path\na,a.wav\n")
    config = build_config("features", {"audio": tmp_path / "list.csv"})
    before = run_key("features", config)
    assert run_key("features", config) == before
    (tmp_path / "a.wav").write_bytes((study / "audio/voice001.wav").read_bytes())
    assert run_key("features", config) != before


def test_a_worker_per_device_returns_results_in_order():
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu", "cpu"]
    with worker_per_device(devices) as executor:
        assert list(map_tasks(abs, range(0, -200, -1), executor)) == list(range(200))


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            2, threads_per_worker=1, scheduler_kwargs=scheduler, **loopback
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def tasks_done(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.parametrize(
    ("job", "result"),
    [("features", "features.csv"), ("search", "hits.csv"), ("discover", "pairs.csv")],
)
def test_a_cluster_gives_the_local_results(
    cluster, study, tmp_path, command, monkeypatch, job, result
):
    flags = {"audio": study / "audio"} | (
        {"queries": study / "audio/voice003.wav"} if job == "search" else {}
    )
    before = tasks_done(cluster)
    monkeypatch.setenv("TORCHCROWD_CACHE", str(tmp_path / "cold"))
    remote = command(job, **flags, cluster=cluster.scheduler.address)
    monkeypatch.setenv("TORCHCROWD_CACHE", str(tmp_path / "also cold"))
    assert tasks_done(cluster) > before
    pd.testing.assert_frame_equal(
        pd.read_csv(remote / result), pd.read_csv(command(job, **flags) / result), atol=1e-4
    )


def test_a_sweep_survives_a_killed_worker(cluster, config, tmp_path, command, monkeypatch):
    run_member, killed = runner._run_one, tmp_path / "killed"

    def die_once(member):
        if member[1]["model"] == "dawid_skene" and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return run_member(member)

    local = command("run", config)
    monkeypatch.setattr(runner, "_run_one", die_once)
    remote = command("run", config, cluster=cluster.scheduler.address)
    assert killed.exists()
    pd.testing.assert_frame_equal(
        pd.read_csv(remote / "comparison.csv"), pd.read_csv(local / "comparison.csv")
    )
