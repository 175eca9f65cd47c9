"""The ordinal family."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxnll.checks import check_count
from jaxnll.families import numerical, parameters
from jaxnll.families.base import Mix
from jaxnll.families.distribution import Distribution
from jaxnll.families.distributions.categorical import Categorical
from jaxnll.families.distributions.finite import Finite
from jaxnll.families.parametric import Gradient, Values
from jaxnll.families.support import Support, up_to
from jaxnll.special.elementary import log_sigmoids, sigmoids
from jaxnll.special.quadrature import integrate, select_by_precision
from jaxnll.special.xla_cpu import make_column_index, sum_along_axis, take_columns

INCREASING = parameters.Constraint(
    "finite and increasing",
    "steps_of_",
    lambda steps: jnp.concatenate([steps[..., :1], jnp.exp(steps[..., 1:])], -1).cumsum(-1),
    lambda xp, cuts: xp.concatenate([cuts[..., :1], xp.log(xp.diff(cuts))], -1),
    lambda cuts: np.isfinite(cuts).all(-1) & (np.diff(cuts) > 0).all(-1),
)


class Ordinal(Finite):
    """Ordered grades 0 to K - 1, with P(Y ≤ k) = σ(cutpoints[k] - loc).

    Raw outputs: loc, the first cut point, then the log of each gap to the next. Share the
    cut points between rows for the proportional-odds model.

    Attributes:
        num_classes: K, at least 2.
        loc: The position on the latent scale.
        cutpoints: Increasing thresholds on that scale, `(K - 1,)`.
    """

    num_classes: int
    loc: parameters.Setting = parameters.declare(parameters.REAL, redundant=True)
    cutpoints: parameters.VectorSetting = parameters.declare(
        INCREASING, width=lambda family: family.num_classes - 1
    )
    ordered = True

    def __post_init__(self) -> None:
        check_count(self.num_classes, 2, "Ordinal's number of grades")
        super().__post_init__()

    @property
    def support(self) -> Support:
        return up_to(self.num_classes - 1)

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        below = np.cumsum(Categorical(self.num_classes).guess(y)["probs"])[:-1]
        return {"cutpoints": np.log(below / (1 - below))}

    def log_probs(self, p: Values) -> Array:
        # σ(b) - σ(a) = σ(b) σ(-a) (1 - e^(a - b)), which does not cancel.
        below, above = log_sigmoids(p.cutpoints - p.loc[..., None])
        widths = numerical.log_cdf_from_hazard(p.steps_of_cutpoints[..., 1:])
        middle = below[..., 1:] + above[..., :-1] + widths
        return jnp.concatenate([below[..., :1], middle, above[..., -1:]], -1)

    def subtract_logits(self, q: Values, p: Values) -> Array:
        # Integrate the derivative along the line from q to p.
        step = jax.tree.map(jnp.subtract, p, q)

        def compute_derivative(fraction: Array) -> Array:
            point = jax.tree.map(lambda start, change: start + fraction * change, q, step)
            return jax.jvp(self.log_probs, (point,), (step,))[1]

        return integrate(compute_derivative, self.log_probs(q), select_by_precision(q.loc, 4, 8))

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        steps, last = p.steps_of_cutpoints, self.num_classes - 1
        label = y.astype(jnp.int32)[..., None]
        index = make_column_index(steps)
        rates = jnp.where(index == 0, 1, jnp.exp(steps))
        rises = jnp.where(index == 0, steps, rates)
        lower = sum_along_axis(jnp.where(index < label, rises, 0))[..., 0] - p.loc
        log_gap = take_columns(steps, jnp.minimum(label, last - 1))[..., 0]
        gap = jnp.exp(log_gap)
        upper = jnp.where(y == last, jnp.inf, lower + jnp.where(y == 0, log_gap, gap))
        lower, inner = jnp.where(y == 0, -jnp.inf, lower), (y != 0) & (y != last)
        by_lower, by_upper = sigmoids(lower)[0], -sigmoids(upper)[1]
        width, by_width = jax.jvp(numerical.log_cdf_from_hazard, (log_gap,), (jnp.ones_like(y),))
        loss = -log_sigmoids(upper)[0] - log_sigmoids(lower)[1] - jnp.where(inner, width, 0)
        by_label_step = jnp.where(y == 0, by_upper, by_upper * gap - by_width)[..., None]
        both = by_lower + by_upper
        by_steps = jnp.where(
            index < label, both[..., None] * rates, jnp.where(index == label, by_label_step, 0)
        )
        return jnp.where(jnp.isnan(y), y, loss), (-both, by_steps)

    def pool(self, log_weights: Array, raw: Array, mix: Mix) -> Distribution:
        return Distribution(Categorical(self.num_classes), self._pool_log_probs(log_weights, raw))
