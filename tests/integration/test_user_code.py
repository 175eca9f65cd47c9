"""Configs that name a user's data, network, family, optimiser and callback."""

import io
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tensorboardX.proto.event_pb2 import Event

import jaxnll as jn
from jaxnll import compilation
from tests.cli_support import CONFIGS

SOURCE = """
import json
import os
import signal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxnll as jn


class Gumbel(jn.Parametric):
    loc: float | None = jn.parameters.location()
    scale: float | None = jn.parameters.scale()

    def loss(self, p, y):
        z = (y - p.loc) / p.scale
        return p.log_scale + z + jnp.exp(-z)

    def mean_of(self, p):
        return p.loc + np.euler_gamma * p.scale


class Network(nnx.Module):
    def __init__(self, width, rngs):
        self.layer = nnx.Linear(2, width, rngs=rngs)

    def __call__(self, x):
        return self.layer(x)


class TwoInputs(nn.Module):
    def __call__(self, x, mask):
        return x


def load_arrays():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(200, 2))
    return {"x": x, "y": generator.gumbel(3 * x[:, 0], 0.5)}


def create_batches():
    for index in np.split(np.arange(200), 4):
        yield {name: values[index] for name, values in load_arrays().items()}


def create_optimizer(learning_rate, decay):
    return optax.rmsprop(learning_rate, decay)


def log_metrics(record, directory):
    with open("log.jsonl", "a") as file:
        print(json.dumps(record | {"directory": str(directory)}), file=file)
    if os.environ.pop("INTERRUPT", None):
        signal.raise_signal(signal.SIGINT)
"""
CONFIG = """
data.loader = "user_code:create_batches"
targets.y.family = "user_code:Gumbel"
network = { factory = "user_code:Network", arguments = { width = 4 } }
optimizer = { name = "user_code:create_optimizer", arguments = { decay = 0.9 } }
logging = { tensorboard = true, callback = "user_code:log_metrics" }
training = { members = 1, steps = 200, learning_rate = 0.03, quick = true }
"""
FIT_COMMAND = "fit", "project/config.toml", "--out=run"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (directory := tmp_path / "project").mkdir()
    (directory / "user_code.py").write_text(SOURCE)
    (directory / "config.toml").write_text(CONFIG)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield directory
    sys.modules.pop("user_code", None)


def read_log():
    return [json.loads(line) for line in Path("log.jsonl").read_text().splitlines()]


def read_scalars(path, tag):
    """A TFRecord is a length, a checksum, the message and another checksum."""
    content, scalars = path.read_bytes(), {}
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        for value in event.summary.value:
            if value.tag == tag:
                scalars[event.step] = value.simple_value
    return scalars


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("network.factory=user_cod:Network", "No module named 'user_cod'"),
        ("network.factory=user_code:Netwrk", "Did you mean 'Network'"),
        ("network.factory=Network", "not an import path"),
        ("network.arguments.depth=2", "takes (width, rngs)"),
        ("network={factory='user_code:load_arrays'}", "must be an instance of a Linen"),
        ("network={factory='user_code:TwoInputs'}", "takes (x, mask)"),
        ("network.hidden=[8]", "either hidden and frequencies, or factory"),
        ("targets.y.family=user_code:load_arrays", "expected a family"),
        ("optimizer.name=contrib.moun", "Did you mean 'muon'"),
        ("optimizer={name='user_code:load_arrays'}", "expected an Optax optimiser"),
        ("training.weight_decay=0.1", "optimizer.arguments.weight_decay"),
        ("logging.callback=user_code:load_arrays", "takes ()"),
        ("data.loader=user_code:create_optimizer", "takes (learning_rate, decay)"),
        ("data.path=a.npz", "either path, or loader"),
        ("sweep.optimizer.name=['user_code:create_optimizer', 'adm']", "Did you mean 'adam'"),
    ],
)
def test_a_wrong_name_or_signature_gives_one_message(jaxnll, monkeypatch, override, message):
    monkeypatch.setattr("jaxnll.cli.fitting.fit", lambda **_: pytest.fail("Trained."))
    out, err = jaxnll(*FIT_COMMAND, f"--set={override}", status=2)
    assert message in err
    assert (out, err.count("\n")) == ("", 1)
    assert not Path("run").exists()


