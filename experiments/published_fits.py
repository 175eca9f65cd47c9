"""`fit_linear` against maximised log-likelihoods from the literature.

    python -m experiments.published_fits --data DIR

DIR holds the CSV files named below. They come from the R packages betareg, gamlss.data,
PlackettLuce, datasets, AER and MASS, and from lifelines.
"""

import argparse
from pathlib import Path

import chex
import numpy as np
import pandas as pd
import statsmodels.api as sm

import jaxnll as jn
from experiments.markdown import print_table


def fits(folder):
    """Yield a name, the fit, and the published log-likelihood."""

    def read(name, *factors):
        return pd.read_csv(folder / f"{name}.csv", dtype=dict.fromkeys(factors, str))

    data = read("gasoline_yield", "batch")
    yield (
        "gasoline yield (Prater 1956)",
        jn.fit_linear(data[["batch", "temp"]], data["yield"], jn.Beta(), shared="concentration"),
        84.7976,
    )
    data = read("munich_rent", "loc")
    yield (
        "Munich rent (Infratest 1993)",
        jn.fit_linear(
            data[["Fl", "A", "H", "loc"]], data.R, jn.Gamma(), columns={"concentration": ["Fl"]}
        ),
        -13880.101,
    )
    # Drivers 84 to 87 only ever came last. A race is a ranking of its own starters.
    races = [
        [driver - 1 for driver in race if driver < 84] for race in read("nascar2002").to_numpy()
    ]
    order = np.array([race + [-1] * (43 - len(race)) for race in races])
    absent = np.array([np.where(np.isin(np.arange(83), race), 0, -np.inf) for race in races])
    yield (
        "NASCAR 2002 (Hunter 2004)",
        jn.fit_linear(None, order, jn.PlackettLuce(83), offset=absent),
        -4191.0973,
    )
    waiting = read("old_faithful").waiting
    yield (
        "Old Faithful (Azzalini and Bowman 1990)",
        jn.fit_linear(None, waiting, jn.Mixture(jn.Normal(), 2), tied="scale"),
        -1034.002,
    )
    data = read("rossi")
    weeks = np.c_[data.week, np.where(data.arrest, data.week, np.inf)]
    yield (
        "recidivism (Rossi and others 1980)",
        jn.fit_linear(data.iloc[:, 2:], weeks, jn.Censored(jn.Weibull()), shared="concentration"),
        -679.917,
    )
    data = read("affairs")
    ends, x = (
        np.c_[np.where(data.affairs, data.affairs, -np.inf), data.affairs],
        data[["age", "yearsmarried", "religiousness", "occupation", "rating"]],
    )
    yield (
        "affairs (Fair 1978)",
        jn.fit_linear(x, ends, jn.Censored(jn.Normal()), shared="scale"),
        -705.5762,
    )
    data = read("housing_satisfaction")
    grades = data.Sat.map({"Low": 0, "Medium": 1, "High": 2})
    yield (
        "housing (Madsen 1976)",
        jn.fit_linear(
            data[["Infl", "Type", "Cont"]],
            grades,
            jn.Ordinal(3),
            shared="cutpoints",
            weights=data.Freq,
        ),
        -1739.575,
    )
    data = sm.datasets.randhie.load_pandas()
    yield "doctor visits (RAND)", jn.fit_linear(data.exog, data.endog, jn.Poisson()), -62419.589
    yield (
        "doctor visits (RAND)",
        jn.fit_linear(data.exog, data.endog, jn.NegativeBinomial(), shared="concentration"),
        -43383.662,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    rows = print_table(
        {
            "data": name,
            "family": repr(fit.family),
            "jaxnll": f"{fit.log_likelihood:.4f}",
            "published": str(published),
        }
        for name, fit, published in fits(parser.parse_args().data)
    )
    chex.assert_trees_all_close(
        *([float(row[key]) for row in rows] for key in ("jaxnll", "published")), rtol=0, atol=0.01
    )
