"""Resuming a run, and what is kept after an interrupt or a failure."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import jaxnll as jn
from jaxnll.cli import history, run
from tests.cli_support import FIT_COMMAND, VISITS, read_files


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_directory_without_a_run_is_not_modified(jaxnll, table, flag):
    Path("project").mkdir()
    Path("project/config.toml").write_text("mine")
    assert (
        "holds no run"
        in jaxnll("fit", "table.csv", "--target=x", "--out=project", flag, status=2)[1]
    )
    assert Path("project/config.toml").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--set=targets.VISITS.family=poisson", "family was NegativeBinomial() and is Poisson()"),
        ("--set=training.steps=100", "training.steps was 200 and is 100"),
        ("--set=data.path=other.csv", "the data's checksum was"),
    ],
)
def test_resuming_with_other_data_or_settings_is_rejected(jaxnll, table, finished, change, message):
    table.assign(visits=table.visits + (table.index == 7)).to_csv("other.csv", index=False)
    assert message in jaxnll(*FIT_COMMAND, "--resume", change, status=2)[1]
    assert read_files("run") == finished


def test_resuming_a_finished_run_prints_its_scores(jaxnll, finished):
    for command in (FIT_COMMAND, ["fit", "run/config.toml", "--out=run"]):
        out, err = jaxnll(*command, "--resume", "--json")
        assert "finished already" in err
        assert json.loads(out) == json.loads(finished["metrics.json"])
    assert sorted(path.name for path in Path("run").iterdir()) == sorted(finished)


def test_resuming_a_run_with_no_recorded_checksum_is_refused(jaxnll):
    released = Path(__file__).parents[1] / "fixtures/format1"
    shutil.copytree(released / "run", "run")
    shutil.copy(released / "rows.csv", "run/table.csv")
    before = read_files("run")
    command = "fit", "run/config.toml", "--out=run", "--resume"
    assert "checksum was None" in jaxnll(*command, status=2)[1]
    assert read_files("run") == before


def raise_sigint_in(monkeypatch, name):
    module = history if name == "to_json" else run
    original = getattr(module, name)

    def call_with_sigint(*arguments):
        monkeypatch.setattr(module, name, original)
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(module, name, call_with_sigint)


# The first is called for each line of the history, and the second to score.
@pytest.mark.slow
@pytest.mark.parametrize("stage", ["to_json", "analyze_model"])
def test_ctrl_c_in_an_overwrite_keeps_the_old_run(jaxnll, finished, monkeypatch, stage):
    raise_sigint_in(monkeypatch, stage)
    jaxnll(*FIT_COMMAND, "--overwrite", "--set=training.seed=1", status=130)
    assert read_files("run") == finished
    if stage == "to_json":
        jaxnll(*FIT_COMMAND, "--resume", "--set=training.seed=1")
        assert jn.load("run").summary["seed"] == 1
        assert not Path("run/in-progress").exists()


def test_ctrl_c_in_a_first_fit_keeps_the_best_model_so_far(jaxnll, table, monkeypatch):
    raise_sigint_in(monkeypatch, "to_json")
    jaxnll(*FIT_COMMAND, status=130)
    assert jn.load("run").summary["interrupted"]
    assert "interrupted" in Path("run/report.html").read_text()


def test_a_full_disk_keeps_the_old_run(jaxnll, finished, monkeypatch):
    def write(path, content, write=run.write_atomically):
        if path.name == "report.html":
            raise OSError(28, "No space left on device")
        write(path, content)

    monkeypatch.setattr(run, "write_atomically", write)
    assert "No space" in jaxnll(*FIT_COMMAND, "--overwrite", "--set=training.seed=1", status=2)[1]
    assert read_files("run") == finished


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def raise_interrupt(*_, **__):
    signal.raise_signal(signal.SIGINT)


def parse_model_paths(stderr):
    return re.findall(r"model is saved in (.*)", stderr)


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    (path := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "failure", "status"),
    [
        ("jaxnll.cli.run.analyze_model", raise_interrupt, 130),
        ("jaxnll.cli.report.render_report", raise_disk_full, 2),
        ("jaxnll.cli.output_directory._remove_old_run", raise_disk_full, 2),
    ],
    ids=["scoring", "report", "publishing"],
)
def test_a_failure_after_training_keeps_the_model(
    jaxnll, table, first_run, monkeypatch, function, failure, status
):
    with monkeypatch.context() as patch:
        patch.setattr(function, failure)
        (path,) = parse_model_paths(jaxnll(*FIT_COMMAND, status=status)[1])
    assert jaxnll("predict", path, "table.csv") == jaxnll("predict", first_run, "table.csv")
    table.assign(x=-table.x).to_csv("other.csv", index=False)
    assert "checksum" in jaxnll(*FIT_COMMAND, "--resume", "--set=data.path=other.csv", status=2)[1]

    monkeypatch.setattr("jaxnll.cli.fitting.fit", lambda **_: pytest.fail("Trained again."))
    metrics = json.loads(jaxnll(*FIT_COMMAND, "--resume", "--json")[0])
    expected = json.loads((first_run / "metrics.json").read_text())
    assert metrics | {"training": None} == expected | {"training": None}
    assert not Path("run/in-progress").exists()


@pytest.mark.slow
def test_a_model_that_does_not_fit_on_the_disk_is_saved_elsewhere(
    jaxnll, table, first_run, monkeypatch, temporary_directory
):
    def save(model, path, save=jn.Model.save, **options):
        (save if temporary_directory in path.parents else raise_disk_full)(model, path, **options)

    monkeypatch.setattr(jn.Model, "save", save)
    (path,) = parse_model_paths(jaxnll(*FIT_COMMAND, status=2)[1])
    assert jaxnll("predict", path, "table.csv") == jaxnll("predict", first_run, "table.csv")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--folds=2"]], ids=["split", "folds"])
def test_a_failed_comparison_keeps_its_models(
    jaxnll, table, monkeypatch, temporary_directory, options
):
    monkeypatch.setattr("jaxnll.cli.compare.compute_row_nll", raise_interrupt)
    paths = parse_model_paths(jaxnll("compare", "table.csv", *VISITS, *options, status=130)[1])
    assert len(paths) == 1 + len(options)
    assert jaxnll("predict", paths[-1], "table.csv")[0].count("\n") == 401


@pytest.mark.slow
@pytest.mark.parametrize("replaces_run", [False, True])
def test_a_failed_sweep_keeps_its_models(jaxnll, table, first_run, monkeypatch, replaces_run):
    if replaces_run:
        shutil.copytree(first_run, "run")
    command = *FIT_COMMAND, "--overwrite", "--set=sweep={'training.seed' = [1, 2]}"
    monkeypatch.setattr("jaxnll.cli.sweep._write_csv", raise_disk_full)
    paths = parse_model_paths(jaxnll(*command, status=2)[1])
    assert [jn.load(path).summary["seed"] for path in paths] == [1, 2]


def forbid_renames(monkeypatch, is_forbidden):
    def wrap(rename):
        def checked_rename(source, *arguments, **options):
            if is_forbidden(source):
                raise OSError(errno.ENOTSUP, "Operation not supported")
            return rename(source, *arguments, **options)

        return checked_rename

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, wrap(getattr(os, name)))


@pytest.mark.slow
def test_out_needs_neither_directory_renames_nor_links(jaxnll, finished, monkeypatch):
    forbid_renames(monkeypatch, os.path.isdir)
    monkeypatch.setattr(os, "symlink", raise_disk_full)
    changes = "--set=training.seed=1", "--set=training.checkpoint_every=0.2"
    with monkeypatch.context() as patch:
        patch.setattr("jaxnll.training.fitting._fit_transform", raise_interrupt)
        assert (
            "checkpoint of step 200" in jaxnll(*FIT_COMMAND, "--overwrite", *changes, status=130)[1]
        )
    monkeypatch.setattr(
        "jaxnll.training.loop.run_train_steps", lambda *_: pytest.fail("Trained again.")
    )
    jaxnll(*FIT_COMMAND, "--resume", *changes)
    assert jn.load("run").summary["seed"] == 1
    assert sorted(path.name for path in Path("run").iterdir()) == sorted(finished)


def test_out_without_file_renames_is_rejected_before_training(jaxnll, table, monkeypatch):
    forbid_renames(monkeypatch, os.path.exists)
    monkeypatch.setattr("jaxnll.cli.fitting.fit", lambda **_: pytest.fail("Trained."))
    assert "--out run cannot hold a run" in jaxnll(*FIT_COMMAND, status=2)[1]
    assert not Path("run").exists()


@pytest.mark.slow
def test_concurrent_and_killed_processes(finished, tmp_path):
    def start_fit(*options):
        command = [sys.executable, "-m", "jaxnll", "fit", "table.csv", *VISITS, *options]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL)

    def wait_for(name, process):
        while not (tmp_path / name).exists():
            assert process.poll() is None
            time.sleep(0.002)

    both = [start_fit(f"--set=training.seed={seed}") for seed in (1, 2)]
    assert [process.wait() for process in both] == [0, 0]
    assert {jn.load(directory).summary["seed"] for directory in tmp_path.glob("runs/*")} == {1, 2}

    overwrite = "--out=run", "--overwrite", "--set=training.seed=1"
    for stage in ("config.toml", "draft/model.safetensors"):
        with start_fit(*overwrite) as process:
            wait_for(f"run/in-progress/{stage}", process)
            process.send_signal(signal.SIGSTOP)
            second = start_fit(*overwrite).wait() if stage == "config.toml" else 2
            process.kill()
        assert second == 2
        left = read_files(tmp_path / "run")
        is_new = jn.load(tmp_path / "run").summary["seed"] == 1
        assert all((left[name] != finished[name]) == is_new for name in finished)
