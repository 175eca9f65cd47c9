"""A loop that stops early, and that reverse mode can differentiate all the same."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

# Whether to go on, and then anything else.
WhileState = tuple[Array, ...]


def bounded_while(
    step: Callable[[WhileState], WhileState], first: WhileState, max_steps: int
) -> WhileState:
    """Apply `step` while the state's first entry is true. It must turn false within `max_steps`.

    XLA lifts what does not change, such as a spline's knots, out of a `while_loop` but not out of
    a `cond`. So only derivatives use a `scan` whose remaining steps are skipped.
    """
    # What `step` closes over becomes an argument, as a custom derivative needs.
    traced = jax.make_jaxpr(step)(first)

    def advance(constants: list[Array], state: WhileState) -> WhileState:
        return tuple(jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, constants))(*state))

    def by_scan(constants: list[Array], first: WhileState) -> WhileState:
        def step_unfinished(state: WhileState) -> WhileState:
            return jax.tree.map(partial(jnp.where, state[0]), advance(constants, state), state)

        def step_if_needed(state: WhileState, _: None) -> tuple[WhileState, None]:
            return lax.cond(
                is_true_in_any_lane(state[0]), step_unfinished, lambda same: same, state
            ), None

        return lax.scan(step_if_needed, first, length=max_steps)[0]

    @jax.custom_jvp
    def by_while(constants: list[Array], first: WhileState) -> WhileState:
        return lax.while_loop(lambda state: state[0], partial(advance, constants), first)

    by_while.defjvp(partial(jax.jvp, by_scan))
    return by_while(traced.consts, first)


@jax.custom_batching.custom_vmap
def is_true_in_any_lane(flag: Array) -> Array:
    """One flag for all lanes of a `vmap`: with one each, a `cond` of tangents has no transpose."""
    return flag


is_true_in_any_lane.def_vmap(
    lambda _size, _batched, flags: (is_true_in_any_lane(flags.any()), False)
)
