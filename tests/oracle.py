"""Textbook densities in 120-digit arithmetic: raw outputs and a target to the exact NLL."""

import mpmath as mp

import jaxnll as jn

mp.mp.dps = 120
exp, gamma = mp.exp, mp.gamma


def sigmoid(x):
    return 1 / (1 + exp(-x))


def softmax(logits):
    total = mp.fsum(map(exp, logits))
    return [exp(logit) / total for logit in logits]


def normal(loc, log_variance, y):
    return mp.npdf(y, loc, exp(log_variance / 2))


def logistic(loc, log_scale, y):
    z = (y - loc) / exp(log_scale)
    return sigmoid(z) * sigmoid(-z) / exp(log_scale)


def student_t(loc, log_scale, log_df, y):
    df, z = exp(log_df), (y - loc) / exp(log_scale)
    return (1 + z**2 / df) ** (-(df + 1) / 2) / (
        mp.sqrt(df) * mp.beta(0.5, df / 2) * exp(log_scale)
    )


def sinh_arcsinh(loc, log_scale, skewness, log_weight, y):
    z = (y - loc) / exp(log_scale)
    t = mp.asinh(z) / exp(log_weight) - skewness
    return mp.npdf(mp.sinh(t)) * mp.cosh(t) / mp.sqrt(1 + z**2) / exp(log_scale + log_weight)


def spline_shape(logs):
    """Four widths and three heights, with knots at -2.5, 0 and 2.5 before they are stretched."""
    widths = [exp(log) * width for log, width in zip(logs[:4], (0.5, 2.5, 2.5, 0.5), strict=True)]
    return widths, [exp(log - z**2 / 2) for log, z in zip(logs[4:7], (-2.5, 0, 2.5), strict=True)]


def spline(loc, log_scale, *values):
    (left, first, second, right), (a, b, c) = spline_shape(values)
    z = (values[7] - loc) / exp(log_scale)
    if z < -first:
        height = a * exp((z + first) / left)
    elif z < 0:
        height = (-z / first / mp.sqrt(a) + (1 + z / first) / mp.sqrt(b)) ** -2
    elif z < second:
        height = ((1 - z / second) / mp.sqrt(b) + z / second / mp.sqrt(c)) ** -2
    else:
        height = c * exp((second - z) / right)
    total = a * left + first * mp.sqrt(a * b) + second * mp.sqrt(b * c) + c * right
    return height / total / exp(log_scale)


def spline_mass(*values):
    """The cdf, from the integral of each piece's density."""
    loc, log_scale, widths, (a, b, c) = *values[:2], *spline_shape(values[2:9])
    left, first, second, right = widths

    def rational(width, start, end, fraction):
        fraction = min(max(fraction, 0), 1)
        root = (1 - fraction) / mp.sqrt(start) + fraction / mp.sqrt(end)
        return width * fraction * mp.sqrt(start) / root

    def below(z):
        tails = a * left * exp(min(z + first, 0) / left)
        tails -= c * right * mp.expm1(min(second - z, 0) / right)
        return tails + rational(first, a, b, 1 + z / first) + rational(second, b, c, z / second)

    low, high = ((end - loc) / exp(log_scale) for end in values[9:])
    return (below(high) - below(low)) / below(mp.inf)


def gamma_density(log_mean, log_shape, y):
    shape, rate = exp(log_shape), exp(log_shape - log_mean)
    return rate * (rate * y) ** (shape - 1) * exp(-rate * y) / gamma(shape)


def tweedie(log_mean, log_dispersion, logit, y):
    rest, shape = sigmoid(-logit), exp(-logit)
    log_rate = rest * log_mean - log_dispersion - mp.log(rest)
    if y == 0:
        return poisson(log_rate, 0)
    peak = float(y**rest / exp(log_dispersion) / rest)
    reach = (100 * peak * float(1 - rest)) ** 0.5 + 30 * float(1 - rest) + 2
    return mp.fsum(
        poisson(log_rate, j) * gamma_density(log_mean - log_rate + mp.log(j), mp.log(j * shape), y)
        for j in range(max(int(peak - reach), 1), int(peak + reach) + 1)
    )


def beta(logit, log_total, y):
    a, b = exp(log_total) * sigmoid(logit), exp(log_total) * sigmoid(-logit)
    return y ** (a - 1) * (1 - y) ** (b - 1) / mp.beta(a, b)


def dirichlet(*values):
    shapes, shares = [exp(log) for log in values[:3]], values[3:]
    terms = (
        (y / mp.fsum(shares)) ** (a - 1) / gamma(a) for a, y in zip(shapes, shares, strict=True)
    )
    return gamma(mp.fsum(shapes)) * mp.fprod(terms)


def von_mises(a, b, log_kappa, y):
    kappa = exp(log_kappa)
    along = (a * mp.cos(y) + b * mp.sin(y)) / mp.hypot(a, b)
    return exp(kappa * along) / (2 * mp.pi * mp.besseli(0, kappa))


def poisson(log_mean, y):
    return exp(y * log_mean - exp(log_mean)) / mp.factorial(y)


def negative_binomial(log_mean, log_size, y):
    size, logit = exp(log_size), log_mean - log_size
    return mp.binomial(y + size - 1, y) * sigmoid(logit) ** y * sigmoid(-logit) ** size


