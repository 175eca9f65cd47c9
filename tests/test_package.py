import ast
import doctest
import graphlib
import importlib
import subprocess
import sys
import tomllib
from importlib.metadata import metadata
from pathlib import Path

import pytest

import jaxnll as jn

PACKAGE = Path(jn.__file__).parent
# From the bottom up, each with the libraries that it brings in.
CORE_LAYERS = [
    (
        {"checks", "compilation", "files", "imports", "special", "warnings"},
        {"jax", "jaxtyping", "chex", "numpy"},
    ),
    ({"families"}, {"optax"}),
    ({"losses", "testing"}, set()),
    ({"inference"}, set()),
    ({"networks", "nnx"}, {"flax"}),
    ({"training"}, {"orbax", "rich"}),
    ({"models"}, {"safetensors"}),
]
TABLE_LAYERS = [
    ({"data"}, {"narwhals", "duckdb", "pyarrow", "python_calamine"}),
    ({"tabular"}, set()),
    ({"evaluation", "sklearn"}, {"matplotlib", "sklearn"}),
    (
        {"cli"},
        {"typer", "pydantic", "tomli_w", "jinja2", "filelock", "platformdirs", "tensorboardX"},
    ),
    ({"__init__", "__main__"}, set()),
]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def list_imports(path):
    """Every import, also one inside a function or for a type checker alone."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_imports_point_only_downward():
    allowed, seen = set(sys.stdlib_module_names), set()
    for parts, libraries in CORE_LAYERS + TABLE_LAYERS:
        allowed |= libraries | {f"jaxnll.{part}" for part in parts}
        for module, path in MODULES.items():
            if module.split(".")[1] in parts:
                seen.add(module)
                names = [name.split(".") for name in list_imports(path)]
                tops = {".".join(name[: 1 + (name[0] == "jaxnll")]) for name in names}
                assert tops <= allowed, path
    assert seen == set(MODULES)


def test_the_core_imports_no_table_code():
    core = {part for parts, _ in CORE_LAYERS for part in parts}
    for module, path in MODULES.items():
        if module.split(".")[1] in core:
            imported = {name.split(".")[1] for name in list_imports(path) if name in MODULES}
            assert imported <= core, path


def test_no_files_import_each_other_in_a_circle():
    graph = {module: set(list_imports(path)) & set(MODULES) for module, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("jaxnll.losses.likelihood") < order.index("jaxnll.training.fitting")


def test_importing_loads_no_upper_layer_and_changes_no_setting():
    script = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import jaxnll
assert before == (dict(jax.config.values), dict(os.environ))
assert not {"flax", "optax", "duckdb", "matplotlib", "pydantic", "scipy"} & set(sys.modules)
jaxnll.fit, jaxnll.evaluate, jaxnll.cross_validate
assert not {"flax.nnx", "duckdb", "pydantic"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_resolves_and_its_examples_run():
    modules = {getattr(getattr(jn, name), "__module__", "jaxnll") for name in jn.__all__}
    results = [doctest.testmod(importlib.import_module(module)) for module in modules]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("extra", ["cuda12", "cuda13", "tpu"])
def test_accelerator_extras_name_extras_of_jax(extra):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"][extra] == [f"jax[{extra}]"]
    assert extra in metadata("jax").get_all("Provides-Extra")
