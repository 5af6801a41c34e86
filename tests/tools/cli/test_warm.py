import os

import pytest

import earlyvote as ev
from tests.helpers import run_python
from tests.importers.catboost import support as cat
from tests.storage.damage import FIXTURES
from tests.storage.models import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_it_reaches_every_kernel_that_real_rows_need(name):
    """The cache may be full already, so this counts the kernels that are looked for in it."""
    code = f"""
import json, sys, earlyvote, numpy, pandas
from earlyvote.tools.cli.main import main
path, sought = {str(FIXTURES / name)!r}, set()
sys.addaudithook(lambda event, args: event == "open" and sought.add(str(args[0])))
assert main(["warm", path + ".ev"]) == 0
warmed = {{file for file in sought if file.endswith(".kernel")}}
assert warmed

model = earlyvote.load(path + ".ev")
rows = pandas.DataFrame(json.load(open(path + ".json"))["rows"]).fillna(numpy.nan)
rows = rows.astype(dict.fromkeys({{"shape", "colour"}} & set(rows), "category"))
for n_rows in (1, 99, 20_000):
    X = rows.sample(n_rows, replace=True, random_state=0)
    X = X if "size" in X else X.to_numpy()
    model.predict(X), model.predict_proba(X)
print(sorted(file for file in sought - warmed if file.endswith(".kernel")))
"""
    said, missed = run_python("-c", code).splitlines()
    assert said.startswith("The kernels for")
    assert missed == "[]"


@pytest.mark.skipif(os.name != "posix", reason="It needs a limit on the size of files.")
def test_a_cache_that_cannot_be_written_is_an_error(tmp_path):
    code = f"""
import resource, sys
from earlyvote.tools.cli.main import main
sys.stderr = sys.stdout
resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))
print(main(["warm", {str(FIXTURES / "networks.ev")!r}]))
"""
    said = run_python("-c", code, NUMBA_CACHE_DIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    message, status = said.splitlines()
    assert status == "3"
    assert message.endswith(f"were not saved: File too large in {tmp_path / 'earlyvote'}.")
    assert not list(tmp_path.glob("*/*"))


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


def test_it_reaches_the_kernels_of_explain(tmp_path):
    model = cat.make("Regressor", iterations=2).fit(*cat.numbers())
    ev.accelerate(model).save(path := tmp_path / "model.ev")
    code = f"""
import earlyvote, numpy
from earlyvote.runtime.explain import background, engine, leaf_tables, quadrature
from earlyvote.tools.cli.main import main
kernels = background._explain, engine._pay_out, leaf_tables._look_up, quadrature._explain
assert main(["warm", {str(path)!r}]) == 0
print([len(kernel.signatures) for kernel in kernels])
fast, X = earlyvote.load({str(path)!r}), numpy.zeros((5000, 5), "f4")
fast.explain(X), fast.explain(X, X[:9])
print([len(kernel.signatures) for kernel in kernels])
"""
    assert run_python("-c", code).splitlines()[1:] == ["[1, 1, 1, 1]"] * 2
