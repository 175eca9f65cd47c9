"""From logits to probabilities to decisions, for two classes and for ten."""

import numpy as np
from sklearn.datasets import load_digits

import jaxnll as jn
from experiments.theory import close, excess, increasing, rounded, simulate
from jaxnll.evaluation import plots


def truth(x):
    return jn.Bernoulli()(3 * x - 0.5)


def run(settings, figure):
    left, middle, right = figure.subplots(1, 3)
    logits = np.linspace(-6, 6, 120)
    probs = np.asarray(jn.Bernoulli()(logits).params["probs"], float)
    close(jn.Bernoulli()(logits).nll(1), -np.log(probs), 1e-6)
    close(jn.Bernoulli()(logits).nll(0), jn.Categorical(2)(np.c_[0 * logits, logits]).nll(0), 1e-6)
    close(jn.Bernoulli()(logits).decide(), logits > 0, 0)
    quarters = jn.Bernoulli().of(probs=[0.25, 0.5, 0.75]).raw[:, 0]
    close(quarters, [-np.log(3), 0, np.log(3)], 1e-6)
    scores = np.array([2.0, 1, 0])
    three, shifted = jn.Categorical(3)(scores), jn.Categorical(3)(scores + 100)
    close([three.params["probs"], shifted.params["probs"]], [[0.665, 0.245, 0.090]] * 2, 5e-4)
    close([three.nll(1), three.mode()], [np.log(np.exp(scores).sum()) - 1, scores.argmax()], 1e-6)
    left.plot(logits, probs)
    left.set(xlabel="logit", ylabel="probability of class 1", title="The sigmoid link")

    (x, y), (x_test, y_test) = simulate(truth, settings.rows, 0), simulate(truth, 20_000, 1)
    dist, thresholds = (
        jn.fit_linear(x, y, jn.Bernoulli()).predict(x_test),
        np.linspace(0.03, 0.9, 88),
    )
    table, gap = np.array([[0, 1], [settings.miss_cost, 0]]), excess(dist, truth, x_test, y_test)
    costs = [table[y_test, dist.decide(threshold=threshold)].mean() for threshold in thresholds]
    ideal = 1 / (1 + settings.miss_cost)
    close(dist.decide(costs=table), dist.decide(threshold=ideal), 0)
    close(thresholds[np.argmin(costs)], ideal, 0.05)
    close(gap, 0, 0.005)
    middle.plot(thresholds, costs)
    middle.axvline(ideal, color="k", linestyle=":")
    middle.set(
        xlabel="threshold",
        ylabel="mean cost per row",
        title=f"A miss costs {settings.miss_cost} false alarms",
    )

    images, digits = load_digits(return_X_y=True)
    held = np.arange(len(digits)) % 5 == 0
    dist = jn.fit(images[~held], digits[~held], jn.Categorical(10), **settings.fit).predict(
        images[held]
    )
    found = jn.evaluate(dist, digits[held])
    increasing(found["nll"], 0.15, 0.96, found["accuracy"])
    plots.reliability_diagram(right, dist, digits[held]).set_ylabel("accuracy on held-out digits")
    return {
        "softmax(2, 1, 0)": rounded(three.params["probs"]),
        "logits of 0.25, 0.5, 0.75": rounded(quarters),
        "NLL above the truth's, two classes": rounded(gap),
        "cheapest threshold": rounded(thresholds[np.argmin(costs)]),
        "digits: NLL, accuracy": rounded([found["nll"], found["accuracy"]]),
    }
