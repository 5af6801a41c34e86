import importlib
import sys

import pytest


@pytest.mark.parametrize(("extra", "library"), [("dask", "dask"), ("spark", "pyspark")])
def test_a_missing_extra_gives_the_install_command(monkeypatch, extra, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"earlyvote.{extra}", raising=False)
    with pytest.raises(ImportError, match=f"pip install .*{library}"):
        importlib.import_module(f"earlyvote.{extra}")
