"""The highest mode of a mixture, by climbing from the mode of every component."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxnll.families.arrays import Targets
from jaxnll.families.combinators.components import Components
from jaxnll.families.distribution import Distribution
from jaxnll.families.law import Law
from jaxnll.families.support import Support
from jaxnll.special.elementary import get_epsilon, log_softmax, wrap_angle

MAX_STEPS = 200


def find_highest_mode(base: Law, p: Components) -> Targets:
    """The best of the peaks that are reached. Discrete vectors are compared, but not climbed."""
    search = partial(_find_row_mode, base)
    for _ in p.like.shape:
        search = jax.vmap(search, in_axes=1)
    return search(p)


def _find_row_mode(base: Law, p: Components) -> Targets:
    starts = Distribution(base, p.raw).mode()
    discrete = jax.tree.leaves(base.map_factors(lambda family, _: family.target.has_atom, None))
    loss = partial(p.loss, base)
    if not any(discrete):
        starts = _run_mean_shift(base, p, starts)
    elif base.target.is_scalar:
        # With an atom among continuous values there are no steps to take.
        hop = partial(_search_grid, loss, base.support, starts.max() - starts.min())
        starts = jax.vmap(hop)(starts) if base.support.discrete else starts
    losses = jax.vmap(loss)(starts)
    best = jax.tree.map(itemgetter(jnp.where(jnp.isnan(losses), jnp.inf, losses).argmin()), starts)
    return wrap_angle(best) if base.support.circular else best


def _search_grid(
    loss: Callable[[Array], Array], support: Support, span: Array, start: Array
) -> Array:
    """Pattern search over the steps of a grid."""

    def step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, stride = state
        options = jnp.stack([x, x - stride, x + stride])
        best = jax.vmap(loss)(support.value(options)).argmin()
        return options[best], jnp.where(best == 0, jnp.ceil(stride / 2), stride)

    first = support.index(start), jnp.ceil(span / support.step / 4)
    return support.value(lax.fori_loop(0, 64, step, first)[0])


def _run_mean_shift(base: Law, p: Components, starts: Targets) -> Targets:
    """Mean shift: gradient steps scaled by the curvature of the components that are responsible."""
    unravel = ravel_pytree(jax.tree.map(itemgetter(0), starts))[1]
    points = jax.vmap(lambda start: ravel_pytree(start)[0])(starts)

    def component_loss(raw: Array, x: Array) -> Array:
        return base.score(raw, unravel(x))

    def loss(x: Array) -> Array:
        return p.loss(base, unravel(x))

    curvatures = jnp.nan_to_num(
        jax.vmap(jax.hessian(component_loss, 1))(p.raw, points), posinf=0, neginf=0
    )

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, rate = state
        log_responsibilities = log_softmax(
            p.log_weights - jax.vmap(component_loss, (0, None))(p.raw, x)
        )
        curvature = (jnp.exp(log_responsibilities)[:, None, None] * curvatures).sum(0)
        height, gradient = jax.value_and_grad(loss)(x)
        move = gradient / curvature[0] if len(x) == 1 else jnp.linalg.solve(curvature, gradient)
        moved = x - rate * move
        better = loss(moved) <= height + 4 * get_epsilon(x) * (1 + jnp.abs(height))
        # The step is measured in the peak's own width.
        done = (moved == x).all() | ~(
            rate * jnp.abs((move * gradient).sum()) > (16 * get_epsilon(x)) ** 2
        )
        rate = jnp.where(better, jnp.minimum(2 * rate, 1), rate / 2)
        return jnp.where(done, MAX_STEPS, count + 1), jnp.where(better, moved, x), rate

    def ascend(x: Array) -> Targets:
        start: tuple[Array, ...] = jnp.int32(0), x, jnp.ones((), x.dtype)
        return unravel(lax.while_loop(lambda state: state[0] < MAX_STEPS, step, start)[1])

    return jax.vmap(ascend)(points)
