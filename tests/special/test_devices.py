"""The loss keeps its precision and its memory on any device."""

import re

import jax
import numpy as np

import jaxnll as jn


def products(function, *arguments):
    """The matrix products of the programs for a GPU and for a TPU."""
    traced = jax.jit(function).trace(*arguments)
    texts = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cuda", "tpu"))
    return re.findall(r"stablehlo.dot_general.*", "".join(texts))


def test_losses_and_predictions_multiply_in_float32():
    vector, seen = jn.MultivariateNormal(3), np.eye(3, dtype=bool)

    def everything(raw):
        dist, mixed = vector(raw[:, :9]), jn.Mixture(vector, 2)(raw)
        results = [
            vector.nll(dist.raw, raw[:, :3], seen),
            vector.of(**dist.params).raw,
            jn.kl(dist, dist[::-1]),
            mixed.mode(),
            jn.Mixture(jn.Laplace(), 2)(raw[:, :6]).crps(0.0),
            jn.Categorical(3)(raw[:, :3]).decide(costs=1 - np.eye(3)),
        ]
        return sum(result.sum() for result in results)

    found = products(jax.value_and_grad(everything), np.zeros((3, 20), "float32"))
    assert found
    assert [product for product in found if "HIGHEST" not in product] == []


def test_transformed_works_without_a_cpu_back_end(monkeypatch):
    def hide_cpu(get_devices):
        def get_other_devices(*arguments, **keywords):
            if "cpu" in (*arguments, *keywords.values()):
                raise RuntimeError("Unknown backend cpu")
            return get_devices(*arguments, **keywords)

        return get_other_devices

    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, hide_cpu(getattr(jax, name)))
    family = jn.Transformed(jn.Exponential(), jn.bijections.Affine(0.1, 2.0))
    assert family.support.low == 0.1
    np.testing.assert_allclose(family.origin(np.array([2.1, 6.1])).start, np.log([2]))
    np.testing.assert_allclose(family.nll(np.zeros(1), np.array([2.1])), 1 + np.log(2), rtol=1e-6)


def test_one_quantile_level_serves_explicitly_sharded_rows():
    raw = np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2)
    compute_median = jax.jit(lambda raw: jn.Weibull()(raw).median())
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        actual = compute_median(jax.device_put(raw, jax.P("rows")))
    np.testing.assert_allclose(actual, compute_median(raw), rtol=1e-6)
