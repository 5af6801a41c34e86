"""A new pickle names no module of ours but ``earlyvote``, so that any of them can move."""

import inspect
import io
import pickle

import pytest

import earlyvote as ev
from tests.storage.releases.models import make_models, make_results, numbers


def reopen(thing):
    """Give a copy, and the names of ours that its pickle holds."""
    names = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "earlyvote":
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    return Watching(io.BytesIO(pickle.dumps(thing))).load(), names


@pytest.mark.filterwarnings("ignore")
def test_every_exported_class_pickles_by_public_names_alone():
    pytest.importorskip("torch")
    things = {name: model for name, _, model in make_models()} | make_results()
    X, y = numbers(3)
    things["cascade-report"] = ev.Report(things["searched-cascade"], X, y)
    things["class-changes"] = things["calibrated-forest"].rule_.by_class[0]
    things["display"] = ev.TradeOffDisplay(things["curve"])
    things["online"] = ev.online(things["calibrated-forest"], max_disagreement=0.01)
    things["explanation"] = things["calibrated-forest"].explain(X[:2])
    things["reasons"] = things["explanation"].top()
    things["status"] = things["online"].status
    public = {f"earlyvote.{name}" for name in ev.__all__ if inspect.isclass(getattr(ev, name))}
    seen = set()
    for name, thing in things.items():
        copy, names = reopen(thing)
        assert names <= public, name
        seen |= names
        if isinstance(thing, ev.Report):
            assert copy.to_dict() == thing.to_dict()
    assert seen == public
