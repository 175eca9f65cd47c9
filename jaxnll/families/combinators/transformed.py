"""Targets that are a monotone function of another family's."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnll.checks import append_axes
from jaxnll.families import expectation, numerical, parameters
from jaxnll.families.arrays import Data, PerRow, Raw, is_concrete
from jaxnll.families.base import Mix
from jaxnll.families.bijections import AFFINE_PREFIX, Affine, Bijection
from jaxnll.families.combinators.wrapper import Wrapper
from jaxnll.families.crps import compute_crps
from jaxnll.families.distribution import Distribution
from jaxnll.families.estimates import draw_factors
from jaxnll.families.known import BOUND, KNOWN, Known, ParameterSource
from jaxnll.families.law import Latent, Offers
from jaxnll.families.layout import Output, Unpacked, check_known_names
from jaxnll.families.policy import Origin
from jaxnll.families.support import Support, format_limits, make_grid
from jaxnll.families.target import Target
from jaxnll.families.validation import Fault, KnownFault
from jaxnll.special.elementary import get_epsilon
from jaxnll.special.roots import QuantileBracket

_CONSTRAINTS = {"affine_shift": parameters.REAL, "affine_scale": parameters.POSITIVE}


class RowAffine(NamedTuple):
    """An `Affine` with each row's shift and scale. Arguments may have further leading axes."""

    shift: PerRow
    scale: PerRow

    def forward(self, x: Array) -> Array:
        shift, scale = (jnp.broadcast_to(value, x.shape) for value in self)
        # An infinite x must not reach the derivative by the scale.
        finite_part = scale * jnp.where(jnp.isinf(x), 0, x)
        return shift + jnp.where(jnp.isinf(x), lax.stop_gradient(scale * x), finite_part)

    def inverse(self, y: Array) -> Array:
        return (y - jnp.broadcast_to(self.shift, y.shape)) / jnp.broadcast_to(self.scale, y.shape)

    def log_jacobian(self, x: Array) -> Array:
        return jnp.broadcast_to(jnp.log(jnp.abs(self.scale)), x.shape)


class TransformedParameters(NamedTuple):
    """The base's `p`, and each row's bijection if that differs by row."""

    inner: Unpacked
    row_affine: RowAffine | None

    @property
    def like(self) -> PerRow:
        return self.inner.like


