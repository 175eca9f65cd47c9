from functools import partial, reduce

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import roc_auc_score

import jaxnll as jn
from jaxnll.inference.metrics import Metrics

BATCH = (8, 6)
MIXED = jn.Product(size=jn.Normal(), flag=jn.Bernoulli(), kind=jn.Categorical(12))
# One family for each kind of target and of mask.
FAMILIES = [
    MIXED,
    jn.Poisson(),
    jn.VonMises(),
    jn.PlackettLuce(3),
    jn.MultivariateNormal(2),
    jn.Independent(jn.Categorical(6), 2),
    jn.Mixture(jn.Product(size=jn.Normal(), kind=jn.Categorical(3)), 2),
]


def create_batch(family, generator, batch=BATCH):
    dist = family(generator.normal(size=(*batch, family.num_outputs)).astype(np.float32))
    y = jax.tree.map(np.array, dist.sample(jax.random.key(0)))
    return dist, y, generator.random(batch) < 0.7, generator.uniform(0.5, 2, batch)


def assert_scores_close(actual, expected, auc_tolerance=5e-3):
    assert set(actual) == set(expected)
    for key, value in expected.items():
        if key == "parts":
            for name, part in value.items():
                assert_scores_close(actual[key][name], part, auc_tolerance)
        else:
            tolerance = auc_tolerance if key == "auc" else 1e-6
            assert_allclose(actual[key], value, rtol=2e-5, atol=tolerance, err_msg=key)


def scan_metrics(dist, y, where, weights, **options):
    def add_batch(total, batch):
        dist, y, where, weights = batch
        batch_metrics = jn.compute_metrics(dist, y, where=where, weights=weights, **options)
        return total.merge(batch_metrics), None

    return jax.lax.scan(
        add_batch, Metrics.empty(dist.family, **options), (dist, y, where, weights)
    )[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_a_scan_over_masked_batches_equals_evaluate_on_the_kept_rows(family, generator):
    dist, y, where, weights = create_batch(family, generator)
    kept_y = jax.tree.map(lambda part: part[where], y)
    expected = jn.evaluate(dist[where], kept_y, weights=weights[where])
    # What the mask drops may hold anything.
    dist = family(np.where(where[..., None], dist.raw, np.nan))
    for part in jax.tree.leaves(y):
        part[~where] = -100
    assert_scores_close(jn.evaluate(dist, y, where=where, weights=weights), expected)
    assert_scores_close(scan_metrics(dist, y, where, weights, crps=True).compute(), expected)


@pytest.mark.slow
def test_missing_outputs_equal_a_mask_per_output(generator):
    dist, y, _, _ = create_batch(jn.MultivariateNormal(2), generator, (48,))
    where = generator.random(y.shape) < 0.6
    actual = jn.compute_metrics(dist, y, where=where).compute()
    assert actual["rows"] == where.any(1).sum()
    assert_allclose(actual["nll"], dist.nll(y, where).sum() / actual["rows"], rtol=1e-5)
    assert_allclose(actual["bias"], (dist.raw[:, :2] - y)[where].mean(), rtol=1e-5)
    assert_scores_close(actual, jn.evaluate(dist, np.where(where, y, np.nan)))


@pytest.mark.slow
def test_masks_per_part_weights_per_sequence_and_any_merge_order(generator):
    dist, y, where, weights = create_batch(MIXED, generator)
    masks, weights = {"size": where, "flag": where[:, 0], "kind": where}, weights[:, 0]
    expected = jn.evaluate(dist, y, where=masks, weights=weights)
    errors, size_weights = (dist.raw[..., 0] - y["size"])[where], (weights[:, None] * where)[where]
    assert_allclose(expected["parts"]["size"]["bias"], np.average(errors, 0, size_weights), 1e-5)
    assert expected["rows"] == (where | where[:, :1]).sum()
    batches = [
        jn.compute_metrics(dist, y, where=masks, weights=weights * (np.arange(8) % 4 == k))
        for k in range(4)
    ]
    tree_order = batches[3].merge(batches[0]).merge(batches[2].merge(batches[1]))
    for total in (reduce(Metrics.merge, batches, Metrics.empty(MIXED)), tree_order):
        assert_scores_close(total.compute(), expected)
    assert_scores_close(jax.jit(Metrics.compute)(tree_order), expected)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["automatic", "explicit", "shard_map"])
def test_sharded_batches_equal_evaluate_without_a_gather(style, generator):
    dist, y, where, weights = batch = create_batch(MIXED, generator)
    axis_type = AxisType.Explicit if style == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))

    def compute(dist, y, where, weights):
        metrics = jn.compute_metrics(dist, y, where=where, weights=weights)
        return jax.lax.psum(metrics, "data") if style == "shard_map" else metrics

    if style == "shard_map":
        compute = jax.shard_map(compute, mesh=mesh, in_specs=P("data"), out_specs=P())
    batch = jax.device_put(batch, NamedSharding(mesh, P("data")))
    program = jax.jit(compute).lower(*batch).compile()
    assert "all-gather" not in program.as_text()
    expected = jn.evaluate(dist, y, where=where, weights=weights)
    assert_scores_close(program(*batch).compute(), expected)