def weibull(log_scale, log_shape, y):
    hazard = (y / exp(log_scale)) ** exp(log_shape)
    return exp(log_shape) * hazard / y * exp(-hazard)


def ordinal(loc, first, log_gap, y):
    cuts = [-mp.inf, first, first + exp(log_gap), mp.inf]
    return sigmoid(cuts[int(y) + 1] - loc) - sigmoid(cuts[int(y)] - loc)


def ranking(*values):
    scores, left, probability = values[:3], [0, 1, 2], 1
    for item in (int(item) for item in values[3:] if item >= 0):
        probability *= softmax([scores[i] for i in left])[left.index(item)]
        left.remove(item)
    return probability


def two_normals(first, second, loc_a, variance_a, loc_b, variance_b, y):
    a, b = softmax([first, second])
    return a * normal(loc_a, variance_a, y) + b * normal(loc_b, variance_b, y)


def bivariate(loc_a, loc_b, scale_a, scale_b, weight, a, b):
    return normal(loc_a, 2 * scale_a, a) * normal(loc_b + weight * (a - loc_a), 2 * scale_b, b)


def hurdle_poisson(logit, log_mean, y):
    other = sigmoid(-logit) * poisson(log_mean, y) / -mp.expm1(-exp(log_mean))
    return other if y else sigmoid(logit)


def censored(density, mass):
    return lambda *v: density(*v[:-1]) if v[-2] == v[-1] else mass(*v)


def normal_mass(loc, log_variance, low, high):
    low, high = ((end - loc) / exp(log_variance / 2) for end in (low, high))
    return mp.ncdf(-low) - mp.ncdf(-high) if low > 0 else mp.ncdf(high) - mp.ncdf(low)


def gamma_mass(log_mean, log_shape, low, high):
    rate = exp(log_shape - log_mean)
    return mp.gammainc(exp(log_shape), max(low, 0) * rate, high * rate, regularized=True)


def student_t_mass(loc, log_scale, log_df, low, high):
    def above(y):
        df, z = exp(log_df), (y - loc) / exp(log_scale)
        tail = mp.betainc(df / 2, 0.5, 0, df / (df + z**2), regularized=True) / 2
        return tail if z > 0 else 1 - tail

    return above(low) - above(high)


def weibull_mass(log_scale, log_shape, low, high):
    first, last = ((max(y, 0) / exp(log_scale)) ** exp(log_shape) for y in (low, high))
    return exp(-first) * (1 if high == mp.inf else -mp.expm1(first - last))


def poisson_mass(log_mean, low, high):
    return mp.fsum(
        poisson(log_mean, k) for k in range(int(max(low, 0)), int(min(high, low + 400)) + 1)
    )


DENSITIES = {
    jn.Normal(): normal,
    jn.Laplace(): lambda loc, log_b, y: exp(-abs(y - loc) / exp(log_b) - log_b) / 2,
    jn.Logistic(): logistic,
    jn.StudentT(): student_t,
    jn.SinhArcsinh(): sinh_arcsinh,
    jn.Spline(4): spline,
    jn.Exponential(): lambda log_mean, y: gamma_density(log_mean, 0, y),
    jn.Gamma(): gamma_density,
    jn.Tweedie(): tweedie,
    jn.Beta(): beta,
    jn.Dirichlet(3): dirichlet,
    jn.VonMises(): von_mises,
    jn.Bernoulli(): lambda logit, y: sigmoid(logit) ** y * sigmoid(-logit) ** (1 - y),
    jn.Categorical(3): lambda *values: softmax(values[:3])[int(values[3])],
    jn.Poisson(): poisson,
    jn.NegativeBinomial(): negative_binomial,
    jn.PlackettLuce(3): ranking,
    jn.Mixture(jn.Normal(), 2): two_normals,
    jn.MultivariateNormal(2): bivariate,
    jn.LogNormal(): lambda loc, log_variance, y: normal(loc, log_variance, mp.log(y)) / y,
    jn.Weibull(): weibull,
    jn.Binomial(10**6): lambda logit, y: (
        mp.binomial(10**6, y) * sigmoid(logit) ** y * sigmoid(-logit) ** (10**6 - y)
    ),
    jn.Ordinal(3): ordinal,
    jn.Hurdle(jn.Poisson()): hurdle_poisson,
    jn.ZeroInflated(jn.Poisson()): lambda logit, log_mean, y: (
        sigmoid(logit) * (y == 0) + sigmoid(-logit) * poisson(log_mean, y)
    ),
    jn.Censored(jn.Normal()): censored(normal, normal_mass),
    jn.Censored(jn.Gamma()): censored(gamma_density, gamma_mass),
    jn.Censored(jn.StudentT()): censored(student_t, student_t_mass),
    jn.Censored(jn.Weibull()): censored(weibull, weibull_mass),
    jn.Censored(jn.Spline(4)): censored(spline, spline_mass),
    jn.Censored(jn.Poisson()): censored(poisson, poisson_mass),
}


def loss_and_gradient(family, raw, y):
    raw, y, step = [*map(mp.mpf, raw)], [*map(mp.mpf, y)], mp.mpf(10) ** -45

    def loss(index=None, by=0):
        moved = (value + by * (i == index) for i, value in enumerate(raw))
        return -mp.log(DENSITIES[family](*moved, *y))

    return [loss(), *((loss(i, step) - loss(i, -step)) / (2 * step) for i in range(len(raw)))]
