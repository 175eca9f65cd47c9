"""The best fit that ignores the inputs, from which a network starts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnll.compilation import jit_with_export_cache
from jaxnll.families.arrays import Data, as_host
from jaxnll.families.base import Family, check_is_family
from jaxnll.families.distributions.categorical import Categorical
from jaxnll.families.known import Known, merge_offset
from jaxnll.families.policy import fit_marginal
from jaxnll.inference.output_transform import OutputScaler
from jaxnll.inference.targets import WeightedTargets, collect_targets
from jaxnll.losses.likelihood import nll

# The limit on the raw outputs of the sample that `initialize_outputs` fits.
MAX_SAMPLE_VALUES = 2**18


def initialize_outputs(
    family: Family,
    y: Data,
    *,
    where: Data = None,
    weights: Data = None,
    offset: Data = None,
    known: Known | None = None,
) -> Array:
    """Fit the family to the targets alone, as the bias of a last layer. Call it outside `jit`.

    Args:
        family: The distribution of the target.
        y: Targets with any batch shape. NaN marks a missing one.
        where: As in `nll`.
        weights: As in `nll`.
        offset: As in `nll`.
        known: As in `nll`.

    Returns:
        Raw outputs of shape `(family.num_outputs,)`. A mixture's components lie apart, and a class
        that does not occur keeps a small probability.

    >>> import jaxnll as jn
    >>> raw = jn.initialize_outputs(jn.Poisson(), [900, 1000, 1100])
    >>> round(float(jn.Poisson()(raw).mean()))
    1000
    """
    check_is_family(family)
    y, known = as_host(y), merge_offset(known, offset)
    targets = collect_targets(family, y, family.target_batch(y, None), where, weights, known)
    scaler, outputs = fit_sampled_marginal(family, targets, bounded=True)
    return scaler.apply(outputs)


def fit_sampled_marginal(
    family: Family, targets: WeightedTargets, bounded: bool
) -> tuple[OutputScaler, Array]:
    """The scaler and the standardised outputs that fit any number of rows on the host."""
    index = np.flatnonzero(targets.weights)
    sample_size = max(MAX_SAMPLE_VALUES // family.num_outputs, 64)
    sample_index = np.random.default_rng(0).permutation(index)[:sample_size]
    sample = jax.tree.map(lambda array: array[sample_index], targets)
    scaler = OutputScaler.from_targets(family, sample.y, sample.known, bounded)
    if not (isinstance(family, Categorical) and targets.y.ndim == 1) or targets.known:
        return scaler, fit_marginal_outputs(scaler, sample)[0]
    # A sample would miss most of a large vocabulary.
    counts = np.bincount(targets.y[index].astype(int), targets.weights[index], family.num_outputs)
    probs = counts / counts.sum() + 0.5 / len(index)
    return scaler, jnp.asarray((np.log(probs / probs.sum()) - scaler.start) / scaler.unit, "f4")


@jit_with_export_cache
def fit_marginal_outputs(scaler: OutputScaler, targets: WeightedTargets) -> tuple[Array, Array]:
    """The standardised outputs, `(outputs,)`, that fit all rows best; and their NLL."""

    def compute_loss(outputs: Array) -> Array:
        raw = jnp.broadcast_to(scaler.apply(outputs), (len(targets.weights), len(outputs)))
        # This weak prior keeps a class that was never seen possible.
        penalty = 0.01 * (outputs**2).sum() / (targets.weights > 0).sum()
        return nll(lambda _: raw, None, family=scaler.family, **targets._asdict()) + penalty

    return fit_marginal(compute_loss, jnp.zeros_like(scaler.start))