@pytest.mark.parametrize("is_constant", [False, True])
def test_sums_stay_accurate_over_billions_of_rows(is_constant, generator):
    y, merge_count = generator.normal(size=1001).astype(np.float32), 3_000_001
    batch = jn.compute_metrics(jn.Normal()(np.zeros((1001, 2))), y, weights=0.1)

    def merge_repeatedly(batch):
        return jax.lax.fori_loop(1, merge_count, lambda _, total: batch.merge(total), batch)

    # XLA rearranges arithmetic on constants.
    run = partial(merge_repeatedly, batch) if is_constant else merge_repeatedly
    scores = jax.jit(run)(*([] if is_constant else [batch])).compute()
    losses = -stats.norm.logpdf(y.astype(float))
    assert scores["rows"] == 1001 * merge_count > 2**31
    expected = [losses.mean(), losses.std() / scores["rows"] ** 0.5, np.mean(y**2.0) ** 0.5]
    assert_allclose([scores["nll"], scores["nll_se"], scores["rmse"]], expected, rtol=2e-6)


@pytest.mark.parametrize(("center", "scale"), [(0, 2), (-9, 0.3), (0, 0.05), (0, 50)])
def test_the_binned_auc_is_near_the_exact_one(center, scale, generator):
    z = generator.normal(size=20_000)
    y, weights = z + generator.normal(size=20_000) > 1, generator.random(20_000)
    dist = jn.Bernoulli()(center + scale * z)
    auc = jn.compute_metrics(dist, y, weights=weights).compute()["auc"]
    assert_allclose(auc, roc_auc_score(y, z, sample_weight=weights), atol=3e-4)
    assert "auc" not in jn.compute_metrics(dist, y | True, weights=weights).compute()


@pytest.mark.slow
def test_censored_scores_are_exact_if_the_grid_holds_every_time(generator):
    medians = generator.integers(1, 30, (3, 201)) - 0.5
    event, censoring = np.ceil(generator.exponential([medians, np.full_like(medians, 30)]))
    time = np.minimum(event, censoring)
    y = np.stack([time, np.where(event <= censoring, time, np.inf)], -1)
    dist = jn.Censored(jn.Exponential()).of(mean=medians / np.log(2))
    where, grid = np.ones(time.shape, bool), np.arange(1, time.max() + 1)
    compute = jax.jit(partial(scan_metrics, time_grid=grid))
    assert_scores_close(compute(dist, y, where, 1.0 * where).compute(), jn.evaluate(dist, y))
    y[:, :50, 1] = y[:, :50, 0] + 2
    weights, grid = generator.random(time.shape), np.arange(1, time.max() + 1)
    expected = jn.evaluate(dist, y, weights=weights)
    assert "brier" not in expected
    assert_scores_close(compute(dist, y, where, weights).compute(), expected)


@pytest.mark.parametrize(
    ("family", "has_formula"),
    [
        (jn.Gamma(), True),
        (jn.Hurdle(jn.Gamma()), True),
        (jn.Mixture(jn.Normal(), 2), True),
        (jn.Mixture(jn.Laplace(), 2), False),
        (jn.Hurdle(jn.Mixture(jn.Exponential(), 2)), False),
        (jn.Transformed(jn.Normal(), jn.bijections.Tanh()), False),
    ],
    ids=repr,
)
def test_a_numerical_crps_is_off_by_default(family, has_formula):
    assert ("crps" in Metrics.empty(family).sums) == has_formula


def test_labels_score_as_their_one_hot_rows_and_the_first_tied_class_wins(generator):
    logits, y = generator.integers(0, 4, (300, 12)), generator.integers(0, 12, 300)
    dist = jn.Categorical(12)(logits)
    scores = jn.compute_metrics(dist, y).compute()
    assert_allclose(scores["accuracy"], np.mean(logits.argmax(1) == y), rtol=1e-6)
    assert_scores_close(scores, jn.evaluate(dist, np.eye(12)[y]))


def test_no_rows_infinite_losses_and_nan_predictions_are_reported():
    dist, y = jn.Exponential().of(mean=np.ones(2)), np.array([1.0, -1.0])
    empty = Metrics.empty(dist.family)
    assert empty.compute() == pytest.approx(jn.evaluate(dist, y * np.nan), nan_ok=True)
    assert empty.compute()["rows"] == 0
    assert jn.compute_metrics(dist, y).merge(empty).compute()["nll"] == np.inf
    scores = jn.compute_metrics(dist.family(np.full(2, np.nan)), np.abs(y)).compute()
    assert all(np.isnan(value) for key, value in scores.items() if key != "rows")


def test_mismatched_arguments_are_named():
    dist, y = jn.Normal()(np.zeros((4, 3, 2))), np.zeros((4, 3))
    for score in (jn.compute_metrics, jn.evaluate):
        for name in ("where", "weights"):
            with pytest.raises(ValueError, match=rf"{name}`? has shape \(3,\)"):
                score(dist, y, **{name: np.ones(3)})
    with pytest.raises(ValueError, match="same crps and time_grid"):
        Metrics.empty(jn.Normal()).merge(Metrics.empty(jn.Normal(), crps=False))