@pytest.mark.slow
def test_fit_resume_and_predict(jaxnll, project, tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "_cache_directory", tmp_path)
    monkeypatch.setitem(os.environ, "INTERRUPT", "1")
    jaxnll(*FIT_COMMAND, status=130)
    (project / "user_code.py").write_text(SOURCE + "# Edited.")
    assert "checksum of user_code was" in jaxnll(*FIT_COMMAND, "--resume", status=2)[1]
    (project / "user_code.py").write_text(SOURCE)
    metrics = json.loads(jaxnll(*FIT_COMMAND, "--resume", "--json")[0])
    assert metrics["test"]["nll"] < metrics["baseline"]["nll"] - 1
    assert "finished already" in jaxnll("fit", "run/config.toml", "--out=run", "--resume")[1]
    assert not list(tmp_path.glob("*-trace"))

    log = read_log()
    assert [record["step"] for record in log] == list(range(20, 201, 20))
    assert {record["directory"] for record in log} == {"run"}
    scalars = read_scalars(Path("run/events.out.tfevents.jaxnll"), "validation_nll")
    assert scalars == pytest.approx({record["step"]: record["validation_nll"] for record in log})

    arrays = sys.modules.pop("user_code").load_arrays()
    np.savez("new.npz", **arrays)
    for command in ("predict", "evaluate", "explain"):
        assert "pass --import-from" in jaxnll(command, "run", "new.npz", status=2)[1]
    with pytest.raises(ValueError, match="Pass it as family="):
        jn.load("run")
    assert "user_code" not in sys.modules

    option = "--import-from=project"
    result = pd.read_csv(io.StringIO(jaxnll("predict", "run", "new.npz", option)[0]))
    assert_allclose(result.y_mean, 3 * arrays["x"][:, 0] + np.euler_gamma / 2, atol=0.6)
    z = (arrays["y"] - result.y_param_loc) / result.y_param_scale
    expected = np.mean(np.log(result.y_param_scale) + z + np.exp(-z))
    scores = json.loads(jaxnll("evaluate", "run", "user_code:load_arrays", option, "--json")[0])
    assert_allclose(scores["test"]["nll"], expected, rtol=1e-4)
    explained = json.loads(jaxnll("explain", "run", "new.npz", option, "--json")[0])
    assert list(explained["importance"]) == ["x0", "x1"]

    compared = "compare", "project/config.toml", "--family=user_code:Gumbel", "--json"
    (row,) = json.loads(jaxnll(*compared)[0])
    assert row["nll"] == pytest.approx(metrics["test"]["nll"], rel=1e-4)


@pytest.mark.slow
def test_two_hosts_run_a_users_code(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = os.environ | {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_NUM_PROCESSES": "2",
    }
    command = [sys.executable, "-m", "jaxnll", *FIT_COMMAND, "--distributed"]
    hosts = [
        subprocess.Popen(command, cwd=tmp_path, env=variables | {"JAX_PROCESS_ID": index})
        for index in "01"
    ]
    assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["training"]["rows"] + metrics["test"]["rows"] == 200
    assert metrics["test"]["nll"] < metrics["baseline"]["nll"] - 1
    assert (tmp_path / "log.jsonl").read_text().count("\n") == 10


@pytest.mark.slow
def test_the_digits_example(jaxnll):
    overrides = "--set=training.steps=60", "--set=training.quick=true"
    rows = json.loads(
        jaxnll("fit", CONFIGS / "digits/sweep.toml", "--out=run", "--json", *overrides)[0]
    )
    assert [row["optimizer.name"] for row in rows] == ["adam", "contrib.muon"]
    assert rows[0]["nll"] != rows[1]["nll"]
    for number in "12":
        metrics = json.loads(Path("run", number, "metrics.json").read_text())
        assert metrics["test"]["targets"]["label"]["accuracy"] > 0.9
