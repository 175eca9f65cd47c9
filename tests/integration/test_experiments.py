import pytest

from experiments.__main__ import TOPICS, run
from experiments.examples import (
    digits_vae,
    late_entry,
    next_token,
    recurrent_forecaster,
    segmentation,
    squashed_policy,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("topic", TOPICS)
def test_each_experiment_bears_out_its_claims(topic, tmp_path):
    assert run(topic, tmp_path, small=True)
    assert (tmp_path / f"{topic}.png").stat().st_size > 10_000


def test_a_convolutional_network_learns_a_class_per_pixel():
    assert segmentation.main(count=100, steps=80) < 0.5


def test_a_next_token_model_nears_the_true_chain():
    accuracy, excess_nll = next_token.main(vocabulary_size=100, step_count=100)
    assert excess_nll < 0.2
    assert accuracy > 0.65


def test_a_recurrent_forecaster_nears_the_truth_and_exports(tmp_path):
    scores, true_nll, exported_coverage = recurrent_forecaster.main(tmp_path / "model", 300)
    assert true_nll < scores["nll"] < true_nll + 0.15
    assert scores["coverage_90"] == pytest.approx(0.9, abs=0.015)
    assert exported_coverage == pytest.approx(scores["coverage_90"], abs=1e-3)


def test_an_autoencoder_beats_a_histogram_for_each_pixel():
    assert digits_vae.main(steps=1500) < 0.98


def test_a_squashed_policy_nears_the_best_of_any_policy():
    assert -0.002 < squashed_policy.main(steps=1000) < 0.02


def test_late_entry_agrees_with_lifelines(unoptimized_compilation):
    results = late_entry.main()
    assert results["jaxnll"] == pytest.approx(results["lifelines"], rel=1e-4)
    assert results["ignoring late entry"][0] > results["jaxnll"][0] + 3
