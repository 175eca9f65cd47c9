"""Integrals by fixed rules: a fixed cost per row, and differentiable in everything."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def select_by_precision(x: Array, single: int, double: int) -> int:
    return double if x.dtype == jnp.float64 else single


def sum_terms(term: Callable[..., Array], like: Array, *tables: Array) -> Array:
    """Σ term(*row) over the rows of the tables, one at a time."""

    def add(total: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
        return total + term(*row), None

    return lax.scan(add, jnp.zeros_like(like), tables)[0]


def integrate(function: Callable[[Array], Array], like: Array, nodes: int) -> Array:
    """∫₀¹ function, by the Gauss-Legendre rule. The result has the shape and type of `like`."""
    points, weights = np.polynomial.legendre.leggauss(nodes)
    tables = jnp.asarray((points + 1) / 2, like.dtype), jnp.asarray(weights / 2, like.dtype)
    return sum_terms(lambda point, weight: weight * function(point), like, *tables)


class RunningRule(NamedTuple):
    """A Gauss-Legendre rule on [0, 1], for values at its `points` along a first axis."""

    points: Array
    weights: Array
    partial_weights: Array

    def total(self, values: Array) -> Array:
        """The integral from 0 to 1."""
        return jnp.tensordot(self.weights, values, 1, precision="highest")

    def running(self, values: Array) -> Array:
        """The integral from 0 to each point, of the polynomial through the values."""
        return jnp.tensordot(self.partial_weights, values, 1, precision="highest")


def make_running_rule(like: Array, nodes: int) -> RunningRule:
    legendre = np.polynomial.legendre
    points, weights = legendre.leggauss(nodes)
    running = legendre.legval(points, legendre.legint(np.eye(nodes), lbnd=-1)).T
    running = running @ np.linalg.inv(legendre.legvander(points, nodes - 1))
    scaled_points = (points + 1).reshape(-1, *(1,) * like.ndim)
    return RunningRule(
        *(jnp.asarray(table / 2, like.dtype) for table in (scaled_points, weights, running))
    )


def log_tail_integral(drop: Callable[[Array], Array], slope: Array, curvature: Array) -> Array:
    """log ∫₀^∞ exp(-drop(t)) dt, for a convex `drop` that rises from 0 at t = 0.

    `slope` and `curvature` are its derivatives there. This is a log-concave tail relative to the
    density at its start, so it neither underflows nor slows down as the shape grows.
    """
    depth = select_by_precision(slope, 18, 40)
    spread = jnp.hypot(slope, jnp.sqrt(2 * depth * curvature))
    upper_limit = jnp.minimum(2 * depth / (slope + spread), 8)

    def refine(_: int, upper_limit: Array) -> Array:
        # Newton's method on a log-log scale, exact for a line and for a parabola.
        value, rise = jax.jvp(drop, (upper_limit,), (upper_limit,))
        step = jnp.log(depth / value) * value / rise
        return upper_limit * jnp.exp(
            jnp.clip(jnp.nan_to_num(step, nan=-0.7), -3, 1 + 8 * (value < 1))
        )

    upper_limit = lax.stop_gradient(lax.fori_loop(0, 5, refine, lax.stop_gradient(upper_limit)))
    # A long, slow tail still has features near t = 1; crowd the nodes there.
    crowding = jnp.sqrt(1 + upper_limit / 4)

    def integrand(s: Array) -> Array:
        shrink = 1 / (crowding - (crowding - 1) * s)
        return jnp.exp(-drop(upper_limit * s * shrink)) * shrink * shrink

    total = integrate(integrand, upper_limit, select_by_precision(slope, 24, 96))
    return jnp.log(upper_limit * crowding * total)
