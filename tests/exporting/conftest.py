import pytest

import earlyvote as ev
from tests.exporting.helpers import churn_pipeline, exported


@pytest.fixture(scope="session")
def original():
    return churn_pipeline()


@pytest.fixture(scope="session")
def fast(original):
    return ev.accelerate(original)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports") / "churn"


@pytest.fixture(scope="session")
def churn(fast, folder):
    """The exported package."""
    return exported(fast, folder, explain=True)
