"""The values that a family's target can take."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass(frozen=True)
class Support:
    """An interval of the real line, or an even grid of values in one.

    Attributes:
        wording: What a target must be, as it should read in an error message.
        low: The lowest value, or -inf.
        high: The highest value, or inf.
        integer: Whether the values are the whole numbers.
        open: Whether the ends, though they can be scored, are refused as training data.
        circular: Whether values are angles in radians.
        step: The gap between neighbours on a grid, and 0 for an interval.
        anchor: The value from which the grid counts.
        hint: What an error message suggests for other targets.
    """

    wording: str
    low: float = -math.inf
    high: float = math.inf
    integer: bool = False
    open: bool = False
    circular: bool = False
    step: float = 0.0
    anchor: float = 0.0
    hint: str = ""

    def __post_init__(self) -> None:
        if self.integer:
            object.__setattr__(self, "step", 1.0)

    @property
    def discrete(self) -> bool:
        """Whether the values lie on a grid."""
        return self.step > 0

    @property
    def inner(self) -> float:
        """A valid placeholder for a target that will not be scored."""
        if self.discrete:
            near_zero = math.remainder(self.anchor, self.step)
            return min(max(self.low, near_zero), self.high - self.step)
        if self.low == -math.inf:
            return min(0.0, self.high - 1)
        return min(self.low + 1, (self.low + self.high) / 2)

    def index[Values: (Array, np.ndarray)](self, y: Values) -> Values:
        """The steps from the anchor to `y`: a whole number, if it is one but for rounding."""
        if self.integer:
            return y
        xp, steps = y.__array_namespace__(), (y - self.anchor) / self.step
        slack = 1e-3 + 3e-7 * (abs(steps) + abs(self.anchor) / self.step)
        with np.errstate(invalid="ignore"):
            return xp.where(abs(steps - xp.round(steps)) <= slack, xp.round(steps), steps)

    def value[Values: (Array, np.ndarray)](self, index: Values) -> Values:
        """The inverse of `index`."""
        return index if self.integer else self.anchor + index * self.step

    def floor[Values: (Array, np.ndarray)](self, y: Values) -> Values:
        """`y`, rounded down to the grid if there is one."""
        return self.value(y.__array_namespace__().floor(self.index(y))) if self.discrete else y

    def excludes[Values: (Array, np.ndarray)](self, y: Values, whole: bool = False) -> Values:
        """Where `y` is impossible. NaN is not: it stays NaN. `whole` skips the integer check."""
        outside = y < self.low - self.step / 2 if self.low > -math.inf else y == -math.inf
        outside |= y > self.high + self.step / 2 if self.high < math.inf else y == math.inf
        if not self.discrete or (self.integer and whole):
            return outside
        index = self.index(y)
        return outside | (y.__array_namespace__().floor(index) < index)

    def inside(self, y: Array) -> Array:
        """Draws, kept off the ends of an open interval onto which they may have rounded."""
        info = jnp.finfo(y.dtype)

        def gap(end: float) -> float:
            return max(abs(end) * float(info.epsneg), float(info.tiny))

        low = self.low + 2 * gap(self.low) if self.low > -math.inf else float(info.min)
        high = self.high - gap(self.high) if self.high < math.inf else float(info.max)
        return jnp.clip(y, low, high) if self.open else y

    def refuses(self, y: np.ndarray) -> np.ndarray:
        """Where `y` cannot be trained on."""
        on_edge = self.open & ((y == self.low) | (y == self.high))
        return self.excludes(y) | np.isnan(y) | on_edge

    def move(self, x: Array, dx: Array) -> Array:
        """Step from x along a scale that stretches this support over the whole line."""
        if self.low == -math.inf:
            return x + dx
        if self.high == math.inf:
            return self.low + (x - self.low) * jnp.exp(dx / (x - self.low))
        above, below = x - self.low, self.high - x
        logit = jnp.log(above / below) + dx / above + dx / below
        return self.low + (self.high - self.low) * jax.nn.sigmoid(logit)


def make_grid(step: float, anchor: float, low: float, high: float) -> Support:
    """The values `anchor` + k · `step` from `low` to `high`."""
    whole = step == 1 and anchor % 1 == 0
    line = Support("", integer=whole, step=step, anchor=0.0 if whole else anchor)
    first, last = line.index(np.array([low, high], float))
    low, high = line.value(np.array([np.ceil(first), np.floor(last)])).tolist()
    wording = "a whole number" if whole else f"a multiple of {step:.8g}"
    if not whole and line.index(np.zeros(())) % 1:
        wording = f"{anchor:.8g} plus {wording}"
    return replace(line, wording=wording + format_limits(low, high), low=low, high=high)


def format_limits(low: float, high: float) -> str:
    """How the finite ones of two limits read after a noun."""
    start = f" from {low:.8g}" if low > -math.inf else ""
    return start + (f" up to {high:.8g}" if high < math.inf else "")


def up_to(largest: int) -> Support:
    """The whole numbers from 0 to `largest`."""
    return Support(f"a whole number from 0 to {largest}", 0, largest, integer=True)


REAL = Support("a finite number")
ANGLE = Support("a finite angle in radians", circular=True)
NON_NEGATIVE = Support("0 or more", 0, hint="for targets of either sign use Normal or StudentT")
POSITIVE = Support(
    "above 0",
    0,
    open=True,
    hint="for exact zeros wrap the family in Hurdle, and for either sign use Normal",
)
COUNT = Support("a whole number, 0 or more", 0, integer=True, hint="for other amounts use Gamma")
UNIT = Support(
    "strictly between 0 and 1",
    0,
    1,
    open=True,
    hint="divide percentages by 100, and for exact 0s and 1s use Bernoulli, which takes "
    "proportions, or Binomial",
)
SHARES = Support(
    "a share strictly between 0 and 1",
    0,
    1,
    open=True,
    hint="merge a part that is ever 0 with another, or give the shares to Categorical as "
    "probabilities",
)
