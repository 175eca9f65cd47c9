"""A family bound to raw outputs: the prediction, and its methods."""

import operator
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxnll.checks import Shape, check_count
from jaxnll.families import numerical, pointwise
from jaxnll.families.arrays import (
    Data,
    Mask,
    PerRow,
    Raw,
    Targets,
    apply_without_compiling,
    as_array,
    as_target,
    is_concrete,
    is_eager,
    promote_precision,
    sum_factors,
)
from jaxnll.families.chunks import align_rows, map_in_chunks, prepend_axes
from jaxnll.families.crps import compute_crps
from jaxnll.families.estimates import estimate_entropy, map_factors_with_keys
from jaxnll.families.fisher import NODE_COUNT, compute_information
from jaxnll.families.labels import Labels, StaticLabels, strip_labels
from jaxnll.families.law import Law, compute_losses
from jaxnll.families.layout import align_targets, raise_unsupported
from jaxnll.families.marginal_chunks import fix_weak_type, map_marginal_rows


def _check_probability(value: Data, name: str) -> None:
    for leaf in filter(is_concrete, jax.tree.leaves(value)):
        if (bad := (np.asarray(leaf) < 0) | (np.asarray(leaf) > 1)).any():
            found = np.asarray(leaf)[bad].flat[0]
            raise ValueError(f"{name} must lie from 0 to 1, not {found}. Write 90% as 0.9.")


