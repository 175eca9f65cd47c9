"""One solver for every quantile that has no formula, and one rule for its gradient."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PyTree

from jaxnll.special.elementary import get_epsilon

# (parameters, x) -> log cdf, log sf and -log density
Profile = Callable[[PyTree, Array], tuple[Array, Array, Array]]
# (parameters, positions in the flattened batch) -> the parameters of those rows
RowSelector = Callable[[PyTree, Array], PyTree]
NEWTON_STEPS = 24
ROWS_PER_LANE, MIN_LANE_COUNT = 32, 256


class QuantileBracket(NamedTuple):
    """A first guess at a quantile, and bounds that hold it."""

    guess: Array
    low: Array | float
    high: Array | float


class _SolverState(NamedTuple):
    level: Array
    x: Array
    low: Array
    high: Array
    steps: Array
    done: Array


def _bisect_floats(low: Array, high: Array) -> Array:
    """The float with as many floats between it and `low` as between it and `high`."""
    integer = jnp.int64 if low.dtype == jnp.float64 else jnp.int32

    def flip(bits: Array) -> Array:
        return jnp.where(bits < 0, jnp.iinfo(integer).min - bits, bits)

    a, b = (flip(lax.bitcast_convert_type(end, integer)) for end in (low, high))
    return lax.bitcast_convert_type(flip((a >> 1) + (b >> 1) + (a & b & 1)), low.dtype)


def solve_quantile(
    profile: Profile,
    parameters: PyTree,
    q: Array,
    search: QuantileBracket,
    move: Callable[[Array, Array], Array],
    integer: bool = False,
    pick: RowSelector | None = None,
) -> Array:
    """The least x with cdf(x) ≥ q, for q in (0, 1).

    Newton's method runs on the log of the nearer tail, inside a bracket that is halved whenever a
    step leaves it. `move(x, dx)` takes a step along the scale on which that tail is straightest.
    A mixture passes `pick`, since a few of its rows need many more steps than the others.
    """
    frozen, level, (guess, floor, ceiling) = lax.stop_gradient((parameters, q, search))
    eps, limit = get_epsilon(q), NEWTON_STEPS + 8 * q.dtype.itemsize + 2
    # A count's cdf is flat between jumps, so a level that was rounded up must not pass one.
    slack = eps if integer else 0
    # A last step squares the error, except between the peaks of a mixture.
    tolerance = eps ** (0.45 if pick is None else 0.7)

    def step(parameters: PyTree, progress: _SolverState) -> _SolverState:
        level, x, low, high, count, done = progress
        upper = level > 0.5
        log_target = jnp.where(upper, jnp.log(1 - level + slack), jnp.log(level) * (1 + 2 * slack))
        log_cdf, log_sf, loss = profile(parameters, x)
        log_tail, other = jnp.where(upper, log_sf, log_cdf), jnp.where(upper, log_cdf, log_sf)
        # A tail that is worked out from the other is NaN where that one has rounded past 1.
        log_tail = jnp.where(jnp.isnan(log_tail) & (other >= 0), -jnp.inf, log_tail)
        excess = jnp.where(upper, log_target - log_tail, log_tail - log_target)
        low, high = jnp.where(excess < 0, x, low), jnp.where(excess < 0, high, x)
        dx = -excess * jnp.exp(log_tail + loss)
        plain = (count < NEWTON_STEPS) & jnp.isfinite(high - low)
        middle = jnp.where(plain, low / 2 + high / 2, _bisect_floats(low, high))
        if integer:
            newton, middle = jnp.ceil(x + dx), jnp.maximum(jnp.floor(middle), low + 1)
            newton = jnp.where(newton == high, high - 1, jnp.where(newton == low, low + 1, newton))
            settled, solution = (middle >= high) | (middle <= low), high
        else:
            newton = move(x, dx)
            close = jnp.abs(excess) < tolerance
            usable = (newton >= low) & (newton <= high)
            settled = (close & usable) | (excess == 0) | (middle >= high) | (middle <= low)
            settled |= (newton == x) & (jnp.abs(excess) < 0.1)
            solution = jnp.where(usable, newton, x)
        inside = (newton > low) & (newton < high) & (count < NEWTON_STEPS)
        moved = jnp.where(settled, solution, jnp.where(inside, newton, middle))
        moved = jnp.where(jnp.isnan(excess), jnp.nan, moved)
        is_over = done | settled | jnp.isnan(excess) | (count + 1 >= limit)
        return _SolverState(level, jnp.where(done, x, moved), low, high, count + 1, is_over)

    low, high = jnp.zeros_like(q) + floor, jnp.zeros_like(q) + ceiling
    guess = jnp.clip(jnp.nan_to_num(jnp.round(guess) if integer else guess), low, high)
    start = jnp.stack([level, guess, low - 1 if integer else low, high])
    if pick is None or q.size <= MIN_LANE_COUNT:
        x = lax.while_loop(
            lambda lane_state: ~lane_state.done.all(), partial(step, frozen), _start_search(start)
        ).x
    else:
        x = _solve_in_lanes(
            lambda rows, lane_state: step(pick(frozen, rows), lane_state), start.reshape(4, -1)
        )
    return (
        x.reshape(q.shape)
        if integer
        else attach_quantile_gradient(profile, x.reshape(q.shape), parameters, q)
    )


def _start_search(start: Float[Array, " fields *batch"]) -> _SolverState:
    level, guess, low, high = start
    steps = jnp.zeros_like(level, jnp.int32)
    return _SolverState(level, guess, low, high, steps, steps > 0)


def _solve_in_lanes(
    step: Callable[[Array, _SolverState], _SolverState], start: Float[Array, "fields rows"]
) -> Float[Array, " rows"]:
    """Step a few rows side by side, each in a lane that takes its next row when one is done."""
    count = start.shape[1]
    lanes = max(count // ROWS_PER_LANE // 2 * 2, MIN_LANE_COUNT)

    def turn(state: tuple[Array, _SolverState, Array]) -> tuple[Array, _SolverState, Array]:
        rows, last, solutions = state
        # A lane that has run out of rows idles on the last one, and its solutions are dropped.
        held = jnp.minimum(rows, count - 1)
        lane_state = step(
            held, jax.tree.map(partial(jnp.where, last.done), _start_search(start[:, held]), last)
        )
        following = jnp.where(lane_state.done, held + lanes, rows)
        return following, lane_state, solutions.at[rows].set(lane_state.x, mode="drop")

    idle_state = _start_search(jnp.zeros((4, lanes), start.dtype))._replace(
        done=jnp.ones(lanes, bool)
    )
    first = jnp.arange(lanes), idle_state, start[0]
    return lax.while_loop(lambda state: (state[0] < count).any(), turn, first)[2]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_quantile_gradient(profile: Profile, x: Array, parameters: PyTree, q: Array) -> Array:
    """`x`, differentiated as the solution of cdf(x) = q. With a constant q this makes any draw
    reparameterised."""
    return x


@attach_quantile_gradient.defjvp
def _quantile_gradient_rule(
    profile: Profile, primals: PyTree, tangents: PyTree
) -> tuple[Array, Array]:
    x = attach_quantile_gradient(profile, *primals)
    (log_cdf, log_sf, loss), (cdf_rate, sf_rate, _) = jax.jvp(
        lambda parameters: profile(parameters, x), (primals[1],), (tangents[1],)
    )
    lower = log_cdf < log_sf
    # A draw that rounded onto the edge of the support stays there.
    width, spacing = (
        jnp.nan_to_num(jnp.exp(v), posinf=0)
        for v in (jnp.where(lower, log_cdf, log_sf) + loss, loss)
    )
    return x, width * jnp.where(lower, -cdf_rate, sf_rate) + spacing * tangents[2]
