"""Every peer for one forest."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import issparse

from benchmarks.data import Split
from benchmarks.peers import onedal, onnx_runtime, scikit_learn, tl2cgen_library

PEERS = ["scikit-learn", "ONNX Runtime", "oneDAL", "TL2cgen"]


def add_compile_limit(parser, default: int) -> None:
    about = "the most nodes for TL2cgen to compile; a million take it half an hour or more"
    parser.add_argument("--compile-up-to", type=int, default=default, metavar="NODES", help=about)


class ForestPeers:
    def __init__(self, forest, split: Split, given) -> None:
        self._forest, self._converted = forest, onnx_runtime.convert(forest)
        self._library = self.compiling = None
        if sum(tree.tree_.node_count for tree in forest.estimators_) <= given.compile_up_to:
            self._library, self.compiling = tl2cgen_library.compile_model(
                forest, given.out / "compiled"
            )
        # oneDAL's forests take no sparse rows, even to train.
        self._own_fit = None if issparse(split.X_train) else onedal.fit(forest, *split[::2])

    def on(self, n_threads: int) -> dict[str, Callable]:
        peers = {
            "scikit-learn": scikit_learn.forest(self._forest, n_threads),
            "ONNX Runtime": _densely(onnx_runtime.predictor(self._converted, n_threads)),
        }
        if self._library is not None:
            peers["TL2cgen"] = _densely(tl2cgen_library.predictor(self._library, n_threads))
        if self._own_fit is not None:
            peers["oneDAL"] = onedal.forest(self._own_fit, n_threads)
        return peers


def _densely(predict: Callable) -> Callable:
    """ONNX Runtime takes dense float32 alone, and TL2cgen would read absent zeros as missing."""

    def convert_and_predict(X):
        if isinstance(X, np.ndarray):
            return predict(X.astype(np.float32, copy=False))
        if hasattr(X, "to_numpy"):
            return predict(X.to_numpy(np.float32))
        return np.concatenate([predict(X[i : i + 64].toarray()) for i in range(0, X.shape[0], 64)])

    return convert_and_predict