@jax.tree_util.register_pytree_node_class
class Distribution[F: Law]:
    """One predictive distribution per row. Build it with `family(raw)` or `family.of(...)`.

    Arguments broadcast against the batch, so `dist.quantile(levels[:, None])` gives a row of
    results per level. Index it by rows, or by the name of a part.

    A method that describes one output at a time, such as `mean` or `cdf`, gives an array of shape
    `(*batch, *event)`, where `event` is the shape of one row's target: `()` for a single value. For
    a `Product` it gives a dict with such an array per part, and its argument may be a dict too.

    Attributes:
        family: The distribution of the target.
        raw: The raw outputs, `(*batch, family.num_outputs)`, with a column per known value.
        index: The index of the pandas frame that `model.predict` was given, or None.
    """

    index: Data = None

    def __init__(self, family: F, raw: Array, classes: Labels | None = None) -> None:
        self.family, self.raw = family, raw
        self.classes = classes

    @property
    def classes(self) -> Labels | None:
        """The class labels of the model that made this prediction; a dict for a `Product`."""
        return None if self._labels is None else self._labels.labels

    @classes.setter
    def classes(self, labels: Labels | None) -> None:
        self._labels = None if labels is None else StaticLabels(repr(labels), labels)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], F]:
        return (self.raw,) if self._labels is None else (self.raw, self._labels), self.family

    @classmethod
    def tree_unflatten(cls, family: F, children: tuple[PyTree, ...]) -> Distribution:
        dist = cls(family, children[0])
        dist._labels = children[1] if len(children) > 1 else None
        return dist

    def __repr__(self) -> str:
        return f"Distribution({self.family}, shape={np.shape(self.raw)[:-1]})"

    def __getitem__(self, index: Any) -> Distribution:
        if isinstance(index, str):
            part = self._map_rows(lambda dist: Distribution(*dist.family.part(dist.raw, index)))
            part.classes = self.classes.get(index) if isinstance(self.classes, dict) else None
            return part
        if isinstance(index, int) and self.shape and not -self.shape[0] <= index < self.shape[0]:
            raise IndexError(f"Row {index} is out of range for a batch of shape {self.shape}.")
        rows = index if isinstance(index, tuple) else (index,)
        return jax.tree.map(
            partial(apply_without_compiling, lambda raw: raw[*rows, :], index=rows), self
        )

    @property
    def shape(self) -> Shape:
        """The batch shape."""
        return self.raw.shape[:-1]

    @property
    def params(self) -> dict[str, PyTree]:
        """The named parameters, in the target's units.

        Returns:
            A dict of arrays by parameter name, each with the batch axes first.
        """
        # A pytree sorts a dict's keys, so the declared order is taken from the last chunk.
        chunks: deque[PyTree] = deque(maxlen=1)

        def name_parameters(dist: Distribution) -> PyTree:
            chunks.append(dist.family.named(dist.raw))
            return chunks[0]

        return _order_keys(self._map_rows(name_parameters), chunks[0])

    def broadcast_to(self, shape: Shape) -> Distribution:
        """The same predictions, repeated to fill a larger batch shape.

        Args:
            shape: A shape to which the batch shape broadcasts.

        Returns:
            A `Distribution` of that shape.
        """

        def broadcast(raw: Data) -> Data:
            return raw.__array_namespace__().broadcast_to(raw, (*shape, raw.shape[-1]))

        return jax.tree.map(partial(apply_without_compiling, broadcast), self)

    def _map_rows(self, function: Callable[..., PyTree], *arguments: Data) -> PyTree:
        return map_in_chunks(lambda dist: function(dist, *arguments), self.shape, self)

    def _map_draws(self, function: Callable[..., PyTree], key: Array, shape: int | Shape) -> PyTree:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        return map_in_chunks(function, shape + self.shape, prepend_axes(self, len(shape)), key=key)

    def nll(self, y: Data, where: Data = None) -> Array:
        """The negative log of the density, or of the probability, of `y`.

        Args:
            y: Targets, `(..., *event)`, whose leading axes broadcast against the batch.
            where: A mask, per row or per output. What it drops adds 0.

        Returns:
            The losses in nats, with the broadcast batch shape.
        """
        y = jax.tree.map(partial(fix_weak_type, self.raw), as_target(y))
        batch = self.family.target_batch(y, self.shape)
        _check_not_column(batch, self.shape)
        shape = jnp.broadcast_shapes(batch, self.shape)
        dist = prepend_axes(self, len(shape) - len(self.shape))
        y = prepend_axes(y, len(shape) - len(batch))
        masks = jax.tree.map(lambda mask: align_rows(mask, shape, "where"), as_target(where))
        return map_in_chunks(_compute_nll, shape, dist, y, masks)

    def log_prob(self, y: Data) -> Array:
        """The log of the density, or of the probability, of `y`.

        Args:
            y: Targets, `(..., *event)`, whose leading axes broadcast against the batch.

        Returns:
            An array with the broadcast batch shape.
        """
        return apply_without_compiling(operator.neg, self.nll(y))

    def sample(self, key: Array, shape: int | Shape = ()) -> Targets:
        """Draw targets.

        Continuous values carry gradients, and discrete ones do not. Neither do the weights of a
        mixture of vectors, angles or parts.

        Args:
            key: A JAX random key.
            shape: The leading axes of the draws.

        Returns:
            Draws of shape `(*shape, *batch, *event)`.
        """
        return self._map_draws(_sample, key, shape)

    def sample_and_log_prob(self, key: Array, shape: int | Shape = ()) -> tuple[Targets, Array]:
        """Draws, and the log density that each had before it was rounded to a float.

        That holds where `log_prob` cannot: for a tanh that has saturated, or a share next to 1.

        Args:
            key: A JAX random key.
            shape: The leading axes of the draws.

        Returns:
            The draws, `(*shape, *batch, *event)`, and their log densities, `(*shape, *batch)`.
        """
        return self._map_draws(_sample_scored, key, shape)

    def sample_straight_through(self, key: Array, shape: int | Shape = ()) -> Targets:
        """Draw classes as one-hot vectors whose gradient is that of the class probabilities.

        This is the straight-through estimator, which is biased. It draws the same classes as
        `sample`, for `Bernoulli`, `Categorical` and `Ordinal` and for combinations of them.

        Args:
            key: A JAX random key.
            shape: The leading axes of the draws.

        Returns:
            Floats of shape `(*shape, *batch, *event, classes)`. `Bernoulli` has two classes.

        >>> import jaxnll as jn
        >>> dist = jn.Categorical(3).of(probs=[0.0, 1.0, 0.0])
        >>> dist.sample_straight_through(jax.random.key(0)).tolist()
        [0.0, 1.0, 0.0]
        """
        return self._map_draws(_sample_straight_through, key, shape)

    def mean(self) -> Targets:
        """The mean, `(*batch, *event)`; for angles, the mean direction."""
        return self._map_rows(_call_marginal_hook, "mean_of")

    def variance(self) -> Targets:
        """The variance, `(*batch, *event)`; for angles, 1 minus the mean resultant length."""
        return self._map_rows(_call_marginal_hook, "variance_of")

    def median(self) -> Targets:
        """The quantile at 0.5, `(*batch, *event)`."""
        return self.quantile(0.5)

    def mode(self) -> Targets:
        """The likeliest target, `(*batch, *event)`; for a mixture, its highest peak."""
        return self._map_rows(_call_factor_hook, "mode_of")

    def entropy(self, *, key: Array | None = None, samples: int = 1000) -> PerRow:
        """The entropy of each row in nats.

        Args:
            key: Where there is no formula, a JAX random key allows an estimate, whose derivatives
                are unbiased. Without one, that raises a `NotImplementedError`.
            samples: The number of draws for each row in an estimate.

        Returns:
            An array with shape `batch`.
        """
        check_count(samples, 1, "samples")
        if key is None or "entropy" in self.family.offers:
            key, samples = None, 1
        return map_in_chunks(
            _compute_entropy, self.shape, self, settings=(samples,), key=key, sample_count=samples
        )

    def fisher_information(self, *, key: Array | None = None, samples: int = 1000) -> Array:
        """The Fisher information by the raw outputs: the covariance of the loss's gradient.

        It is a closed form where one exists, and otherwise a sum or a quadrature over a scalar
        target. Only a closed form can be differentiated. Known values have no row or column. For
        `Censored` it is the information of an exact value, and for a ranking that of a full one.

        Args:
            key: Allows an estimate for the factors that have neither, which are rankings and
                mixtures of vectors or parts. Without it they raise a `NotImplementedError`.
            samples: The number of draws for each row in an estimate.

        Returns:
            An array of shape `(*batch, outputs, outputs)`.

        >>> import jaxnll as jn
        >>> jn.Normal().of(loc=0.0, scale=2.0).fisher_information().round(4).tolist()
        [[0.25, 0.0], [0.0, 0.5]]
        """
        check_count(samples, 1, "samples")
        return map_in_chunks(
            compute_information,
            self.shape,
            self.raw,
            settings=(self.family, samples),
            key=key,
            sample_count=max(self.raw.shape[-1], NODE_COUNT),
        )

    def cdf(self, y: Data) -> Targets:
        """P(Y ≤ y). For angles it counts from the direction opposite the mean.

        Args:
            y: Values that broadcast against `(*batch, *event)`.

        Returns:
            An array of the broadcast shape.
        """
        return _evaluate_pointwise(self, pointwise.compute_cdf, as_target(y))

    def log_cdf(self, y: Data) -> Targets:
        """log P(Y ≤ y), accurate far into the lower tail.

        Args:
            y: Values that broadcast against `(*batch, *event)`.

        Returns:
            An array of the broadcast shape.
        """
        return _evaluate_pointwise(self, pointwise.compute_log_cdf, as_target(y))

    def log_sf(self, y: Data) -> Targets:
        """log P(Y > y), accurate far into the upper tail.

        Args:
            y: Values that broadcast against `(*batch, *event)`.

        Returns:
            An array of the broadcast shape.
        """
        return _evaluate_pointwise(self, pointwise.compute_log_sf, as_target(y))

    def sf(self, y: Data) -> Targets:
        """P(Y > y), the survival function, with its digits where the cdf has rounded to 1.

        Args:
            y: Values that broadcast against `(*batch, *event)`.

        Returns:
            An array of the broadcast shape.
        """
        return _evaluate_pointwise(self, pointwise.compute_sf, as_target(y))

    def hazard(self, y: Data) -> Targets:
        """The density, or the probability, of `y` divided by P(Y ≥ y).

        Args:
            y: Values that broadcast against `(*batch, *event)`.

        Returns:
            An array of the broadcast shape.
        """
        return _evaluate_pointwise(self, pointwise.compute_hazard, as_target(y))

    def quantile(self, q: Data) -> Targets:
        """The least y with cdf(y) ≥ q. Angles come back within half a turn of the mean.

        Args:
            q: Levels from 0 to 1, which broadcast against `(*batch, *event)`.

        Returns:
            An array of the broadcast shape.
        """
        q = q if isinstance(q, float | dict) else as_target(q)
        _check_probability(q, "q")
        return _evaluate_pointwise(self, pointwise.compute_quantile, q)

    def interval(self, coverage: Data = 0.9) -> tuple[Targets, Targets]:
        """The ends of the central interval; for angles, of the arc around the mean.

        Args:
            coverage: Probabilities from 0 to 1, which broadcast against `(*batch, *event)`.

        Returns:
            The lower and the upper ends, each of the broadcast shape.
        """
        coverage = coverage if isinstance(coverage, float) else as_array(coverage)
        _check_probability(coverage, "coverage")
        if not isinstance(coverage, float) and is_eager(coverage):
            coverage = np.asarray(coverage)
        return self.quantile((1 - coverage) / 2), self.quantile((1 + coverage) / 2)

    def crps(self, y: Data) -> Targets:
        """The continuous ranked probability score, in y's units; for angles, in arc length.

        Args:
            y: Values that broadcast against `(*batch, *event)`.

        Returns:
            An array of the broadcast shape.
        """
        y = as_target(y)
        for leaf in jax.tree.leaves(y) if self.family.event_shape == () else ():
            _check_not_column(leaf.shape, self.shape)
        return _evaluate_pointwise(self, compute_crps, y)

    def decide(self, *, threshold: Data = None, costs: Data = None) -> Targets:
        """A classifier's decision: with no argument, the likeliest class.

        Args:
            threshold: For two classes, choose class 1 where its probability is above this.
            costs: `costs[true][chosen]`; choose the class with the least expected cost.

        Returns:
            Integer class indices, `(*batch, *event)`.
        """
        if threshold is not None and costs is not None:
            raise ValueError(
                f"Give `threshold` or `costs`, not both: threshold={threshold}, costs={costs}."
            )
        _check_probability(threshold, "threshold")

        def decide_rows(dist: Distribution, threshold: Data) -> Targets:
            return dist.family.map_marginals(pointwise.decide_class, dist.raw, threshold, costs)

        return map_marginal_rows(decide_rows, self, as_target(threshold))


