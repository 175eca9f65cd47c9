"""Fixtures that run the command line."""

import shutil

import pytest

from jaxnll.cli.commands import main
from tests.cli_support import VISITS, make_table, read_files


@pytest.fixture
def jaxnll(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments)])
        out, err = capsys.readouterr()
        assert exit_info.value.code == status, err
        return out, err

    return run_command


@pytest.fixture
def table(tmp_path):
    frame = make_table()
    frame.to_csv(tmp_path / "table.csv", index=False)
    return frame


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    make_table().to_csv(directory / "table.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["fit", str(directory / "table.csv"), f"--out={directory / 'run'}", *VISITS])
    return directory / "run"


@pytest.fixture
def finished(first_run, table, tmp_path):
    """The files of the run in ./run."""
    return read_files(shutil.copytree(first_run, tmp_path / "run"))
