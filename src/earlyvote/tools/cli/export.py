"""``earlyvote export``: write a saved model as a shared library and a Python package."""

from argparse import Namespace

from earlyvote.loading import load
from earlyvote.predictor import Predictor


def run(given: Namespace) -> None:
    model = load(given.model, allow_skops=given.allow_skops)
    if not isinstance(model, Predictor):
        raise ValueError(
            f"{given.model} holds a {type(model).__name__}, which cannot be exported. Export takes "
            "trees or a linear model from fit, convert or Predictor.save."
        )
    model.export(given.output, target=given.target, explain=given.explain)
    print(f"Wrote {given.output}: a shared library, its C header and a Python package.")