def _order_keys(values: PyTree, template: PyTree) -> PyTree:
    if not isinstance(template, dict):
        return values
    return {name: _order_keys(values[name], part) for name, part in template.items()}


def _compute_nll(dist: Distribution, y: Targets, where: Mask) -> PerRow:
    return compute_losses(dist.family, *align_targets(dist.family, dist.raw, y), where, None)


def _evaluate_pointwise(
    dist: Distribution, function: Callable[..., PyTree], argument: Targets
) -> Targets:
    return map_marginal_rows(
        lambda rows, values: _apply_pointwise(rows, function, values), dist, argument
    )


def _check_not_column(found: Shape, batch: Shape) -> None:
    if found == (*batch, 1) and len(batch) == 1 and batch != (1,):
        raise ValueError(
            f"y has batch shape {found} and the distribution {batch}, which would score every "
            "target against every row. Drop the extra axis with y.squeeze(-1); for a grid, "
            f"broadcast y to {batch * 2} yourself."
        )


@partial(jax.jit, static_argnums=1)
def _call_marginal_hook(dist: Distribution, hook: str) -> Targets:
    return dist.family.map_marginals(lambda f, raw: getattr(f, hook)(f.unpack(raw)), dist.raw)


@partial(jax.jit, static_argnums=1)
def _call_factor_hook(dist: Distribution, hook: str) -> Targets:
    return dist.family.map_factors(lambda f, raw: getattr(f, hook)(f.unpack(raw)), dist.raw)


