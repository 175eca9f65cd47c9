"""Checks for a family of your own, and assertions for the identities that every family obeys.

They run in float64, and compare the family with brute-force sums over a grid of targets. Each
returns None, or raises an `AssertionError` that names the quantity and both values.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxnll.families.arrays import Data, HostTargets, Raw, Targets
from jaxnll.families.base import Family
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known
from jaxnll.families.law import Offer
from jaxnll.families.support import SHARES, Support
from jaxnll.losses import information

GRID_POINTS = 60_000
DRAW_COUNT = 20_000
_OFFER_OF: dict[str, Offer] = {
    "KL divergence": "kl",
    "entropy": "entropy",
    "mean": "mean",
    "variance": "variance",
}


def check_family(family: Family, *, known: Known | None = None, seed: int = 0) -> None:
    """Check a family on random raw outputs, and raise an `AssertionError` at the first failure.

    The density must integrate to 1; gradients must match finite differences in both modes;
    `jit`, `vmap` and masks must change nothing; and samples and every prediction that the family
    `offers` must agree with the density. Targets that are scored jointly can hold three numbers at
    most, or be a ranking of up to six items.

    Args:
        family: The family to check.
        known: One value for each `KNOWN` parameter.
        seed: The seed of the random draws.
    """
    generator = np.random.default_rng(seed)
    with jax.enable_x64():
        raw = 0.4 * generator.normal(size=(4, family.num_outputs))
        dist = family(raw, known=known)
        for factor in _list_factors(dist[0]):
            assert_normalised(factor)
            assert_samples_match(factor, seed=seed)
            assert_predictions_match(factor)
        if "sample" in family.offers:
            y = dist.sample(jax.random.key(seed))
        else:
            grid = _build_grid(dist[0])
            rows = generator.choice(len(grid.mass), 4, p=grid.mass / grid.mass.sum())
            y = jax.tree.map(lambda leaf: leaf[rows], grid.y)
        assert_gradients_match(family, raw, y, known)
        assert_transforms_agree(family.bound, dist.raw, y)


def assert_normalised(dist: Distribution) -> None:
    """The density of one row integrates, or its probabilities sum, to 1.

    Args:
        dist: One prediction, with batch shape `()`.
    """
    grid = _build_grid(dist)
    if np.isnan(grid.loss).any():
        y = jax.tree.map(lambda leaf: leaf[np.isnan(grid.loss)][-1], grid.y)
        raise AssertionError(
            f"The loss of {dist.family} is NaN at y = {y}. If no target can be that, say so with "
            "`support`, as in support = jaxnll.support.POSITIVE."
        )
    _assert_close(grid.mass.sum(), 1, f"The total probability of {dist.family}", 2e-3)


def assert_samples_match(dist: Distribution, *, seed: int = 0) -> None:
    """Bounded functions of one row's samples have the means that the density implies.

    Args:
        dist: One prediction, with batch shape `()`.
        seed: The seed of the random draws.
    """
    with _allow_unsupported(dist.family, "sample"):
        grid = _build_grid(dist)
        draws = _compute_random_features(dist.sample(jax.random.key(seed), DRAW_COUNT))
        errors = draws.mean(0) - grid.mass @ _compute_random_features(grid.y)
        allowed = 5 * draws.std(0) / math.sqrt(DRAW_COUNT) + 2e-3
        if not (np.abs(errors) < allowed).all():
            raise AssertionError(
                f"Samples of {dist.family} do not follow its density; test functions are off by "
                f"{errors}. Check `draw`, `quantile_of` and `log_tails`, whichever it defines."
            )


def assert_predictions_match(dist: Distribution) -> None:
    """Whichever of its predictions one row's distribution defines agree with its density.

    Args:
        dist: One prediction, with batch shape `()`.
    """
    family, grid = dist.family, _build_grid(dist)

    def compare(name: str, actual: Callable[[], ArrayLike], expected: ArrayLike) -> None:
        with _allow_unsupported(family, _OFFER_OF.get(name, "cdf")):
            _assert_close(actual(), expected, f"The {name} of {family}", 5e-3)

    compare("entropy", dist.entropy, grid.expect(grid.loss))
    compare("KL divergence", lambda: information.kl(dist, dist), 0)
    if not family.target.is_scalar:
        return
    y, mass = grid.y, grid.mass
    if not family.target.atoms:
        with _allow_unsupported(family, "mode"):
            if dist.nll(dist.mode()) > grid.loss.min() + 1e-6:
                raise AssertionError(f"The mode of {family} is not its likeliest value.")
    if family.support.circular:
        resultant = mass @ np.exp(1j * y)
        compare("mean", lambda: jnp.exp(1j * dist.mean()), resultant / abs(resultant))
        compare("variance", dist.variance, 1 - abs(resultant))
        return
    cdf, mean = mass.cumsum(), grid.expect(y)
    # A moment that is infinite, or nearly, is out of the grid's reach.
    if (mass * y * y)[np.abs(y) > 1e6].sum() < 1e-4:
        compare("mean", dist.mean, mean)
        compare("variance", dist.variance, grid.expect((y - mean) ** 2))
    rows = np.searchsorted(cdf, [0.03, 0.33, 0.61, 0.96])
    compare("cdf", lambda: dist.cdf(y[rows]), cdf[rows])
    compare("log_sf", lambda: jnp.exp(dist.log_sf(y[rows])), 1 - cdf[rows])
    compare("quantile", lambda: dist.quantile(cdf[rows] - mass[rows] / 2), y[rows])
    if (mass * np.abs(y))[np.abs(y) > 1e6].sum() < 1e-4:
        half_distance = np.diff(y) @ (cdf * (cdf[-1] - cdf) * (cdf[-1] - cdf > 1e-12))[:-1]
        scores = np.array([grid.expect(np.abs(y - y[row])) - half_distance for row in rows])
        compare("CRPS", lambda: dist.crps(y[rows]), scores)


def assert_gradients_match(family: Family, raw: Data, y: Data, known: Known | None = None) -> None:
    """First and second derivatives, forward and reverse, match central differences.

    Args:
        family: The family to check.
        raw: Raw outputs, `(rows, family.num_outputs)`.
        y: Valid targets, `(rows, *event)`.
        known: As in `nll`.
    """

    def loss(raw: Raw) -> Array:
        return family.nll(raw, y, known=known).sum()

    @jax.jit
    def derivatives(raw: Raw, direction: Raw) -> PyTree[Array]:
        return jax.jvp(jax.value_and_grad(loss), (raw,), (direction,))

    with jax.enable_x64():
        raw, step = np.asarray(raw, float), 1e-6
        direction = np.random.default_rng(0).normal(size=raw.shape)
        (_, reverse), (forward, second) = derivatives(raw, direction)
        ahead, behind = (derivatives(raw + s * direction, direction)[0] for s in (step, -step))
        first, curvature = ((a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True))
        _assert_close(forward, first, f"The forward derivative of {family}", 1e-5)
        _assert_close(
            (reverse * direction).sum(), first, f"The reverse derivative of {family}", 1e-5
        )
        _assert_close(second, curvature, f"The second derivative of {family}", 1e-5)


def assert_transforms_agree(family: Family, raw: Data, y: Data) -> None:
    """`jit`, `vmap` and float32 give the same losses, and a masked row of NaN adds nothing.

    Args:
        family: The family to check.
        raw: Raw outputs, `(rows, family.num_outputs)`.
        y: Valid targets, `(rows, *event)`.
    """
    with jax.enable_x64():
        losses = family.nll(raw, y)
        mapped = jax.jit(jax.vmap(lambda f, raw, y: f.nll(raw, y), (None, 0, 0)))(family, raw, y)
        _assert_close(mapped, losses, f"The loss of {family} under jit and vmap", 1e-9)
    raw, y = jax.tree.map(lambda leaf: np.array(leaf, np.float32), (raw, y))
    for leaf in jax.tree.leaves((raw, y)):
        leaf[0] = np.nan
    where = np.arange(len(raw)) > 0
    value, gradient = jax.jit(jax.value_and_grad(lambda r: family.nll(r, y, where).sum()))(raw)
    _assert_close(value, np.asarray(losses)[1:].sum(), f"The masked float32 loss of {family}", 1e-3)
    _assert_close(gradient[0], 0, f"The gradient of a masked row of {family}", 0)
    chex.assert_tree_all_finite(gradient)


def assert_information_identity(q: Distribution, p: Distribution) -> None:
    """Cross-entropy = entropy + KL for one row, with each of the three summed over a grid.

    Args:
        q: One prediction, with batch shape `()`.
        p: Another, whose KL divergence from `q` has a formula.
    """
    with jax.enable_x64():
        grid = _build_grid(q)
        other = np.asarray(_to_float64(p).broadcast_to(grid.mass.shape).nll(grid.y))
        entropy, cross = grid.expect(grid.loss), grid.expect(other)
        _assert_close(information.entropy(q), entropy, f"The entropy of {q.family}", 2e-3)
        _assert_close(
            information.cross_entropy(q, p), cross, f"The cross-entropy of {q.family}", 2e-3
        )
        _assert_close(
            information.kl(q, p), cross - entropy, f"The KL divergence of {q.family}", 2e-3
        )


@contextmanager
def _allow_unsupported(family: Family, offer: Offer) -> Iterator[None]:
    """In float64. The family may raise only for what it does not offer."""
    try:
        with jax.enable_x64():
            yield
    except NotImplementedError as error:
        if offer in family.offers:
            raise AssertionError(f"{family} offers {offer!r}, but raises: {error}") from error


def _assert_close(actual: ArrayLike, expected: ArrayLike, what: str, tolerance: float) -> None:
    actual = np.asarray(actual)
    chex.assert_trees_all_close(
        actual,
        np.broadcast_to(expected, actual.shape),
        rtol=tolerance,
        atol=tolerance,
        custom_message=f"{what} is {actual}, but should be {expected}.",
        include_default_message=False,
    )


class _Grid(NamedTuple):
    y: HostTargets
    loss: np.ndarray
    mass: np.ndarray

    def expect(self, values: np.ndarray) -> float:
        return float(self.mass[self.mass > 0] @ values[self.mass > 0])


def _to_float64(dist: Distribution) -> Distribution:
    return Distribution(dist.family, jnp.asarray(dist.raw, jnp.float64))


def _list_factors(dist: Distribution) -> list[Distribution]:
    """One row of each independent factor; a censored one stands for its base."""
    actual: list[Distribution] = []

    def collect(family: Family, raw: Raw) -> None:
        actual.append(Distribution(family, raw[(0,) * (raw.ndim - 1)]))

    dist.family.uncensored.map_factors(collect, dist.raw)
    return actual


def _build_axis(
    support: Support, atoms: tuple[float, ...], points: int
) -> tuple[np.ndarray, np.ndarray]:
    """Increasing values that cover a support, and the width that each stands for."""
    if support.discrete:
        span = min(points, 2500) * support.step
        low = support.low if support.low > -math.inf else support.inner - span
        values = support.floor(
            np.arange(low, min(support.high, low + 2 * span) + support.step / 2, support.step)
        )
        return values, np.ones_like(values)
    t, step = (np.arange(points) + 0.5) / points * 2 - 1, 2 / points
    if support.circular:
        return np.pi * t, np.full(points, np.pi * step)
    limit = 4.0 if points > 1000 else 2.8
    line, width = np.sinh(limit * t), limit * step * np.cosh(limit * t)
    if (support.low, support.high) == (-math.inf, math.inf):
        values, width = np.sinh(line), width * np.cosh(line)
    elif support.low == -math.inf:
        values, width = support.high - np.exp(-3 * line), width * 3 * np.exp(-3 * line)
    elif support.high == math.inf:
        values, width = support.low + np.exp(3 * line), width * 3 * np.exp(3 * line)
    else:
        span, odds = support.high - support.low, np.exp(1.3 * line)
        values, width = (
            support.low + span * odds / (1 + odds),
            width * 1.3 * span * odds / (1 + odds) ** 2,
        )
    indices = np.searchsorted(values, atoms)
    return np.insert(values, indices, atoms), np.insert(width, indices, 1)


def _build_simplex_grid(dist: Distribution) -> _Grid:
    """Shares that sum to 1: each but the last takes a fraction of what the earlier ones left."""
    free = dist.family.event_shape[0] - 1
    if free > 3:
        raise ValueError(f"A target of {dist.family} is too large for a grid. Check a smaller one.")
    axis = _build_axis(SHARES, (), round((GRID_POINTS * 6 ** (free - 1)) ** (1 / free)))
    fractions, widths = (np.stack(np.meshgrid(*[a] * free), -1).reshape(-1, free) for a in axis)
    left = np.cumprod(np.insert(1 - fractions, 0, 1, axis=1), 1)
    y = left * np.insert(fractions, free, 1, axis=1)
    loss = np.asarray(dist.broadcast_to((len(y),)).nll(y))
    return _Grid(y, loss, np.exp(-loss) * (widths * left[:, :-1]).prod(1))


def _build_grid(dist: Distribution) -> _Grid:
    with jax.enable_x64():
        dist = _to_float64(dist)
        if dist.family.support == SHARES:
            return _build_simplex_grid(dist)
        layout = dist.family.map_marginals(_MarginalTarget.of, dist.raw)
        slots, structure = jax.tree.flatten(
            layout, is_leaf=lambda node: isinstance(node, _MarginalTarget)
        )
        sizes = [math.prod(slot.shape) for slot in slots]
        points = round((GRID_POINTS * 6 ** (sum(sizes) - 1)) ** (1 / sum(sizes)))
        axes = [
            _build_axis(s.support, s.atoms, points)
            for s, n in zip(slots, sizes, strict=True)
            for _ in range(n)
        ]
        if sum(sizes) > 3 and math.prod(len(values) for values, _ in axes) > GRID_POINTS:
            raise ValueError(
                f"A target of {dist.family} is too large for a grid. Check a smaller one."
            )
        values, widths = (
            np.stack(np.meshgrid(*part), -1).reshape(-1, len(axes))
            for part in zip(*axes, strict=True)
        )
        blocks = np.split(values, np.cumsum(sizes[:-1]), axis=1)
        y = jax.tree.unflatten(
            structure, [b.reshape(-1, *s.shape) for b, s in zip(blocks, slots, strict=True)]
        )
        loss = np.asarray(dist.broadcast_to((len(values),)).nll(y))
    return _Grid(y, loss, np.exp(-loss) * widths.prod(1))


class _MarginalTarget(NamedTuple):
    support: Support
    atoms: tuple[float, ...]
    shape: tuple[int, ...]

    @staticmethod
    def of(family: Family, raw: Raw) -> _MarginalTarget:
        support = family.support
        if family.target.kind == "ranking":
            # Only whole lists exclude each other; a padded one stands for several.
            support = dataclasses.replace(support, low=0)
        return _MarginalTarget(support, family.target.atoms, raw.shape[:-1] + family.event_shape)


def _compute_random_features(y: Targets) -> np.ndarray:
    table = np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(y)])
    weights = np.random.default_rng(0).normal(size=(table.shape[1] + 1, 8))
    return np.cos(np.tanh(table / 2) @ (3 * weights[1:]) + weights[0])
