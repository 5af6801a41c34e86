"""The peers that compile a model for this processor. Compiling is slow, so results are cached."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.base import is_classifier

from benchmarks.peers.libraries import booster_of, library_of, to_labels

_COMPILE_LLEAVES = """
import lleaves, sys
model, code, raw, trees = sys.argv[1:]
lleaves.Model(model).compile(cache=code, raw_score=raw == "True", fblocksize=int(trees))
"""
# lleaves's default block of 34 trees suits 31 leaves. Larger trees are faster in smaller blocks.
_LEAVES_IN_A_BLOCK = 34 * 31


def _library_for(content: bytes, given) -> Path:
    (folder := given.out / "compiled").mkdir(parents=True, exist_ok=True)
    return folder.resolve() / f"{hashlib.sha256(content).hexdigest()[:16]}.so"


def tl2cgen(model, training, given) -> Callable | None:
    """Compile with TL2cgen and Clang at -O1, which beat GCC at -O3 in run time and compile time."""
    import tl2cgen
    import treelite

    importers = {
        "xgboost": treelite.frontend.from_xgboost,
        "lightgbm": treelite.frontend.from_lightgbm,
        "sklearn": treelite.sklearn.import_model,
    }
    if library_of(model) not in importers:
        return None
    trees = importers[library_of(model)](booster_of(model))
    sizes = (trees.get_tree_accessor(tree).get_field("num_nodes") for tree in range(trees.num_tree))
    if sum(sizes) > given.compile_up_to:
        return None
    if not (library := _library_for(trees.serialize_bytes(), given)).exists():
        settings = {"parallel_comp": 16 * os.cpu_count(), "quantize": 1}
        compiler, options = ("clang", ["-O1"]) if shutil.which("clang") else ("gcc", [])
        tl2cgen.export_lib(trees, compiler, library, settings, options=["-march=native", *options])
    offset = getattr(model, "offset_", None)

    def predictor(answer: str, n_threads: int) -> Callable:
        compiled, by_margin = tl2cgen.Predictor(library, nthread=n_threads), answer == "labels"

        def predict(X):
            rows = tl2cgen.DMatrix(X.astype(compiled.threshold_type, copy=False))
            found = compiled.predict(rows, pred_margin=by_margin)
            if answer == "numbers":
                return found.ravel() if offset is None else -found.ravel() - offset
            return to_labels(found) if by_margin else found[:, 0]

        return predict

    predictor.library = library  # For calls from C.
    return predictor


def lleaves(model, training, given) -> Callable | None:
    """Compile with lleaves in its own environment, and call the result without its wrapper."""
    if library_of(model) != "lightgbm" or given.lleaves is None:
        return None
    text, width = model.booster_.model_to_string(), model.booster_.num_model_per_iteration()
    leaves = [int(line[11:]) for line in text.splitlines() if line.startswith("num_leaves=")]
    if 2 * sum(leaves) > given.compile_up_to:
        return None

    def compiled(by_margin: bool) -> Path:
        if not (library := _library_for(f"{by_margin} {text}".encode(), given)).exists():
            with tempfile.TemporaryDirectory() as work:
                (saved := Path(work, "model.txt")).write_text(text)
                code, trees = Path(work, "model.o"), max(1, _LEAVES_IN_A_BLOCK // max(leaves))
                script = "-c", _COMPILE_LLEAVES, saved, code, str(by_margin), str(trees)
                subprocess.run([given.lleaves, "-I", *script], check=True)
                subprocess.run(["cc", "-shared", "-o", library, code, "-lm"], check=True)
        return library

    with ThreadPoolExecutor() as pool:
        libraries = list(pool.map(compiled, [False, True] if is_classifier(model) else [False]))

    def predictor(answer: str, _: int) -> Callable:
        by_margin = answer == "labels"
        run = ctypes.CDLL(str(libraries[by_margin])).forest_root
        run.argtypes, run.restype = [ctypes.c_void_p] * 2 + [ctypes.c_int32] * 2, None

        def predict(X):
            rows = np.ascontiguousarray(X, np.float64)
            found = np.zeros(len(X) if width == 1 else (len(X), width))
            run(rows.ctypes.data, found.ctypes.data, 0, len(X))
            return to_labels(found) if by_margin else found

        return predict

    predictor.library = libraries[-1]
    return predictor


def _saved(model, given) -> Path:
    """Save a boosted model in its library's own format, under a name made from its content."""
    booster, suffix = booster_of(model), ".txt" if library_of(model) == "lightgbm" else ".json"
    with tempfile.TemporaryDirectory() as work:
        booster.save_model(str(path := Path(work, f"model{suffix}")))
        return Path(shutil.copy(path, _library_for(path.read_bytes(), given).with_suffix(suffix)))


def lignum(model, training, given) -> Callable | None:
    """Load with pylignum, which then times its compiled trees against its interpreter."""
    if library_of(model) not in ("lightgbm", "xgboost", "catboost"):
        return None
    import lignum

    loaded = lignum.load(saved := _saved(model, given))
    if library_of(model) != "catboost":
        sample = np.asarray(training[0][:4096], np.float64)
        loaded.compile(flags="-O2 -march=native", work_dir=str(saved.parent))
        loaded.autotune(sample, n_jobs=1)

    def predictor(answer: str, n_threads: int) -> Callable:
        by_margin = answer == "labels"
        finish = to_labels if by_margin else np.asarray
        return lambda X: finish(loaded.predict(X, raw_score=by_margin, n_jobs=n_threads))

    return predictor


def timber(model, training, given) -> Callable | None:
    """Compile with timber-compiler, whose code gives probabilities in float32, on one thread."""
    if library_of(model) not in ("lightgbm", "xgboost"):
        return None
    from timber.runtime.predictor import TimberPredictor

    compiled = TimberPredictor.from_model(_saved(model, given), library_of(model))

    def predictor(answer: str, _: int) -> Callable:
        if answer == "labels":
            return lambda X: to_labels(compiled.predict(X), 0.5)
        return compiled.predict

    predictor.library = compiled._lib_path
    return predictor