class Transformed(Wrapper[TransformedParameters]):
    """y = bijection(x) for a target x of `base`: the base's loss at x, plus log |dy/dx|.

    Raw outputs are the base's. `Transformed(Normal(), bijections.Tanh())` is a squashed policy;
    its `sample_and_log_prob` stays exact where the tanh has rounded to ±1.

    Attributes:
        base: A family for one number per row.
        bijection: The map from x to y. `Affine(KNOWN, KNOWN)` takes each row's shift and scale from
            `known={"affine_shift": ..., "affine_scale": ...}`.

    >>> import jaxnll as jn
    >>> sizes = jn.Transformed(jn.Normal(), jn.bijections.Exp())
    >>> round(float(sizes.of(loc=0.0, scale=1.0).mean()), 4)
    1.6487
    """

    bijection: Bijection

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_scalar_base("Normal()")
        if not isinstance(self.bijection, Bijection):
            raise TypeError(
                "bijection must be an instance such as jaxnll.bijections.Exp(), with its brackets, "
                f"not {self.bijection!r}."
            )
        if self.base.support.discrete and self._is_per_row:
            raise ValueError(
                f"base={self.base} is discrete, and {self.bijection} would move its values off "
                "their grid. Scale a count with `offset`, the log of each row's scale."
            )
        if self.base.support.discrete and not self._is_affine:
            raise ValueError(
                f"Only Affine keeps the values of {self.base} on an even grid, but bijection="
                f"{self.bijection}. To round a transformed number, put Discretized on the outside."
            )
        if self._is_per_row and np.isnan(self._map_constants(*self.base.target.atoms)).any():
            raise ValueError(
                f"base={self.base} has a probability at {self.base.target.atoms}, which "
                f"{self.bijection} would move by row. Fix the shift, or put Hurdle outside."
            )

    @property
    def _is_affine(self) -> bool:
        return isinstance(self.bijection, Affine)

    @property
    def _affine_settings(self) -> dict[str, parameters.Setting]:
        """An `Affine`'s shift and scale, by their names in `known`."""
        settings = vars(self.bijection) if self._is_affine else {}
        return {AFFINE_PREFIX + name: value for name, value in settings.items()}

    @property
    def _is_per_row(self) -> bool:
        return any(isinstance(value, ParameterSource) for value in self._affine_settings.values())

    def _list_own_known(self, source: ParameterSource) -> list[str]:
        return [name for name, value in self._affine_settings.items() if value is source]

    @cached_property
    def bound(self) -> Self:
        if not self._list_own_known(KNOWN):
            return super().bound
        settings = (BOUND if value is KNOWN else value for value in self._affine_settings.values())
        return dataclasses.replace(self, base=self.base.bound, bijection=Affine(*settings))

    def _map_constants(self, *values: float) -> list[float]:
        """Where values of the base go in every row, or NaN where that differs by row."""
        if not self._is_per_row:
            return _evaluate_on_host(self.bijection.forward, np.array(values)).tolist()
        shift, scale = (
            value if isinstance(value, int | float) else math.nan
            for value in self._affine_settings.values()
        )
        sign = -1 if scale < 0 else 1
        return [sign * x if math.isinf(x) else shift + (scale * x if x else 0) for x in values]

    @cached_property
    def _image(self) -> tuple[float, float]:
        """Where the two ends of the base's support go. One that differs by row has no bound."""
        support = self.base.support
        start, end = self._map_constants(support.low, support.high)
        if self._is_per_row:
            limits = self._map_constants(-math.inf, math.inf)
            start, end = np.where(np.isnan([start, end]), limits, [start, end]).tolist()
        if not (start < end or end < start):
            raise ValueError(
                f"{self.bijection} takes the ends of {self.base}, {support.low} and {support.high},"
                f" to {start} and {end}. It must be monotone between them, with its limits there."
            )
        return start, end

    @property
    def _is_increasing(self) -> bool:
        return self._image[0] < self._image[1]

    @cached_property
    def target(self) -> Target:
        support, (low, high) = self.base.support, sorted(self._image)
        anchor, *atoms = self._map_constants(support.anchor, *self.base.target.atoms)
        if support.discrete:
            step = support.step * abs(vars(self.bijection)["scale"])
            return Target("count", make_grid(step, anchor, low, high))
        pairs = zip((support.low, support.high), self._image, strict=True)
        is_open = any((support.open or math.isinf(x)) and math.isfinite(y) for x, y in pairs)
        wording = f"a finite number{format_limits(low, high)}"
        wording += ", and not at a limit" if is_open else ""
        is_open |= support.open
        return Target("number", Support(wording, low, high, open=is_open), atoms=tuple(atoms))

    @property
    def outputs(self) -> tuple[Output, ...]:
        if self._is_affine:
            return super().outputs
        # Under a nonlinear map, a shift of the base is treated as a factor on the target.
        return tuple(o._replace(location="log") if o.location else o for o in self.base.outputs)

    @property
    def offers(self) -> Offers:
        offers = self.base.offers - {"decide"}
        if self.latent is None:
            offers -= {"kl"}
        if self._is_affine:
            return offers
        by_quadrature: Offers = frozenset({"mean", "variance", "mode", "entropy"})
        return offers | by_quadrature if "cdf" in offers else offers - by_quadrature

    @property
    def latent(self) -> Latent | None:
        if self.base.target.has_atom or self._is_per_row:
            return None
        return Latent(self.base, self.bijection)

    def _make_row_affine(self, values: dict[str, Array], like: Array) -> RowAffine:
        settings: dict[str, Any] = self._affine_settings | values
        return RowAffine(*(like + value for value in settings.values()))

    def unpack(self, raw: Raw) -> TransformedParameters:
        base_raw, values = self._split_known(raw)
        inner = self.base.unpack(base_raw)
        if "affine_scale" in values:
            # Under `jit` no check runs, and a negative scale would swap the tails.
            scale = values["affine_scale"]
            values["affine_scale"] = jnp.where(scale > 0, scale, jnp.nan)
        row_affine = self._make_row_affine(values, inner.like) if values else None
        return TransformedParameters(inner, row_affine)

    def pack(self, /, **parameters: Data) -> Raw:
        for name in self._list_own_known(BOUND):
            if name in parameters and is_concrete(parameters[name]):
                _CONSTRAINTS[name].check(parameters[name], name)
        return super().pack(**parameters)

    def known_faults(self, known: Known) -> list[KnownFault]:
        return super().known_faults(known) + [
            KnownFault(name, known[name], ~np.asarray(rule.allows(known[name])), rule.wording)
            for name, rule in _CONSTRAINTS.items()
            if name in self._list_own_known(KNOWN)
        ]

    def _invert_on_host(self, y: np.ndarray, known: Known) -> np.ndarray:
        def invert(y: Array) -> Array:
            values = {
                name: append_axes(jnp.asarray(known[name], y.dtype), y.ndim)
                for name in self._list_own_known(KNOWN)
            }
            like = jnp.zeros_like(y)
            return self._inverse(self._make_row_affine(values, like) if values else None, y)

        return _evaluate_on_host(invert, y)

    def ruled_out(self, start: np.ndarray, end: np.ndarray, known: Known) -> list[Fault]:
        if not self.known_names:
            return []
        start, end = np.sort([self._invert_on_host(y, known) for y in (start, end)], 0)
        faults, support = self.base.ruled_out(start, end, known), self.base.support
        if not self._is_per_row:
            return faults
        is_outside = (end < support.low) | (start > support.high)
        is_outside |= (start == end) & support.refuses(start)
        wording = f"the row's shift plus its scale times a value that is {support.wording}"
        return [Fault(is_outside, wording), *faults]

    def origin(self, y: np.ndarray, known: Known | None = None) -> Origin:
        if self._is_per_row and not known:
            check_known_names(self, known)
        x = self._invert_on_host(y, known or {})
        return self.base.origin(np.where(np.isinf(x), np.nan, x), known)

    def pool(self, log_weights: Array, raw: Raw, mix: Mix) -> Distribution:
        if self._is_per_row:
            # The members may have different shifts and scales.
            return mix(self, log_weights, raw)
        pooled = self.base.pool(log_weights, raw, mix)
        return Distribution(Transformed(pooled.family, self.bijection), pooled.raw)

    def _forward(self, row_affine: RowAffine | None, x: Array) -> Array:
        y = (row_affine or self.bijection).forward(x)
        for base_atom, atom in zip(self.base.target.atoms, self.target.atoms, strict=True):
            y = jnp.where(x == base_atom, atom, y)
        return self.support.floor(y)

    def _inverse(self, row_affine: RowAffine | None, y: Array) -> Array:
        """The base's value for any y. The ends, atoms and grid points come out exactly."""
        support, base_support = self.support, self.base.support
        if support.discrete:
            x, is_on_grid = self.bijection.inverse(y), support.index(y) % 1 == 0
            return jnp.where(is_on_grid, base_support.value(jnp.round(base_support.index(x))), x)
        before, after = y <= support.low, y >= support.high
        x = (row_affine or self.bijection).inverse(jnp.where(before | after, support.inner, y))
        first, last = self._order(base_support.low, base_support.high)
        x = jnp.where(before, first, jnp.where(after, last, x))
        for base_atom, atom in zip(self.base.target.atoms, self.target.atoms, strict=True):
            x = jnp.where(y == atom, base_atom, x)
        return x

    def _order[T](self, first: T, second: T) -> tuple[T, T]:
        """The pair, swapped if the bijection decreases."""
        return (first, second) if self._is_increasing else (second, first)

    def _threshold(self, p: TransformedParameters, y: PerRow) -> PerRow:
        """The x at which the base's two tails are those of y, in one order or the other."""
        x = self._inverse(p.row_affine, y)
        if not self._is_increasing:
            x = self.base.target.before(x)
        # Below the support, even an atom at its end is not yet counted.
        below = y < self.support.low - self.support.step / 2
        return jnp.where(below, -jnp.inf if self._is_increasing else jnp.inf, x)

    def _log_jacobian(self, p: TransformedParameters, x: PerRow) -> PerRow:
        """What the bijection adds to the loss: nothing where that is a probability."""
        if self.support.discrete:
            return jnp.zeros_like(x)
        unchanged = jnp.isinf(x)
        for atom in self.base.target.atoms:
            unchanged |= x == atom
        safe = jnp.where(unchanged, self.base.support.inner, x)
        return jnp.where(unchanged, 0, (p.row_affine or self.bijection).log_jacobian(safe))

    def _get_scale(self, p: TransformedParameters) -> PerRow | float:
        """|dy/dx| of an `Affine`."""
        return abs(p.row_affine.scale if p.row_affine else vars(self.bijection)["scale"])

    def loss(self, p: TransformedParameters, y: PerRow) -> PerRow:
        x = self._inverse(p.row_affine, y)
        return self.base.guarded_loss(p.inner, x) + self._log_jacobian(p, x)

    def ends(self, p: TransformedParameters) -> tuple[PerRow, PerRow]:
        return self._order(
            *(self._forward(p.row_affine, p.like + x) for x in self.base.ends(p.inner))
        )

    def log_tails(self, p: TransformedParameters, y: PerRow) -> tuple[PerRow, PerRow]:
        return self._order(*numerical.compute_log_tails(self.base, p.inner, self._threshold(p, y)))

    def log_mass(self, p: TransformedParameters, low: PerRow, high: PerRow) -> PerRow:
        start, end = self._order(self._threshold(p, low), self._threshold(p, high))
        # The two ends round separately. Simpson's rule for dx/dy keeps a short width's digits.
        middle = self._inverse(p.row_affine, low / 2 + high / 2)
        first, second, third = (jnp.exp(-self._log_jacobian(p, x)) for x in (start, middle, end))
        width = (high - low) * (first + 4 * second + third) / 6
        return numerical.compute_log_mass_of_width(self.base, p.inner, start, end, width)

    def quantile_of(self, p: TransformedParameters, q: PerRow) -> PerRow:
        if self._is_increasing:
            return self._forward(p.row_affine, self.base.quantile_of(p.inner, q))
        # 1 - q would lose the digits of a small level.
        return super().quantile_of(p, q)

    def quantile_search(self, p: TransformedParameters, q: PerRow) -> QuantileBracket:
        if self._is_increasing:
            bracket = numerical.bracket_quantile(self.base, p.inner, q)
            return QuantileBracket(*(self._forward(p.row_affine, p.like + x) for x in bracket))
        level = jnp.minimum(1 - q, 1 - get_epsilon(q))
        guess = numerical.bracket_quantile(self.base, p.inner, level).guess
        return QuantileBracket(self._forward(p.row_affine, guess), *self.ends(p))

    def landmarks(self, p: TransformedParameters) -> Array:
        marks = self.support.inside(self._forward(p.row_affine, self.base.landmarks(p.inner)))
        return marks if self._is_increasing else marks[::-1]

    def _transform_draw(self, p: TransformedParameters, x: Array) -> PerRow:
        x, support = x.astype(p.like.dtype), self.base.support
        if p.row_affine and support.open:
            # Keep a draw from rounding onto an end of its row's support.
            magnitude = jnp.abs(p.row_affine.shift / p.row_affine.scale) + jnp.abs(x)
            margin = lax.stop_gradient(2 * get_epsilon(x) * magnitude)
            x = jnp.clip(x, support.low + margin, support.high - margin)
        return self.support.inside(self._forward(p.row_affine, x))

    def draw(self, p: TransformedParameters, key: Array) -> PerRow:
        return self._transform_draw(p, self.base.draw(p.inner, key))

    def draw_scored(self, raw: Raw, key: Array) -> tuple[PerRow, PerRow]:
        if not self._is_per_row:
            return super().draw_scored(raw, key)
        p, (x, loss) = self.unpack(raw), self.base.draw_scored(self._split_known(raw)[0], key)
        return self._transform_draw(p, x), loss + self._log_jacobian(p, x)

    def draw_with_choices(self, raw: Raw, key: Array) -> tuple[PerRow, PerRow, PerRow]:
        if not self._is_per_row:
            return super().draw_with_choices(raw, key)
        p, base_raw = self.unpack(raw), self._split_known(raw)[0]
        x, loss, choice_loss = draw_factors(self.base, base_raw, key)
        return self._transform_draw(p, x), loss + self._log_jacobian(p, x), choice_loss

    @property
    def has_crps_formula(self) -> bool:
        return self._is_affine and self.base.has_crps_formula

    def crps_of(self, p: TransformedParameters, y: PerRow) -> PerRow:
        if not self._is_affine:
            return super().crps_of(p, y)
        return self._get_scale(p) * compute_crps(self.base, p.inner, self._inverse(p.row_affine, y))

    def mean_of(self, p: TransformedParameters) -> PerRow:
        if not self._is_affine:
            return expectation.compute_expectation(self.base, p.inner, self.bijection.weighted)
        return (p.row_affine or self.bijection).forward(self.base.mean_of(p.inner))

    def variance_of(self, p: TransformedParameters) -> PerRow:
        if not self._is_affine:
            return expectation.compute_variance(self.base, p.inner, self.bijection.weighted)
        return self._get_scale(p) ** 2 * self.base.variance_of(p.inner)

    def mode_of(self, p: TransformedParameters) -> PerRow:
        if not self._is_affine:
            x = expectation.find_mode(self.base, p.inner, partial(self._log_jacobian, p))
            return self._forward(None, x)
        return self._forward(p.row_affine, self.base.mode_of(p.inner).astype(p.like.dtype))

    def local_kl_of(self, raw: Raw, step: Raw) -> PerRow | None:
        return self.base.local_kl_of(self._split_known(raw)[0], self._split_known(step)[0])

    def entropy_of(self, p: TransformedParameters) -> PerRow:
        if self._is_affine and not self.target.atoms:
            return self.base.entropy_of(p.inner) + self._log_jacobian(p, p.like)

        def weigh_log_jacobian(x: PerRow, log_weight: PerRow) -> PerRow:
            return expectation.apply_log_weight(self._log_jacobian(p, x), log_weight)

        gain = expectation.compute_expectation(self.base, p.inner, weigh_log_jacobian)
        if "entropy" in self.base.offers:
            return self.base.entropy_of(p.inner) + gain
        return expectation.compute_entropy(self.base, p.inner) + gain


def _evaluate_on_host(function: Callable[[Array], Array], values: np.ndarray) -> np.ndarray:
    """A bijection's values now and in float64, even while a program is being traced."""
    try:
        # A TPU only emulates float64.
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        # JAX_PLATFORMS excludes the CPU back end.
        device = None
    with jax.ensure_compile_time_eval(), jax.enable_x64(), jax.default_device(device):
        return np.asarray(function(jnp.asarray(values, float)))
