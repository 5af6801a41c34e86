import gc
import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier

from earlyvote.support.jit import background
from earlyvote.tools.report import timing
from tests.helpers import KERNELS, forced_kernel

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # The tests send nothing anywhere.
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# Otherwise a test would run whichever kernel was ready. `compiled/test_background` has the rest.
background.can_start_python = lambda: False
# A report's verdict weighs speed. On this clock every call takes as long, so it never varies.
# Its steps are long enough to end the timing after one round.
timing.time = SimpleNamespace(perf_counter=itertools.count(0.0, 4.0).__next__)

# Two workers share the disk cache of kernels. The first file here compiles most of them. The files
# after it compile in caches or processes of their own, so the other worker repeats little of that
# work meanwhile. These are also the longest files, and must not be left for the end.
FIRST_FILES = (
    "tests/differential/",
    "tests/support/jit/",
    "tests/runtime/gpu/",
    "tests/tools/cli/test_warm.py",
    "tests/tools/cli/test_main.py",
    "tests/training/distillation/",
    "tests/test_spark",
)


def pytest_configure(config):
    # Otherwise pytest-xdist would sort the files by their number of tests.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    def place(item):
        places = (i for i, start in enumerate(FIRST_FILES) if item.nodeid.startswith(start))
        return next(places, len(FIRST_FILES))

    items.sort(key=place)


def pytest_collection_finish():
    """Spare the garbage collector from searching the imported libraries again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=KERNELS)
def kernel(request):
    with forced_kernel(request.param):
        yield request.param


@pytest.fixture(scope="session")
def digits():
    """A forest of 101 trees, and held-out rows."""
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    train, held = order[:700], order[700:]
    return RandomForestClassifier(101, random_state=0).fit(X[train], y[train]), X[held]
