"""An output directory holds the complete old run or the complete new one, wherever a fit stops."""

import json
import os
import shutil
from pathlib import Path

import pytest

from jaxnll.cli.output_directory import RUN_FILES, create_output_directory, lock_output_directory

FORMAT1_RUN = Path(__file__).parents[1] / "fixtures/format1/run"


def make_run_files(label, run_count=0):
    """The files of a run or, with `run_count`, of a sweep."""
    text = json.dumps({"families": label, "training": {}})
    if not run_count:
        return dict.fromkeys(RUN_FILES, text)
    numbered = {f"{n + 1}/{name}": text for n in range(run_count) for name in RUN_FILES}
    return numbered | {"sweep.csv": f"run,{label}"}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_published_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file())
    contents = {file.relative_to(directory).as_posix(): file.read_text() for file in files}
    return {name: text for name, text in contents.items() if not name.startswith("in-progress")}


def raise_os_error(*_, **__):
    raise OSError("Not here")


def replace_run(path, files):
    with lock_output_directory(path, overwrite=True) as output:
        write_files(output.staging_directory, files)
        output.publish()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, make_run_files("new")),
        (make_run_files("old") | {"notes.txt": "mine"}, make_run_files("new")),
        (make_run_files("old", run_count=2), make_run_files("new", run_count=1)),
        (make_run_files("old"), make_run_files("new", run_count=1)),
    ],
    ids=["first", "overwrite", "shorter sweep", "sweep over a run"],
)
@pytest.mark.parametrize("has_links", [True, False])
def test_kill_at_any_step_leaves_one_complete_run(tmp_path, monkeypatch, old, new, has_links):
    if not has_links:
        monkeypatch.setattr(os, "symlink", raise_os_error)
    path, snapshots = tmp_path / "run", []
    write_files(path, old)
    user_files = {name: text for name, text in old.items() if name == "notes.txt"}

    def snapshot_before(function):
        def call_with_snapshot(*arguments, **options):
            # A snapshot of the directory is what SIGKILL would leave.
            if path.exists() and not copying:
                copying.append(True)
                snapshots.append(
                    shutil.copytree(path, tmp_path / str(len(snapshots)), symlinks=True)
                )
                copying.clear()
            return function(*arguments, **options)

        return call_with_snapshot

    copying = []
    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "symlink", "unlink", "rmdir"):
            patch.setattr(os, name, snapshot_before(getattr(os, name)))
        replace_run(path, new)
    assert len(snapshots) > 10
    for snapshot in [*snapshots, path]:
        assert read_published_files(snapshot) in (old, new | user_files) or not has_links
        with lock_output_directory(snapshot, resume=True):
            assert read_published_files(snapshot) in (old, new | user_files)
        assert not any(file.is_symlink() for file in snapshot.rglob("*"))
    assert read_published_files(path) == new | user_files
    assert {entry.name for entry in path.iterdir()} == {
        name.split("/")[0] for name in new | user_files
    }


@pytest.mark.parametrize("failing_function", ["os.symlink", "shutil.copyfile"])
def test_publish_succeeds_without_symlinks_or_space_for_copies(
    tmp_path, monkeypatch, failing_function
):
    write_files(tmp_path, make_run_files("old"))
    monkeypatch.setattr(failing_function, raise_os_error)
    replace_run(tmp_path, make_run_files("new"))
    assert read_published_files(tmp_path) == make_run_files("new")


def test_lock_excludes_a_second_writer(tmp_path):
    with lock_output_directory(tmp_path / "run") as output:
        write_files(output.staging_directory, make_run_files("first"))
        with pytest.raises(FileExistsError, match="Another fit"):
            replace_run(output.path, make_run_files("second"))
        output.publish()
    assert read_published_files(output.path) == make_run_files("first")
    assert [create_output_directory(tmp_path / "run").name for _ in range(2)] == ["run-2", "run-3"]


STARTED_RUN = {"in-progress/config.toml": "[training]\n", "in-progress/jaxnll.lock": ""}


@pytest.mark.parametrize("flag", ["resume", "overwrite"])
@pytest.mark.parametrize(
    "files",
    [
        {"report.html": "mine"},
        {"config.toml": "mine"},
        {"1/report.html": "mine"},
        {"metrics.json": "{}", "model.safetensors": "mine"},
        {"in-progress/config.toml": "mine"},
        STARTED_RUN | {"report.html": "mine"},
        make_run_files("old") | {"sweep.csv": "mine"},
    ],
    ids=lambda files: list(files)[-1],
)
def test_user_files_are_never_overwritten(tmp_path, files, flag):
    write_files(tmp_path, files)
    with (
        pytest.raises(FileExistsError, match="another --out"),
        lock_output_directory(tmp_path, **{flag: True}),
    ):
        pass
    for name in files.keys() - STARTED_RUN.keys() | {n for n in files if files[n] == "mine"}:
        assert (tmp_path / name).read_text() == files[name]


def test_a_file_that_appears_during_the_fit_is_not_overwritten(tmp_path):
    with lock_output_directory(tmp_path) as output:
        write_files(output.staging_directory, make_run_files("new"))
        write_files(tmp_path, {"report.html": "mine"})
        with pytest.raises(FileExistsError, match="report.html is not part of a run"):
            output.publish()
    assert read_published_files(tmp_path) == {"report.html": "mine"}


def test_work_is_resumable_after_its_lock_file_is_deleted(tmp_path):
    with lock_output_directory(tmp_path) as output:
        write_files(output.work_directory, {"config.toml": "", "model.safetensors": "trained"})
    (output.work_directory / "jaxnll.lock").unlink()
    with lock_output_directory(tmp_path, resume=True):
        assert (output.work_directory / "model.safetensors").read_text() == "trained"


def test_format1_directory_is_recognised_as_a_run(tmp_path):
    path = shutil.copytree(FORMAT1_RUN, tmp_path / "run")
    with pytest.raises(FileExistsError, match="pass --overwrite"), lock_output_directory(path):
        pass
    replace_run(path, make_run_files("new"))
    assert read_published_files(path) == make_run_files("new")