@partial(jax.jit, static_argnums=1)
def _apply_pointwise(
    dist: Distribution, function: Callable[..., PyTree], argument: Targets
) -> Targets:
    def apply(family: Law, raw: Array, value: Array) -> PyTree:
        shape = jnp.broadcast_shapes(raw.shape[:-1], value.shape)
        raw = Distribution(family, promote_precision(raw, value)).broadcast_to(shape).raw
        # Under explicit mesh axes, a plain broadcast would not be sharded as the rows are.
        value = jnp.zeros_like(raw.sum(-1)) + jnp.broadcast_to(value, shape).astype(raw.dtype)
        return jax.tree.map(
            partial(_propagate_nan, raw), function(family, family.unpack(raw), value)
        )

    return dist.family.map_marginals(apply, dist.raw, argument)


def _propagate_nan(raw: Raw, values: PerRow) -> PerRow:
    """On a CPU, the maximum of a large array can drop a NaN, which would hide a missing input."""
    return jnp.where(jnp.isnan(raw).any(-1), jnp.nan, values)


@jax.jit
def _sample(dist: Distribution, key: Array) -> Targets:
    return draw_rows(dist.family, dist.raw, key)


@jax.jit
def _sample_straight_through(dist: Distribution, key: Array) -> Targets:
    def encode_class(family: Law, raw: Raw, y: Array) -> Array:
        if "decide" not in family.offers:
            raise_unsupported(family, "classes to draw as one-hot vectors", "Use `sample`")
        probs = jnp.exp(family.log_probs(family.unpack(raw)))
        one_hot = jax.nn.one_hot(y, probs.shape[-1], dtype=probs.dtype)
        return one_hot + (probs - jax.lax.stop_gradient(probs))

    return dist.family.map_marginals(encode_class, dist.raw, draw_rows(dist.family, dist.raw, key))


