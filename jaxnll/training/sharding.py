"""Where a fit's arrays are: on one device, a mesh of them, or the devices of several hosts."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxnll.checks import Keywords

HEARTBEAT_TIMEOUT_SECONDS = 20


@jax.tree_util.register_static
@dataclass(frozen=True)
class ShardingConfig:
    """A mesh axis named "members" splits the ensemble; every other axis splits the batch."""

    mesh: Mesh | None = None

    @staticmethod
    def from_mesh(mesh: Mesh | None) -> ShardingConfig:
        if mesh is None and jax.process_count() > 1:
            mesh = Mesh(np.array(jax.devices()), ("batch",))
        if mesh is None:
            return ShardingConfig()
        if "members" in mesh.axis_names and jax.process_count() > 1:
            raise ValueError(
                'Across hosts the mesh must split the batch. Leave out the "members" axis.'
            )
        axis_types = (AxisType.Auto,) * len(mesh.axis_names)
        return ShardingConfig(Mesh(mesh.devices, mesh.axis_names, axis_types))

    @property
    def _batch_axes(self) -> tuple[str, ...]:
        return tuple(n for n in self.mesh.axis_names if n != "members") if self.mesh else ()

    @property
    def batch_shard_count(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self._batch_axes) if self.mesh else 1

    @property
    def member_device_count(self) -> int:
        return self.mesh.shape.get("members", 1) if self.mesh else 1

    def check_member_count(self, member_count: int) -> None:
        if member_count % self.member_device_count:
            raise ValueError(
                f"{member_count} members cannot be split over {self.member_device_count} devices. "
                "Set members to a multiple."
            )

    def count_threads(self, member_count: int) -> int:
        """Among how many threads to divide the members equally.

        A step's operations are too short for XLA to share between cores with any gain.
        """
        if self.mesh or jax.default_backend() != "cpu" or jax.config.jax_disable_jit:
            return 1
        core_count = os.process_cpu_count() or 1
        return max(count for count in range(1, core_count + 1) if member_count % count == 0)

    def replicate[Tree](self, tree: Tree) -> Tree:
        return self._put_arrays(tree)

    def shard_rows[Tree](self, tree: Tree, axis: int = 0) -> Tree:
        """Arrays that hold this host's rows along `axis`."""
        return self._put_arrays(tree, *[None] * axis, self._batch_axes or None)

    def _put_arrays[Tree](self, tree: Tree, *axes: tuple[str, ...] | None) -> Tree:
        if self.mesh is None:
            return jax.device_put(tree)
        sharding = NamedSharding(self.mesh, PartitionSpec(*axes))
        return jax.tree.map(
            lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree
        )

    def constrain[Tree](self, tree: Tree, *, by_member: bool) -> Tree:
        if self.mesh is None:
            return tree
        axes = ["members"] if by_member and "members" in self.mesh.axis_names else []
        return jax.lax.with_sharding_constraint(
            tree, NamedSharding(self.mesh, PartitionSpec(*axes))
        )


@contextmanager
def clear_context_mesh() -> Iterator[None]:
    """A fit shards by its `mesh` argument, whatever mesh the caller has set for other work."""
    with jax.set_mesh(None):
        yield


def all_gather_arrays[Tree](tree: Tree) -> list[Tree]:
    """Each host's NumPy arrays, which may differ in length. As bytes, they keep 64 bits."""
    if jax.process_count() == 1:
        return [tree]
    leaves, structure = jax.tree.flatten(tree)
    np.savez(buffer := io.BytesIO(), *leaves)
    message = np.frombuffer(buffer.getvalue(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(message)))
    padded = multihost_utils.process_allgather(np.pad(message, (0, sizes.max() - len(message))))
    files = (
        np.load(io.BytesIO(row[:size].tobytes())) for row, size in zip(padded, sizes, strict=True)
    )
    return [jax.tree.unflatten(structure, [file[name] for name in file.files]) for file in files]


def initialize_distributed() -> None:
    """Start `jax.distributed`, from the cluster's own settings or from JAX_* variables."""
    variables = {"num_processes": "JAX_NUM_PROCESSES", "process_id": "JAX_PROCESS_ID"}
    settings: Keywords = {
        key: int(os.environ[name]) for key, name in variables.items() if name in os.environ
    }
    jax.distributed.initialize(
        **settings,
        heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
        shutdown_timeout_seconds=300,
    )
