"""Text classifiers that lack scikit-learn's methods, and adapters that supply them.

Nothing here imports transformers. A record holds the user's own object, and never an adapter.
"""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_instance
from earlyvote.model.members.member import is_module

Scored = tuple[Any, Any]
"""The labels of some texts, and their scores (n_texts, n_classes) or None."""

_PIPELINE_BATCH = 32
_SEARCH_DEPTH, _SEARCH_WIDTH = 10, 500


class TextAdapter(ABC):
    name: str
    classes_: NDArray[Any]

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Hugging Face's tokenizers fail under concurrent calls.

    @abstractmethod
    def predict(self, texts: list[str]) -> Any:
        """Return the labels."""

    @abstractmethod
    def predict_with_scores(self, texts: list[str]) -> Scored:
        """Return the labels and the scores, from one pass over the texts."""


class _Pipeline(TextAdapter):
    """A Hugging Face text-classification pipeline. It gets batches of texts of like length."""

    def __init__(self, pipeline: Any, batch_size: int | None) -> None:
        super().__init__()
        self._pipeline, self.name = pipeline, type(pipeline).__name__
        names = pipeline.model.config.id2label
        self.classes_ = np.array([names[index] for index in sorted(names)])
        size = batch_size or getattr(pipeline, "_batch_size", None) or _PIPELINE_BATCH
        can_pad = pipeline.tokenizer.pad_token_id is not None
        self._options = {"batch_size": size if can_pad else 1}
        if "truncation" not in getattr(pipeline, "_preprocess_params", ()):
            self._options["truncation"] = True

    def predict(self, texts: list[str]) -> Any:
        return np.array([best["label"] for (best,) in self._rank(texts, 1)], self.classes_.dtype)

    def predict_proba(self, texts: list[str]) -> NDArray[np.float64]:
        return np.asarray(self.predict_with_scores(texts)[1])

    def predict_with_scores(self, texts: list[str]) -> Scored:
        ranked, classes = self._rank(texts, None), self.classes_.tolist()
        by_label = ({entry["label"]: entry["score"] for entry in row} for row in ranked)
        scores = np.array([[row[label] for label in classes] for row in by_label])
        return [row[0]["label"] for row in ranked], scores.reshape(-1, len(classes))

    def _rank(self, texts: list[str], top_k: int | None) -> list[Any]:
        if not texts:
            return []
        order = np.argsort([len(text) if isinstance(text, str) else 0 for text in texts])
        with self._lock:
            ranked = self._pipeline([texts[row] for row in order], top_k=top_k, **self._options)
        return [ranked[place] for place in np.argsort(order)]


class _EncoderAndHead(TextAdapter):
    """A pair: an encoder such as a SentenceTransformer, and a classifier of its vectors."""

    def __init__(self, encoder: Any, head: Any, batch_size: int | None) -> None:
        super().__init__()
        self._encoder, self._head = encoder, head
        self._options = {} if batch_size is None else {"batch_size": batch_size}
        self.name = f"{type(encoder).__name__} with {type(head).__name__}"
        if not hasattr(head, "classes_"):
            raise ValueError(f"The head, a {type(head).__name__}, has no classes_. Fit it first.")
        self.classes_ = head.classes_
        for method in ("predict_proba", "decision_function"):
            if hasattr(head, method):
                setattr(self, method, functools.partial(self._ask_head, method))

    def predict(self, texts: list[str]) -> Any:
        return self._ask_head("predict", texts)

    def predict_with_scores(self, texts: list[str]) -> Scored:
        return label_and_score(self._head, self._encode(texts))

    def _ask_head(self, method: str, texts: list[str]) -> Any:
        return getattr(self._head, method)(self._encode(texts))

    def _encode(self, texts: list[str]) -> Any:
        with self._lock:
            return self._encoder.encode(texts, **self._options)


def label_and_score(head: Any, features: Any) -> Scored:
    """Return a classifier's labels and scores. Margins are preferred, as they do not saturate."""
    method = getattr(head, "decision_function", None) or getattr(head, "predict_proba", None)
    return head.predict(features), method(features) if method else None


def adapt(model: Any, batch_size: int | None = None) -> TextAdapter | None:
    """Return an adapter if the model needs one."""
    if is_instance(model, "transformers.pipelines", "TextClassificationPipeline"):
        return _Pipeline(model, batch_size)
    if isinstance(model, tuple) and len(model) == 2:
        encoder, head = model
        is_encoder = hasattr(encoder, "encode") and not isinstance(encoder, str)
        if is_encoder and not hasattr(encoder, "predict") and hasattr(head, "predict"):
            return _EncoderAndHead(encoder, head, batch_size)
    return None


def find_encoder(model: Any) -> Any:
    """Return the pipeline or PyTorch module with a ``tokenizer`` that the model is or holds."""
    level = [model]
    for _ in range(_SEARCH_DEPTH):
        for part in level:
            has_network = is_module(part) or is_module(_fields_of(part).get("model"))
            if has_network and hasattr(getattr(part, "tokenizer", None), "get_vocab"):
                return part
        inner = {id(each): each for part in level for each in _parts_of(part)}
        level = [each for each in inner.values() if not np.isscalar(each)][:_SEARCH_WIDTH]
    return None


def _fields_of(part: object) -> dict[str, Any]:
    return {} if isinstance(part, type | ModuleType) else getattr(part, "__dict__", {})


def _parts_of(part: Any) -> Iterable[Any]:
    if isinstance(part, list | tuple):
        return part[:16]  # Longer lists hold data, or the members of an ensemble.
    if isinstance(part, functools.partial):
        return [part.func, *part.args, *part.keywords.values()]
    if is_module(part):
        return part.children()  # type: ignore[no-any-return]
    return [part.__self__] if hasattr(part, "__func__") else _fields_of(part).values()
