"""What the families that are built around one other family share."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxnll.checks import broadcast_rows
from jaxnll.families.arrays import Data, HostTargets, PerRow, Raw, as_raw, join_raw
from jaxnll.families.base import Family, check_is_family
from jaxnll.families.known import BOUND, KNOWN, Known, ParameterSource
from jaxnll.families.law import Latent
from jaxnll.families.layout import Output, Unpacked, check_known_names, get_settings
from jaxnll.families.policy import Origin
from jaxnll.families.validation import Fault, KnownFault


class Packed(NamedTuple):
    """The `p` of a family that only hands its raw outputs on."""

    raw: Raw

    @property
    def like(self) -> Array:
        return jnp.zeros_like(self.raw.sum(-1))


class Wrapper[P: Unpacked](Family[P]):
    """A family around `base`, with the base's raw outputs unless it says otherwise.

    The layout and the training hooks are forwarded. Each wrapper defines its own `target`,
    `offers`, `unpack` and `loss`.
    """

    base: Family

    def __post_init__(self) -> None:
        super().__post_init__()
        check_is_family(self.base)

    def _check_scalar_base(self, example: str) -> None:
        """Refuse a base whose target is not a single value on a line."""
        if not self.base.target.is_scalar or self.base.support.circular:
            raise ValueError(
                f"{type(self).__name__} needs a base for one number per row, such as {example}, "
                f"not {self.base}. Put Censored, Independent or Product on the outside."
            )

    @property
    def outputs(self) -> tuple[Output, ...]:
        return *self.base.outputs, *(
            Output(name, name, is_known=True) for name in self._list_own_known(BOUND)
        )

    @property
    def known_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.base.known_names, *self._list_own_known(KNOWN)]))

    def _map_bases(self, change: Callable[[Family], Family]) -> Self:
        return dataclasses.replace(self, base=change(self.base))

    def _wrap_latent(self) -> Latent | None:
        """The `latent` of a wrapper that may be applied before a bijection as well as after."""
        if (inner := self.base.latent) is None:
            return None
        return inner._replace(family=dataclasses.replace(self, base=inner.family))  # type: ignore[arg-type]

    def _list_own_known(self, source: ParameterSource) -> list[str]:
        """The names of its own `KNOWN` or `BOUND` values, which follow the base's raw outputs."""
        return [name for name, value in get_settings(self).items() if value is source]

    def _split_known(self, raw: Raw) -> tuple[Raw, dict[str, PerRow]]:
        """The base's raw outputs, and this wrapper's bound values by name."""
        check_known_names(self, None)
        names, width = self._list_own_known(BOUND), self.base.num_outputs
        values = {name: raw[..., width + index] for index, name in enumerate(names)}
        return raw[..., :width] if names else raw, values

    def _attach_known(self, raw: Raw, known: Known) -> Raw:
        columns = (
            broadcast_rows(known[name], raw.shape[:-1], name)[..., None].astype(raw.dtype)
            for name in self._list_own_known(KNOWN)
        )
        return join_raw([self.base._attach_known(raw, known), *columns])

    def pack(self, /, **parameters: Data) -> Raw:
        names = self._list_own_known(BOUND)
        if missing := [name for name in names if name not in parameters]:
            raise ValueError(f"{self}.of needs {' and '.join(missing)}, and the base's parameters.")
        own_names = set(names) - {output.parameter for output in self.base.outputs}
        base_raw = self.base.pack(**{k: v for k, v in parameters.items() if k not in own_names})
        return join_raw([base_raw, *(as_raw(parameters[name])[..., None] for name in names)])

    def named(self, raw: Raw) -> dict[str, PyTree]:
        base_raw, values = self._split_known(raw)
        return self.base.named(base_raw) | values

    def known_faults(self, known: Known) -> list[KnownFault]:
        return self.base.known_faults(known)

    def ruled_out(self, start: np.ndarray, end: np.ndarray, known: Known) -> list[Fault]:
        return self.base.ruled_out(start, end, known)

    def origin(self, y: HostTargets, known: Known | None = None) -> Origin:
        return self.base.origin(y, known)

    def log_spread(self, p: P) -> PerRow | None:
        """The base's, if `p` holds the base's parameters as `inner`. Other wrappers have none."""
        inner = getattr(p, "inner", None)
        return None if inner is None else self.base.log_spread(inner)
