"""One mean pooling, which is the blend's part and the report's baseline."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import patchlight
from patchlight.models import Bag
from patchlight.models.ensemble import fit_mean_pooling, mean_pooling_share
from patchlight.models.objective import CrossEntropy
from tests.cohorts import GEOMETRY, TASK_SETTINGS, train, write_outcome_bags


@pytest.mark.parametrize("classes", [2, 3])
def test_it_is_the_average_of_two_of_scikit_learns_regressions(classes):
    rng = np.random.default_rng(0)
    instances, labels = 5 + 3 * rng.normal(size=(50, 4, 8)), rng.integers(classes, size=50)
    bags, means = list(map(Bag, instances)), instances.mean(axis=1)
    fits = (LogisticRegression(C=c, class_weight="balanced") for c in (0.05, 0.005))
    logs = [
        make_pipeline(StandardScaler(), f).fit(means, labels).predict_log_proba(means) for f in fits
    ]
    ours = fit_mean_pooling(CrossEntropy(), classes, bags, labels).of_bags(bags)
    np.testing.assert_allclose(np.diff(ours), np.diff(np.mean(logs, axis=0)), atol=1e-6)


def test_it_gets_no_share_at_chance_and_all_where_the_network_is_confidently_wrong():
    labels = np.arange(16) % 2

    def share(network, pooled):
        return mean_pooling_share(CrossEntropy(), network, pooled, labels)

    right, blind = 4 * np.eye(2)[labels], np.zeros((16, 2))
    by_heart = np.where(np.arange(16)[:, None] < 11, right, -right)
    assert [share(right, blind), share(right, right), share(blind, blind)] == [0, 0.5, 0.5]
    assert [share(right / 16, right / 8), share(by_heart, right / 8)] == [0.75, 1]
    assert share(3 * right, right) == 0.75


def test_a_detector_that_ranks_well_keeps_its_weight_though_it_predicts_only_tumour():
    rng, labels = np.random.default_rng(0), np.arange(100) % 2
    network, pooled = (
        np.outer(2 * labels - 1 + rng.normal(0, noise, 100), [-1, 1]) for noise in (0.6, 1.2)
    )
    eager = network + np.array([-3, 3])
    shares = [mean_pooling_share(CrossEntropy(), eager, pooled / 2, labels, r) for r in (0, 1)]
    assert shares[0] == 1
    assert shares[1] < 0.5


@pytest.mark.parametrize("task", [*TASK_SETTINGS, "classification"])
def test_with_no_network_the_model_is_its_baseline_and_its_heatmaps_say_so(
    task, tmp_path, monkeypatch
):
    monkeypatch.setattr("patchlight.models.fold.mean_pooling_share", lambda *_, refit: 1.0)
    write_outcome_bags(tmp_path, 48)
    settings = TASK_SETTINGS.get(task, {"target": "ER", "background": "0"})
    result = train(tmp_path, folds=2, epochs=1, **settings, **GEOMETRY)
    for paired in result.metrics["against_baseline"].values():
        assert paired["difference"] == pytest.approx(0, abs=1e-4)
    assert result.metrics["network_share"] == 0
    # Only patch probabilities are the network's alone. Other maps show the baseline's part too.
    is_unexplained = task == "classification"
    assert ("map_explains_little" in result.metrics["caution_codes"]) == is_unexplained
    page = (result.folder / "heatmaps" / "s001.html").read_text()
    assert ("which the heatmap does not show" in page) == is_unexplained
    new = patchlight.predict(result.folder, tmp_path / "bags" / "s001.h5", out=tmp_path / "new")
    assert ("map_explains_little" in new.metrics["caution_codes"]) == is_unexplained
