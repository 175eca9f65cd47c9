"""The table of families. One that joins it gets the whole contract suite."""

import jaxnll as jn

PLAIN = [
    jn.Normal(),
    jn.Laplace(),
    jn.StudentT(),
    jn.Exponential(),
    jn.Gamma(),
    jn.Beta(),
    jn.VonMises(),
    jn.Bernoulli(),
    jn.Categorical(4),
    jn.Poisson(),
    jn.NegativeBinomial(),
    jn.PlackettLuce(4),
    jn.MultivariateNormal(2),
    jn.LogNormal(),
    jn.Weibull(),
    jn.Binomial(7),
    jn.Ordinal(4),
    jn.Logistic(),
    jn.Spline(7),
    jn.SinhArcsinh(),
    jn.Tweedie(),
    jn.Dirichlet(3),
]
VARIANTS = [
    jn.Normal(scale=2.0),
    jn.Normal(link="softplus"),
    jn.StudentT(df=4.0),
    jn.Categorical(20, smoothing=0.1),
]
COMBINED = [
    jn.Mixture(jn.Normal(), 3),
    jn.Mixture(jn.StudentT(df=5.0), 2),
    jn.Mixture(jn.VonMises(), 2),
    jn.Mixture(jn.Poisson(), 2),
    jn.Mixture(jn.MultivariateNormal(2), 2),
    jn.Mixture(jn.Product(size=jn.Exponential(), kind=jn.Categorical(3)), 2),
    jn.Independent(jn.Normal(), 3),
    jn.Independent(jn.Categorical(3), (2, 3)),
    jn.Product(speed=jn.Exponential(), flags=jn.Independent(jn.Bernoulli(), 2)),
    jn.Hurdle(jn.Gamma()),
    jn.Hurdle(jn.Poisson()),
    jn.ZeroInflated(jn.NegativeBinomial()),
    jn.Censored(jn.Weibull()),
    jn.Transformed(jn.Normal(), jn.bijections.Tanh()),
    jn.Truncated(jn.Normal(), low=0.5),
    jn.Discretized(jn.Logistic(), step=0.5, high=2),
]
ALL = PLAIN + VARIANTS + COMBINED
