"""Each family's per-row loss in every library that has it, from the same raw outputs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxnll as jn
from experiments.speed import libraries
from experiments.speed.libraries import distrax, installed, npd, td, tfd, torch

LIBRARIES = installed({"Distrax": distrax, "TFP": tfd, "NumPyro": npd, "PyTorch": td})
# These run in NumPy, and give a value with no gradient.
VALUE_ONLY = ("statsmodels", "tweedie")
# The peers' members of these families have other parameters, so their losses differ from ours.
REPARAMETERISED = (jn.MultivariateNormal, jn.Spline)


def by_class(name, arguments, **aliases):
    """The loss in each library with a class of this name. `arguments(xp, raw)` builds it."""

    def loss(build, xp, raw, y):
        return -build(*arguments(xp, raw)).log_prob(y)

    classes = {
        lib: getattr(module, aliases.get(lib, name), None) for lib, module in LIBRARIES.items()
    }
    return {
        lib: partial(loss, build, torch if lib == "PyTorch" else jnp)
        for lib, build in classes.items()
        if build
    }


def sigmoid(xp, x):
    return torch.sigmoid(x) if xp is torch else jax.nn.sigmoid(x)


def normal_arguments(xp, r):
    return r[..., 0], xp.exp(r[..., 1] / 2)


def categorical(family):
    return {
        "Optax": optax.softmax_cross_entropy_with_integer_labels,
        "Distrax": lambda r, y: -distrax.Categorical(logits=r).log_prob(y),
        "TFP": lambda r, y: -tfd.Categorical(logits=r).log_prob(y),
        "NumPyro": lambda r, y: -npd.CategoricalLogits(r).log_prob(y),
        "PyTorch": lambda r, y: torch.nn.functional.cross_entropy(r, y, reduction="none"),
    }


def mixture(family):
    count = family.num_components

    def loss(library, xp, r, y):
        parts = library.Normal(*normal_arguments(xp, r[..., count:].reshape(*y.shape, count, 2)))
        return -library.MixtureSameFamily(
            library.Categorical(logits=r[..., :count]), parts
        ).log_prob(y)

    return {
        name: partial(loss, lib, torch if lib is td else jnp) for name, lib in LIBRARIES.items()
    }


def multivariate_normal(family):
    """The peers take a Cholesky factor, which they get from the same number of raw outputs."""
    size = family.dimension
    rows, columns = np.tril_indices(size, -1)

    def factor(r):
        diagonal = jnp.exp(r[..., size : 2 * size, None]) * jnp.eye(size)
        return r[..., :size], diagonal.at[..., rows, columns].set(r[..., 2 * size :])

    def pytorch(r, y):
        lower = torch.diag_embed(r[..., size : 2 * size].exp())
        lower[..., rows, columns] = r[..., 2 * size :]
        return -td.MultivariateNormal(r[..., :size], scale_tril=lower).log_prob(y)

    return {
        "Distrax": lambda r, y: -distrax.MultivariateNormalTri(*factor(r)).log_prob(y),
        "TFP": lambda r, y: -tfd.MultivariateNormalTriL(*factor(r)).log_prob(y),
        "NumPyro": lambda r, y: (
            -npd.MultivariateNormal(r[..., :size], scale_tril=factor(r)[1]).log_prob(y)
        ),
        "PyTorch": pytorch,
    }


def student_t(family):
    return by_class("StudentT", lambda xp, r: (xp.exp(r[..., 2]), r[..., 0], xp.exp(r[..., 1])))


def bernoulli(family):
    return {
        "Optax": lambda r, y: optax.sigmoid_binary_cross_entropy(r[..., 0], y),
        "Distrax": lambda r, y: -distrax.Bernoulli(logits=r[..., 0]).log_prob(y),
        "TFP": lambda r, y: -tfd.Bernoulli(logits=r[..., 0]).log_prob(y),
        "NumPyro": lambda r, y: -npd.BernoulliLogits(r[..., 0]).log_prob(y),
        "PyTorch": lambda r, y: torch.nn.functional.binary_cross_entropy_with_logits(
            r[..., 0], y, reduction="none"
        ),
    }


def counts(name, arguments):
    """Families that every library builds as `name(total_count, logits=...)`."""

    def loss(library, xp, r, y):
        total, logits = arguments(xp, r)
        build = getattr(library, name + "Logits" * (library is npd))
        return -build(total_count=total, logits=logits).log_prob(y)

    return {
        n: partial(loss, lib, torch if lib is td else jnp)
        for n, lib in LIBRARIES.items()
        if lib is not distrax
    }


def ordinal(family):
    def cuts(r):
        return jnp.concatenate([r[..., 1:2], jnp.exp(r[..., 2:])], -1).cumsum(-1)

    return {
        "NumPyro": lambda r, y: -npd.OrderedLogistic(r[..., 0], cuts(r)).log_prob(y),
    }


def weibull(family):
    losses = by_class("Weibull", lambda xp, r: (xp.exp(r[..., 0]), xp.exp(r[..., 1])))
    return losses | {
        "TFP": lambda r, y: -tfd.Weibull(jnp.exp(r[..., 1]), jnp.exp(r[..., 0])).log_prob(y)
    }


def hurdle_gamma(family):
    def loss(r, y):
        gamma = npd.Gamma(jnp.exp(r[..., 2]), jnp.exp(r[..., 2] - r[..., 1]))
        positive = jax.nn.softplus(r[..., 0]) - gamma.log_prob(jnp.where(y > 0, y, 1))
        return jnp.where(y > 0, positive, jax.nn.softplus(-r[..., 0]))

    return {"NumPyro": loss}


def censored_normal(family):
    def loss(r, y):
        base = tfd.Normal(*normal_arguments(jnp, r))
        return -jnp.where(
            y[..., 0] == y[..., 1], base.log_prob(y[..., 0]), base.log_survival_function(y[..., 0])
        )

    return {"TFP": loss}


def sinh_arcsinh(family):
    def loss(r, y):
        # TFP rescales by a function of the tail weight, which this undoes.
        weight = jnp.exp(r[..., 3])
        scale = jnp.exp(r[..., 1]) * jnp.sinh(np.arcsinh(2, dtype="float32") * weight) / 2
        return -tfd.SinhArcsinh(r[..., 0], scale, r[..., 2], weight).log_prob(y)

    return {"TFP": loss}


def spline(family):
    """Rational-quadratic splines of a normal, with as many bins as our raw outputs can feed."""
    bins = (family.num_outputs - 3) // 3

    def through(bend):
        def loss(r, y):
            z, log_slope = bend(r[..., 2 : 3 * bins + 3], (y - r[..., 0]) * jnp.exp(-r[..., 1]))
            return r[..., 1] - log_slope - jax.scipy.stats.norm.logpdf(z)

        return loss

    def in_distrax(parameters, z):
        return distrax.RationalQuadraticSpline(parameters, -3.0, 3.0).forward_and_log_det(z)

    def in_flowjax(parameters, z):
        import equinox
        import paramax

        blank = libraries.flowjax.RationalQuadraticSpline(knots=bins - 1, interval=3)
        arrays, rest = equinox.partition(blank, equinox.is_inexact_array)
        start, unravel = ravel_pytree(arrays)

        def one(parameters, z):
            bijection = equinox.combine(unravel(start + parameters), rest)
            return paramax.unwrap(bijection).transform_and_log_det(z)

        return jnp.vectorize(one, signature="(k),()->(),()")(parameters, z)

    return {"Distrax": through(in_distrax), "FlowJAX": through(in_flowjax)}


def tweedie(family):
    def in_statsmodels(r, y):
        law = libraries.statsmodels.Tweedie(var_power=family.power)
        return -law.loglike_obs(y, np.exp(r[..., 0]), scale=np.exp(r[..., 1]))

    def in_tweedie(r, y):
        mean, dispersion = np.exp(r[..., 0]), np.exp(r[..., 1])
        return -libraries.tweedie.tweedie.logpdf(y, p=family.power, mu=mean, phi=dispersion)

    return {"statsmodels": in_statsmodels, "tweedie": in_tweedie}


def truncated_normal(family):
    def loss(library, r, y):
        limits = {"low": float(family.low), "high": float(family.high)}
        return -library.TruncatedNormal(*normal_arguments(jnp, r), **limits).log_prob(y)

    return {"TFP": partial(loss, tfd), "NumPyro": partial(loss, npd)}


def squashed_normal(family):
    def in_distrax(r, y):
        base = distrax.Normal(*normal_arguments(jnp, r))
        return -distrax.Transformed(base, distrax.Tanh()).log_prob(y)

    def in_tfp(r, y):
        base = tfd.Normal(*normal_arguments(jnp, r))
        return -tfd.TransformedDistribution(base, libraries.tfp.bijectors.Tanh()).log_prob(y)

    def in_pytorch(r, y):
        base = td.Normal(*normal_arguments(torch, r))
        return -td.TransformedDistribution(base, td.TanhTransform()).log_prob(y)

    return {"Distrax": in_distrax, "TFP": in_tfp, "PyTorch": in_pytorch}


def pixels(family):
    count, top = family.base.num_components, float(family.high)

    def split(r):
        parts = r[..., count:].reshape(*r.shape[:-1], count, 2)
        return r[..., :count], parts[..., 0], parts[..., 1]

    def by_hand(r, y):
        """σ(b) - σ(a) = σ(b) σ(-a) (1 - e^(a - b)), which holds far into both tails."""
        (logits, loc, log_scale), y = split(r), y[..., None]
        rate = jnp.exp(-log_scale)
        below = jnp.where(y == top, 0, jax.nn.log_sigmoid((y + 0.5 - loc) * rate))
        above = jnp.where(y == 0, 0, jax.nn.log_sigmoid((loc - y + 0.5) * rate))
        width = jnp.where((y == 0) | (y == top), 0, jnp.log(-jnp.expm1(-rate)))
        return -jax.nn.logsumexp(jax.nn.log_softmax(logits) + below + above + width, -1)

    def in_tfp(r, y):
        logits, loc, log_scale = split(r)
        parts = tfd.QuantizedDistribution(tfd.Logistic(loc - 0.5, jnp.exp(log_scale)), 0.0, top)
        return -tfd.MixtureSameFamily(tfd.Categorical(logits=logits), parts).log_prob(y)

    return {"handwritten": by_hand, "TFP": in_tfp}


PEERS = {
    jn.StudentT: student_t,
    jn.Gamma: lambda _: by_class(
        "Gamma", lambda xp, r: (xp.exp(r[..., 1]), xp.exp(r[..., 1] - r[..., 0]))
    ),
    jn.Beta: lambda _: by_class(
        "Beta",
        lambda xp, r: [xp.exp(r[..., 1]) * sigmoid(xp, side * r[..., 0]) for side in (1, -1)],
    ),
    jn.VonMises: lambda _: by_class(
        "VonMises", lambda xp, r: (xp.atan2(r[..., 1], r[..., 0]), xp.exp(r[..., 2]))
    ),
    jn.NegativeBinomial: lambda _: counts(
        "NegativeBinomial", lambda xp, r: (xp.exp(r[..., 1]), r[..., 0] - r[..., 1])
    ),
    jn.Mixture: mixture,
    jn.MultivariateNormal: multivariate_normal,
    jn.Normal: lambda _: by_class("Normal", normal_arguments),
    jn.Laplace: lambda _: by_class("Laplace", lambda xp, r: (r[..., 0], xp.exp(r[..., 1]))),
    jn.Exponential: lambda _: by_class("Exponential", lambda xp, r: [xp.exp(-r[..., 0])]),
    jn.Poisson: lambda _: (
        by_class("Poisson", lambda xp, r: [xp.exp(r[..., 0])])
        | {"TFP": lambda r, y: -tfd.Poisson(log_rate=r[..., 0]).log_prob(y)}
    ),
    jn.Bernoulli: bernoulli,
    jn.Categorical: categorical,
    jn.PlackettLuce: lambda _: {"TFP": lambda r, y: -tfd.PlackettLuce(jnp.exp(r)).log_prob(y)},
    jn.LogNormal: lambda _: by_class("LogNormal", normal_arguments),
    jn.Weibull: weibull,
    jn.Binomial: lambda family: counts("Binomial", lambda xp, r: (family.trials, r[..., 0])),
    jn.Ordinal: ordinal,
    jn.Hurdle: hurdle_gamma,
    jn.ZeroInflated: lambda _: {
        "NumPyro": lambda r, y: (
            -npd.ZeroInflatedDistribution(
                npd.Poisson(jnp.exp(r[..., 1])), gate_logits=r[..., 0]
            ).log_prob(y)
        )
    },
    jn.Censored: censored_normal,
    jn.Logistic: lambda _: by_class("Logistic", lambda xp, r: (r[..., 0], xp.exp(r[..., 1]))),
    jn.SinhArcsinh: sinh_arcsinh,
    jn.Spline: spline,
    jn.Tweedie: tweedie,
    jn.Dirichlet: lambda _: by_class("Dirichlet", lambda xp, r: [xp.exp(r)]),
    jn.Truncated: truncated_normal,
    jn.Transformed: squashed_normal,
    jn.Discretized: pixels,
}


def peers_of(family):
    """The per-row loss of each installed peer that has this family."""
    return installed(PEERS[type(family)](family))