@jax.jit
def _sample_scored(dist: Distribution, key: Array) -> tuple[Targets, Array]:
    losses = []

    def draw(family: Law, raw: Raw, key: Array) -> Targets:
        y, loss = family.draw_scored(raw, key)
        losses.append(loss)
        return y

    y = map_factors_with_keys(dist.family, draw, dist.raw, key)
    return y, -sum_factors(losses, len(dist.shape))


@partial(jax.jit, static_argnums=0)
def _compute_entropy(samples: int, dist: Distribution, key: Array | None = None) -> PerRow:
    def entropy(family: Law, raw: Raw, own_key: Array | None) -> Array:
        if own_key is None or "entropy" in family.offers:
            return family.entropy_of(family.unpack(raw))
        return estimate_entropy(family, raw, own_key, samples)

    return sum_factors(map_factors_with_keys(dist.family, entropy, dist.raw, key), len(dist.shape))


def compute_inclusive_log_tails(dist: Distribution, y: Array) -> tuple[Array, Array]:
    """log P(Y ≤ y) and log P(Y ≥ y), from one compiled copy of the tails."""
    target = dist.family.target
    points = jnp.stack([y, target.before(y)] if target.has_atom else [y])
    log_cdfs, log_sfs = _apply_pointwise(strip_labels(dist), numerical.compute_log_tails, points)
    return log_cdfs[0], log_sfs[-1]


def draw_rows(family: Law, raw: Raw, key: Array) -> Targets:
    """One draw per row."""
    return map_factors_with_keys(
        family, lambda factor, raw, key: factor.draw(factor.unpack(raw), key), raw, key
    )
