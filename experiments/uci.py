"""The default fit on public data, against published results, NGBoost and PyTorch.

    python -m experiments.uci --data DIR [regression] [classification] [ngboost] [pytorch]

DIR holds uci/NAME.csv for the five regression sets, each with a header and the target last.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
from scipy.stats import sem
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxnll as jn
from experiments.markdown import print_table
from experiments.uci_data import NAMES, splits
from jaxnll.sklearn import NLLClassifier


def regression(options):
    for name in options.sets:
        for family in (getattr(jn, name)() for name in options.families):
            losses, inside = [], []
            for x, y, x_test, y_test in splits(options.data, name, options.splits):
                dist = jn.fit(x, y, family).predict(x_test)
                losses.append(float(dist.nll(y_test).mean()))
                inside.append(np.mean(np.abs(dist.cdf(y_test) - 0.5) <= 0.45))
            yield {
                "set": name,
                "family": repr(family),
                "test NLL": f"{np.mean(losses):.3f} ± {sem(losses):.3f}",
                "90% interval covers": f"{np.mean(inside):.1%}",
            }


def classification(options):
    """Log loss under five-fold cross-validation, with every model at its defaults."""
    models = {
        "jaxnll": NLLClassifier(),
        "logistic regression": make_pipeline(StandardScaler(), LogisticRegression()),
        "MLP": MLPClassifier(random_state=0),
        "MLP, scaled inputs": make_pipeline(StandardScaler(), MLPClassifier(random_state=0)),
        "histogram boosting": HistGradientBoostingClassifier(random_state=0),
    }
    for name in ("digits", "wine", "breast_cancer"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(x, y))
        yield {"set": name} | {
            label: np.mean(
                [log_loss(y[b], model.fit(x[a], y[a]).predict_proba(x[b])) for a, b in folds]
            )
            for label, model in models.items()
        }


def timed(function, *arguments, **options):
    jax.clear_caches()
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def ngboost(options):
    """The first split. Our times start from empty caches, so they include compiling."""
    from ngboost import NGBRegressor

    for name in ("kin8nm", "power"):
        x, y, x_test, y_test = next(splits(options.data, name))
        cut = len(x) * 4 // 5
        peer = NGBRegressor(n_estimators=2000, verbose=False, random_state=0)
        _, its_time = timed(peer.fit, x[:cut], y[:cut], x[cut:], y[cut:], early_stopping_rounds=50)
        rows = {
            "NGBoost": (
                -peer.pred_dist(x_test, peer.best_val_loss_itr).logpdf(y_test).mean(),
                its_time,
            )
        }
        for label, quick in (("jaxnll, quick=True", True), ("jaxnll", False)):
            model, seconds = timed(jn.fit, x, y, jn.Normal(), quick=quick)
            rows[label] = float(model.predict(x_test).nll(y_test).mean()), seconds
        for label, (loss, seconds) in rows.items():
            yield {
                "set": name,
                "model": label,
                "test NLL": loss,
                "seconds": seconds,
                "share of NGBoost's time": seconds / its_time,
            }


def pytorch(options):
    """Steps of the same ensemble. Ours include evaluations, and leave out compiling."""
    from experiments.torch_ensemble import seconds_per_step

    for name in ("yacht", "kin8nm"):
        x, y, *_ = next(splits(options.data, name))
        plan = jn.fit(x, y, jn.Normal(), patience=0).summary["recipe"]
        start = time.perf_counter()
        jn.fit(x, y, jn.Normal(), patience=0)
        ours = (time.perf_counter() - start) / plan["steps"]
        for label, batched in (("member by member", False), ("batched by hand", True)):
            theirs = seconds_per_step(x, y, plan["members"], plan["batch_size"], batched)
            yield {
                "set": name,
                "PyTorch": label,
                "its ms per step": 1e3 * theirs,
                "jaxnll ms per step": 1e3 * ours,
                "speed-up": theirs / ours,
            }


if __name__ == "__main__":
    sections = {f.__name__: f for f in (regression, classification, ngboost, pytorch)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="*", default=NAMES)
    parser.add_argument("--families", nargs="*", default=["StudentT", "Normal"])
    parser.add_argument("--splits", type=int, default=20)
    options = parser.parse_args()
    for section in options.sections or sections:
        print(f"\n## {section}\n")
        print_table(sections[section](options))
