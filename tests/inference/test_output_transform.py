"""The bounds on standardised outputs."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.inference.output_transform import OutputScaler


def test_no_component_drifts_far_above_the_data_unless_that_is_censored(generator):
    sizes = generator.gamma(2, 50, 500)

    def compute_highest_mean(family, y):
        scaler = OutputScaler(family, *family.origin(y))
        return jnp.exp(scaler.apply(jnp.full((1, 6), 20.0))[0, [2, 4]])

    mixed = jn.Mixture(jn.Gamma(), 2)
    assert_allclose(compute_highest_mean(mixed, sizes), 2 * sizes.max(), rtol=0.01)
    censored = np.c_[sizes, np.full(500, np.inf)]
    assert (compute_highest_mean(jn.Censored(mixed), censored) > 100 * sizes.max()).all()
