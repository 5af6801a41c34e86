import pytest

from earlyvote.cli.main import main
from tests.saving.damage import FIXTURES
from tests.saving.models import NAMES
from tests.support import run_python


@pytest.mark.parametrize("name", NAMES)
def test_any_saved_model_can_be_warmed(name, capsys):
    assert main(["warm", str(FIXTURES / f"{name}.ev")]) == 0
    assert "The kernels for" in capsys.readouterr().out


def test_nothing_is_compiled_afterwards(tmp_path):
    model = FIXTURES / "soft-forest.ev"
    run_python("-m", "earlyvote", "warm", model, NUMBA_CACHE_DIR=str(tmp_path))
    code = f"""
import earlyvote, numpy, scipy.sparse
from numba.core import event
fast, X = earlyvote.load({str(model)!r}), numpy.random.default_rng(0).normal(size=(50_000, 6))
with event.install_recorder("numba:compile") as recorder:
    for rows in (X[:1], X[:99].astype("f4"), X, scipy.sparse.csr_array(X * (X > 2))):
        fast.predict(rows), fast.predict_proba(rows)
print(len(recorder.buffer))
"""
    assert run_python("-c", code, NUMBA_CACHE_DIR=str(tmp_path)).strip() == "0"
