"""TL2cgen turns a model into C, which is compiled for this processor.

Clang at -O1 gave quicker code than GCC at -O3 on our forests, in a fraction of the time.
"""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import tl2cgen
import treelite

from benchmarks.peers.boosting_libraries import to_labels


def compile_model(model, folder: Path) -> tuple[Path, float]:
    """Give the library and the processor seconds that it took. Both are kept, as that is slow."""
    if hasattr(model, "get_booster"):
        trees = treelite.frontend.from_xgboost(model.get_booster())
    elif hasattr(model, "booster_"):
        trees = treelite.frontend.from_lightgbm(model.booster_)
    else:
        trees = treelite.sklearn.import_model(model)
    library = folder / f"{hashlib.sha256(trees.serialize_bytes()).hexdigest()[:16]}.so"
    if not (record := library.with_suffix(".seconds")).exists():
        folder.mkdir(parents=True, exist_ok=True)
        began, settings = sum(os.times()[:4]), {"parallel_comp": 16 * os.cpu_count(), "quantize": 1}
        compiler, options = ("clang", ["-O1"]) if shutil.which("clang") else ("gcc", [])
        tl2cgen.export_lib(trees, compiler, library, settings, options=["-march=native", *options])
        record.write_text(str(sum(os.times()[:4]) - began))
    return library, float(record.read_text())


def predictor(library: Path, n_threads: int) -> Callable:
    compiled = tl2cgen.Predictor(library, nthread=n_threads)

    def predict(X):
        rows = tl2cgen.DMatrix(X.astype(compiled.threshold_type, copy=False))
        return to_labels(compiled.predict(rows, pred_margin=True))

    return predict
