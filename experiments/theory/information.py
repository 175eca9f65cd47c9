"""Cross-entropy is entropy plus KL, and the mean NLL estimates it; KL has a direction."""

import jax
import numpy as np

import jaxnll as jn
from experiments.theory import close, rounded


def run(settings, figure):
    left, middle, right = figure.subplots(1, 3)
    q, p = (jn.Categorical(3).of(probs=probs) for probs in ([0.5, 0.3, 0.2], [0.6, 0.3, 0.1]))
    worked = jn.cross_entropy(q, p), jn.entropy(q), jn.kl(q, p), jn.kl(p, q)
    close(worked, [1.0771, 1.0297, 0.0475, 0.0401], 5e-5)

    chances = np.linspace(0.02, 0.98, 97)
    coin, models = jn.Bernoulli().of(probs=0.3), jn.Bernoulli().of(probs=chances)
    cross, divergence = 0.3 * models.nll(1) + 0.7 * models.nll(0), jn.kl(coin, models)
    close(cross, jn.entropy(coin) + divergence, 1e-5)
    close(
        [chances[cross.argmin()], chances[divergence.argmin()], divergence.min()],
        [0.3, 0.3, 0],
        1e-6,
    )
    left.plot(chances, cross, label="cross-entropy")
    left.plot(chances, divergence, label="KL")
    left.axhline(jn.entropy(coin), color="k", linestyle=":", label="entropy")
    left.set(xlabel="model's chance of heads (truly 0.3)", ylabel="nats")
    left.legend()

    peaks = jn.Mixture(jn.Normal(), 2).of(
        weights=[0.5, 0.5], components={"loc": [-2.0, 2.0], "scale": 0.5}
    )
    normals = jn.Normal().of(loc=np.linspace(0, 3, 7)[:, None], scale=np.linspace(0.25, 3, 12))
    grid, scales = np.linspace(-5, 5, 400), []
    middle.fill_between(grid, np.exp(peaks.log_prob(grid)), color="0.8", label="q")
    for name, pair in (("KL(q‖p)", (peaks, normals)), ("KL(p‖q)", (normals, peaks))):
        best = normals[
            np.unravel_index(
                jn.kl(*pair, key=jax.random.key(0), samples=4000).argmin(), normals.shape
            )
        ]
        scales.append(best.params["scale"])
        middle.plot(grid, np.exp(best.log_prob(grid)), label=f"p by least {name}")
    close(scales, [2.06, 0.5], 0.25)
    middle.set(xlabel="y", ylabel="density", ylim=(0, 1.15))
    middle.legend(loc="upper left")

    counts = np.arange(1, settings.draws + 1)
    running = (
        np.cumsum(np.asarray(p.nll(q.sample(jax.random.key(1), settings.draws)), float)) / counts
    )
    close(running[-1], worked[0], 0.015)
    right.semilogx(counts[9:], running[9:], label="mean NLL under p")
    right.axhline(worked[0], color="k", linestyle=":", label="H(q, p)")
    right.set(xlabel="draws from q", ylabel="nats")
    right.legend()
    return {
        "H(q, p), H(q), KL(q‖p), KL(p‖q)": rounded(worked),
        "scale of the best normal, by direction": rounded(scales),
        "mean NLL of the draws": rounded(running[-1]),
    }
