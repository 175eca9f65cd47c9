"""cdf, quantile, CRPS and sampling on 100,000 rows, each with its own parameters."""

from functools import partial

import jax
import numpy as np
from scipy import special, stats

import jaxnll as jn
from experiments.speed.libraries import scoringrules as sr
from experiments.speed.libraries import tfd
from experiments.speed.timing import jitted, race, versus

ROWS = 100_000


def cases():
    """Ours; SciPy's and TFP's distributions; and the CRPS of scoringrules."""
    generator = np.random.default_rng(0)
    loc, a, b = generator.normal(size=ROWS), *np.exp(generator.normal(1.2, 0.7, (2, ROWS)))
    loc, a, b = (array.astype("float32") for array in (loc, a, b))
    yield (
        jn.Normal().of(loc=loc, scale=a),
        stats.norm(loc, a),
        tfd and tfd.Normal(loc, a),
        lambda y: sr.crps_normal(y, loc, a),
    )
    yield (
        jn.Laplace().of(loc=loc, scale=a),
        stats.laplace(loc, a),
        tfd and tfd.Laplace(loc, a),
        lambda y: sr.crps_laplace(y, loc, a),
    )
    df = b + 1.5
    yield (
        jn.StudentT().of(loc=loc, scale=a, df=df),
        stats.t(df, loc, a),
        tfd and tfd.StudentT(df, loc, a),
        lambda y: sr.crps_t(y, df, loc, a),
    )
    yield (
        jn.Exponential().of(mean=1 / a),
        stats.expon(0, 1 / a),
        tfd and tfd.Exponential(a),
        lambda y: sr.crps_exponential(y, a),
    )
    yield (
        jn.Gamma().of(mean=a / b, concentration=a),
        stats.gamma(a, 0, 1 / b),
        tfd and tfd.Gamma(a, b),
        lambda y: sr.crps_gamma(y, a, b),
    )
    yield (
        jn.Beta().of(mean=a / (a + b), concentration=a + b),
        stats.beta(a, b),
        tfd and tfd.Beta(a, b),
        lambda y: sr.crps_beta(y, a, b),
    )
    yield (
        jn.VonMises().of(loc=0.0, concentration=a),
        stats.vonmises(a),
        tfd and tfd.VonMises(0.0, a),
        None,
    )
    yield (
        jn.Poisson().of(mean=a * b),
        stats.poisson(a * b),
        tfd and tfd.Poisson(a * b),
        lambda y: sr.crps_poisson(y, a * b),
    )
    success = special.expit(loc)
    yield (
        jn.NegativeBinomial().of(mean=a * np.exp(-loc), concentration=a),
        stats.nbinom(a, success),
        tfd and tfd.NegativeBinomial(a, logits=-loc),
        lambda y: sr.crps_negbinom(y, a, success),
    )
    locs, scales = np.c_[loc, -loc, a], np.c_[a, b, b]
    yield (
        jn.Mixture(jn.Normal(), 3).of(
            weights=np.full(3, 1 / 3), components={"loc": locs, "scale": scales}
        ),
        None,
        tfd and tfd.MixtureSameFamily(tfd.Categorical(logits=0 * locs), tfd.Normal(locs, scales)),
        lambda y: sr.crps_mixnorm(y, locs, scales),
    )


def predictions(options):
    key, generator = jax.random.key(0), np.random.default_rng(0)
    levels = generator.uniform(0.001, 0.999, ROWS).astype("float32")
    for dist, in_scipy, in_tfp, crps in cases():
        if options.only not in repr(dist.family):
            continue
        y = np.asarray(dist.sample(key))
        methods = {
            "cdf": ("cdf", y),
            "quantile": ("ppf", levels),
            "sample": ("rvs", key),
            "crps": (None, y),
        }
        for method, (scipy_name, argument) in methods.items():
            calls = {}
            if method == "crps" and crps and sr:
                calls["scoringrules"] = partial(crps, y)
            # SciPy finds von Mises quantiles one at a time, which would take minutes.
            if scipy_name and in_scipy and (method, dist.family) != ("quantile", jn.VonMises()):
                given = {"size": ROWS, "random_state": generator} if method == "sample" else {}
                calls["SciPy"] = partial(
                    getattr(in_scipy, scipy_name), *([] if given else [argument]), **given
                )
            if method != "crps" and tfd:
                call = jitted(partial(in_tfp_call, method), in_tfp, argument)
                try:
                    call()
                    calls["TFP"] = call
                except NotImplementedError:
                    pass
            if calls:
                calls["jaxnll"] = jitted(getattr(jn.Distribution, method), dist, argument)
                yield versus(f"{dist.family}.{method}", ROWS, race(calls, rounds=3))


def in_tfp_call(method, dist, argument):
    return dist.sample(seed=argument) if method == "sample" else getattr(dist, method)(argument)
