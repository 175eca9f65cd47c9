"""Checks on shapes and settings. They run while tracing, and cost nothing per step."""

import difflib
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import reduce
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Shape = tuple[int, ...]
# Plain values by name, as a JSON or TOML document holds them.
type Json = dict[str, Any]
# A call's arguments by name.
type Keywords = dict[str, Any]


def check_shape(shape: Shape, expected: Shape, message: str) -> None:
    import chex  # Importing it takes a fifth as long as importing JAX, so wait for the first use.

    try:
        chex.assert_shape(jax.ShapeDtypeStruct(shape, jnp.float32), expected)
    except AssertionError:
        raise ValueError(f"{message}.") from None


def append_axes[Values: (Array, np.ndarray)](values: Values, rank: int) -> Values:
    """`values` with axes of length 1 appended, so that they broadcast along the leading axes."""
    return values[..., *(None,) * (rank - values.ndim)] if values.ndim < rank else values


def check_row_shape(given: Shape, batch: Shape, name: str) -> None:
    """Raise a `ValueError` unless `given` broadcasts to the leading axes of `batch`."""
    check_shape(
        given,
        tuple(1 if length == 1 else full for length, full in zip(given, batch, strict=False)),
        f"`{name}` has shape {given}, but the batch has shape {batch}. Give one value per row, or "
        "per entry of the batch's first axes; an axis of length 1 is repeated",
    )


def broadcast_rows(values: ArrayLike, batch: Shape, name: str, value_shape: Shape = ()) -> Array:
    """Broadcast `values`, each of `value_shape`, from the batch's leading axes to all of them."""
    values = jnp.asarray(values)
    given = values.shape[: values.ndim - len(value_shape)]
    check_row_shape(given, batch, name)
    return jnp.broadcast_to(
        jnp.expand_dims(values, range(len(given), len(batch))), batch + value_shape
    )


def broadcast_mask(where: ArrayLike, batch: Shape) -> Array:
    return broadcast_rows(where, batch, "where").astype(bool)


def compute_row_mask(where: ArrayLike | dict, batch: Shape) -> Array:
    """The rows in which a mask, given per row, per output or per part, keeps anything."""
    if isinstance(where, dict):
        return reduce(jnp.logical_or, (compute_row_mask(mask, batch) for mask in where.values()))
    mask = jnp.asarray(where).astype(bool)
    return broadcast_mask(mask.any(range(len(batch), mask.ndim)), batch)


def check_count(value: object, minimum: int, name: str, hint: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"{name} must be a whole number of at least {minimum}, not {value!r}. {hint}".strip()
        )


def check_number(value: object, name: str, hint: str = "") -> float:
    """`value` as a plain Python number, if it is a finite one."""
    number = value.item() if isinstance(value, np.ndarray | Array) and not value.ndim else value
    if isinstance(number, bool) or not isinstance(number, Real) or not math.isfinite(number):
        raise ValueError(f"{name} must be one finite number, not {value!r}. {hint}".strip())
    return int(number) if isinstance(number, Integral) else float(number)


def use_float32_matmul() -> AbstractContextManager[None]:
    """Keep a GPU or TPU from rounding matrix products, unless JAX's own setting allows it."""
    chosen = jax.config.jax_default_matmul_precision
    return jax.default_matmul_precision(chosen or "float32")


def format_unknown_name(kind: str, name: object, valid: Iterable[str]) -> str:
    """A message for a name that is not among `valid`."""
    return f"Unknown {kind} {name!r}. {format_alternatives(name, valid, 'Choose from')}"


def format_alternatives(name: object, valid: Iterable[str], lead: str) -> str:
    """The valid name that is nearest to `name`, and then all of them."""
    choices = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    hint = f"Did you mean {choices[nearest[0]]!r}? " if nearest else ""
    listed = ", ".join(list(choices.values())[:30]) + (", ..." if len(choices) > 30 else "")
    return f"{hint}{lead}: {listed or 'none'}."
