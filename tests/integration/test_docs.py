"""The code in the README and the docs runs."""

import re
import shlex
import tomllib
from pathlib import Path

import jax
import pytest

from jaxnll.cli.commands import main
from jaxnll.cli.config import build_config
from jaxnll.cli.family_table import build_family_table
from tests.cli_support import TINY

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PEERS = ("torch", "distrax", "ngboost")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.slow
@pages_with("python")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        for peer in PEERS:
            if re.search(rf"^(import|from) {peer}", block, re.MULTILINE):
                pytest.importorskip(peer)
        with jax.numpy_rank_promotion("allow"):
            exec(compile(block, page.name, "exec"), names)


@pytest.mark.slow
@pages_with("sh")
def test_commands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        assert program == "jaxnll"
        with pytest.raises(SystemExit) as stop:
            main(arguments + TINY * (arguments[0] in ("fit", "compare")))
        assert stop.value.code == 0, line


@pages_with("toml")
def test_configs(page):
    for block in blocks(page, "toml"):
        assert build_config(tomllib.loads(block), {}).targets


def test_the_table_of_families_is_the_codes():
    page = (ROOT / "docs/families.md").read_text()
    for row in build_family_table():
        assert "| `{}` | {} | `{}` | {} |".format(*row.values()) in page
