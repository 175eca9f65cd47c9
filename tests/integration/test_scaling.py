"""Several devices, several hosts, sources of batches, and checkpoints."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import Future

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.tabular.reader import stream_batches
from jaxnll.training import sources

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(203, 2))
Y = np.c_[X[:, 0], X.prod(1)] + 0.3 * GENERATOR.normal(size=(203, 2))
Y[X[:, 1] > 0.5, 0] = np.nan
FAMILY = jn.Independent(jn.Normal(), 2)
SMALL = {"network": jn.MLP((8,), 0), "members": 4, "steps": 40, "batch_size": 31}


@pytest.fixture(scope="module")
def model():
    return jn.fit(X, Y, FAMILY, **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "axes",
    [{"members": 2, "data": 2}, {"batch": 1}, {"batch": 2}, {"batch": 4}, {"members": 4}],
    ids=str,
)
def test_a_mesh_gives_the_one_device_result(model, axes):
    shape = tuple(axes.values())
    mesh = jax.make_mesh(shape, tuple(axes), devices=jax.devices()[: np.prod(shape)])
    assert_allclose(
        jn.fit(X, Y, FAMILY, mesh=mesh, **SMALL).predict(X).raw, model.predict(X).raw, atol=1e-4
    )


def test_members_must_divide_among_the_devices():
    with pytest.raises(ValueError, match="multiple"):
        jn.fit(X, Y, FAMILY, mesh=Mesh(np.array(jax.devices()[:3]), ("members",)), **SMALL)


def test_a_loader_that_shuffles_keeps_its_validation_rows(monkeypatch, generator):
    def shuffling_loader():
        for rows in np.array_split(generator.permutation(203), 9):
            yield X[rows], Y[rows]

    monkeypatch.setattr(sources, "SHUFFLE_BUFFER_VALUES", 100)
    source = stream_batches(FAMILY, shuffling_loader, 0).source
    first, second = (
        {
            x[0]: group
            for rows in source.read_chunks()
            for x, group in zip(rows.x.numbers, rows.group, strict=True)
        }
        for _ in "12"
    )
    assert first == second
    assert (source.statistics.row_count, source.statistics.missing_target_count) == (
        203,
        np.isnan(Y).sum(),
    )


@pytest.mark.slow
def test_a_source_of_batches_fits_as_well_as_arrays():
    options = SMALL | {"steps": 400}
    batches = [{"x": X[i : i + 50], "y": Y[i : i + 50]} for i in range(0, 203, 50)]
    streamed, whole = jn.fit(batches, family=FAMILY, **options), jn.fit(X, Y, FAMILY, **options)
    assert_allclose(*(jn.evaluate(m.predict(X), Y)["nll"] for m in (streamed, whole)), atol=0.15)
    with pytest.raises(TypeError, match="only once"):
        jn.fit(iter([(X, Y)]), family=FAMILY)
    with pytest.raises(ValueError, match="in row 51"):
        jn.fit([(X[:50], np.ones(50)), (X[:2], [1, -1])], family=jn.Gamma())


def test_an_infinite_source_is_refused(generator):
    def endless():
        while True:
            yield from ((X[i], Y[i]) for i in np.array_split(generator.permutation(203), 4))

    with pytest.raises(ValueError, match="same 203 rows again and again"):
        jn.fit(endless, family=FAMILY)
    flags = generator.integers(0, 2, (20_000, 4))
    for table in (flags, flags[np.lexsort(flags.T)]):
        batches = [(part[:, :3], part[:, 3]) for part in np.split(table, 50)]
        assert stream_batches(jn.Bernoulli(), batches, 0).source.statistics.row_count == 20_000


@pytest.mark.slow
def test_a_grain_loader_must_end():
    grain = pytest.importorskip("grain")
    rows = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
    with pytest.raises(ValueError, match="num_epochs=1"):
        jn.fit(grain.load(rows, batch_size=64), family=FAMILY)
    loader = grain.load(rows, batch_size=64, num_epochs=1)
    assert jn.fit(loader, family=FAMILY, **SMALL).summary["rows"] == 203


@pytest.mark.slow
def test_a_pytorch_loader_must_not_fork():
    data = pytest.importorskip("torch.utils.data")
    rows = list(zip(X, Y, strict=True))
    with pytest.raises(ValueError, match="spawn"):
        jn.fit(
            data.DataLoader(rows, 64, num_workers=1, multiprocessing_context="fork"), None, FAMILY
        )
    options = {"multiprocessing_context": "spawn", "persistent_workers": True}
    loader = data.DataLoader(rows, 64, num_workers=1, **options)
    assert jn.fit(loader, family=FAMILY, **SMALL).summary["rows"] == 203


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_intact(model, tmp_path, monkeypatch):
    from orbax.checkpoint import JsonCheckpointHandler

    async def no_space(*_, **__):
        # As on a real disk, the write fails when it is awaited, after those of the arrays.
        write = Future()
        write.set_exception(OSError(errno.ENOSPC, "No space left on device"))
        return [write]

    def fill_the_disk(record):
        if record["step"] == 2:
            monkeypatch.setattr(JsonCheckpointHandler, "async_save", no_space)

    options = SMALL | {"checkpoints": tmp_path}
    with pytest.raises(OSError, match="No space.*last one is intact"):
        jn.fit(X, Y, FAMILY, checkpoint_every=0, callback=fill_the_disk, **options)
    monkeypatch.undo()
    with pytest.raises(FileExistsError):
        jn.fit(X, Y, FAMILY, **options)
    with pytest.raises(ValueError, match="the data's checksum was"):
        jn.fit(X + 1e-6, Y, FAMILY, resume=True, **options)
    with pytest.raises(ValueError, match="beta was 0.5 and is 0"):
        jn.fit(X, Y, FAMILY, resume=True, beta=0, **options)
    steps = []
    resumed = jn.fit(
        X, Y, FAMILY, resume=True, callback=lambda r: steps.append(r["step"]), **options
    )
    assert steps[0] == 3
    chex.assert_trees_all_equal(resumed.ensemble.weights, model.ensemble.weights)


def test_sigterm_saves_a_checkpoint_and_exits(model, tmp_path):
    def terminate(record):
        if record["step"] == 2:
            signal.raise_signal(signal.SIGTERM)

    options = SMALL | {"checkpoints": tmp_path, "checkpoint_every": np.inf}
    with pytest.raises(SystemExit, match="143"):
        jn.fit(X, Y, FAMILY, callback=terminate, **options)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    records = []
    resumed = jn.fit(X, Y, FAMILY, resume=True, callback=records.append, **options)
    assert records[0]["step"] == 4
    chex.assert_trees_all_equal(resumed.ensemble.weights, model.ensemble.weights)


@pytest.fixture
def launch(tmp_path):
    np.savetxt(
        tmp_path / "table.csv", np.c_[X, Y[:, 1]], delimiter=",", header="a,b,y", comments=""
    )
    settings = [
        "training.members=1",
        "network.hidden=[8]",
        "network.frequencies=0",
        "training.steps=200",
    ]
    command = [
        sys.executable,
        "-m",
        "jaxnll",
        "fit",
        "table.csv",
        "--target=y",
        "--family=normal",
        "--json",
    ]
    started = []

    def launch(*arguments, **variables):
        # The processes share their compiled programs, which saves most of their time.
        cache = {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        line = [*command, *(f"--set={setting}" for setting in settings), *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(line, cwd=tmp_path, env=os.environ | cache | variables, **pipes)
        )
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def wait_for_file(directory, pattern, process):
    while not any(directory.glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)


@pytest.mark.slow
def test_after_kill_9_a_resumed_run_ends_with_the_same_weights(launch, tmp_path):
    whole = launch("--out=whole")
    assert whole.wait() == 0, whole.communicate()
    steps = tmp_path / "run/in-progress"
    # Before any checkpoint, just after one, and in the middle of writing one.
    for moment in ("config.toml", "steps/15/commit_success.txt", "steps/[4-9][05]"):
        process = launch("--out=run", "--resume", "--set=training.checkpoint_every=0")
        wait_for_file(steps, moment, process)
        process.kill()
        process.wait()
    assert not all((step / "commit_success.txt").exists() for step in steps.glob("steps/*"))
    changed = launch("--out=run", "--resume", "--set=split.seed=1")
    assert "split.seed was 0 and is 1" in changed.communicate()[1]
    resumed = launch("--out=run", "--resume")
    assert resumed.wait() == 0, resumed.communicate()
    chex.assert_trees_all_equal(
        *(jn.load(tmp_path / name).ensemble.weights for name in ("run", "whole"))
    )


def launch_two_hosts(launch, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_NUM_PROCESSES": "2",
    }
    return [
        launch("--distributed", *arguments, **cluster, JAX_PROCESS_ID=number) for number in "01"
    ]


@pytest.mark.slow
def test_two_hosts_fit_one_model_and_one_writes_it(launch, tmp_path):
    hosts = launch_two_hosts(
        launch, "--out=run", "--set=training.steps=600", "--set=training.checkpoint_every=0.5"
    )
    (first, errors), (second, _) = (host.communicate(timeout=240) for host in hosts)
    assert [host.returncode for host in hosts] == [0, 0], errors
    metrics = json.loads(first[first.index("{") :])
    assert metrics["training"]["rows"] + metrics["test"]["rows"] == 203
    assert metrics["test"]["nll"] < metrics["baseline"]["nll"] - 0.3
    assert "{" not in second


@pytest.mark.slow
def test_sigterm_on_one_host_makes_all_save_a_checkpoint_and_exit(launch, tmp_path):
    settings = "steps=600", "patience=0", "checkpoint_every=1e6"
    hosts = launch_two_hosts(launch, "--out=run", *(f"--set=training.{each}" for each in settings))
    wait_for_file(tmp_path, "run/in-progress/history.jsonl", hosts[0])
    hosts[1].terminate()
    errors = [host.communicate(timeout=240)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [143, 143], errors
    (commit_file,) = tmp_path.glob("run/in-progress/steps/*/commit_success.txt")
    assert f"checkpoint of step {commit_file.parent.name} " in errors[0]


@pytest.mark.slow
def test_when_a_host_is_killed_the_other_ends_with_an_error(launch, tmp_path):
    survivor, victim = launch_two_hosts(
        launch, "--out=run", "--set=training.steps=40000", "--set=training.patience=0"
    )
    wait_for_file(tmp_path, "run/in-progress/history.jsonl", survivor)
    victim.kill()
    assert survivor.wait(timeout=90) != 0
