import pytest

from tests.cohorts import GEOMETRY, TASK_SETTINGS, train, write_outcome_bags


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    """A cohort for every task, and new patients under new/."""
    folder = tmp_path_factory.mktemp("outcomes")
    write_outcome_bags(folder, 60)
    write_outcome_bags(folder / "new", 12, first=100)
    return folder


@pytest.fixture(scope="session", params=TASK_SETTINGS)
def task_result(request, outcomes):
    """A task's name and the result of training it."""
    settings = TASK_SETTINGS[request.param] | GEOMETRY
    return request.param, train(outcomes, request.param, by="age", site="site", **settings)
