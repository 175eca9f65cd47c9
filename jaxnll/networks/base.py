"""What a fit asks of a network."""

from typing import Any, NamedTuple, Self

import jax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray, PyTree

from jaxnll.checks import Json
from jaxnll.families.base import Family

MAX_WEIGHT_COUNT = 200_000_000

type Params = PyTree[Array]
# What changes in training without a gradient, such as batch statistics.
type State = PyTree[Array]
type Features = Float[Array, "rows ... width"]


class ProblemSize(NamedTuple):
    """The counts from which a built-in network chooses its widths."""

    row_count: int
    input_count: int
    output_count: int
    member_count: int


class Network:
    """From inputs to features. It is hashable, and equal networks share compiled programs."""

    # Whether an array of integers reaches it unscaled.
    accepts_tokens = True

    def create_variables(self, key: PRNGKeyArray, x: PyTree[Array]) -> tuple[Params, State]:
        """One member's initial values."""
        raise NotImplementedError

    def compute_features(
        self, params: Params, state: State, x: PyTree[Array], key: PRNGKeyArray | None
    ) -> tuple[Features, State]:
        """One member's features and next state. A key selects training mode."""
        raise NotImplementedError

    def build_module(self, params: Params, state: State) -> Any:
        """One member as the user's own kind of module, in inference mode."""
        raise NotImplementedError

    def to_record(self) -> Json:
        """Its `name` in a model file and, if `load` can build it again, its `settings`."""
        raise NotImplementedError

    def resolve_widths(self, size: ProblemSize) -> Self:
        """With every width filled in that follows from the data. That network is the one saved."""
        return self

    def choose_jitter(self, family: Family, row_count: int, input_count: int) -> float:
        """The `jitter` of a recipe that names none."""
        return 0.0

    def select_smoothed(self, params: Params) -> PyTree[bool]:
        """Which parameters get a decay that does not fall with the learning rate."""
        return jax.tree.map(lambda _: False, params)

    def compute_penalty(self, params: Params) -> ArrayLike:
        """The negative log prior, which is added to the summed loss of all rows."""
        return 0.0


def flatten_by_path(tree: PyTree) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}


def unflatten_by_path(template: PyTree[Array], leaves: dict[str, PyTree]) -> PyTree:
    """The inverse of `flatten_by_path`, for a tree with the structure of `template`."""
    return jax.tree.unflatten(
        jax.tree.structure(template), map(leaves.__getitem__, flatten_by_path(template))
    )
