"""Asking the original about each text only once, within one run and across runs."""

import contextlib
import copy
import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from earlyvote.inputs.frames import split_columns
from earlyvote.inputs.items import pick_items
from earlyvote.model.cascade.stages import OpaqueClassifier
from earlyvote.model.cascade.text_originals import find_encoder, label_and_score
from earlyvote.runtime.cascade.original import OpaqueEngine, OriginalEngine
from earlyvote.support.aliases import PathLike
from earlyvote.support.threads import count_threads

_CHUNK_ROWS = 256  # An interrupted run loses at most this many answers.
_SAMPLED_WEIGHTS = 64


class Answer(NamedTuple):
    label: int
    """The index of the original's class."""
    scores: bytes
    """Its scores as little-endian float32, or nothing if it returns only labels."""


class AnswerFile:
    """An SQLite file of an original's answers, by the hash of each row. It holds no text."""

    def __init__(self, path: PathLike, original: OriginalEngine) -> None:
        self._path, owner = os.fspath(path), _describe(original)
        with self._open() as file:
            file.execute("CREATE TABLE IF NOT EXISTS original (description TEXT)")
            file.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, label, scores)")
            if (found := file.execute("SELECT * FROM original").fetchone()) is None:
                file.execute("INSERT INTO original VALUES (?)", (owner,))
        if found not in (None, (owner,)):
            raise ValueError(
                f"answers={self._path!r} holds the answers of another model, or for other "
                "classes. Name a new file."
            )

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._path)) as file, file:
                yield file
        except sqlite3.Error as error:
            raise ValueError(
                f"Cannot keep answers in {self._path!r}: {error}. Name a new file, in a folder "
                "that exists."
            ) from error

    def read(self) -> dict[bytes, Answer]:
        with self._open() as file:
            return {key: Answer(*rest) for key, *rest in file.execute("SELECT * FROM answers")}

    def add(self, answers: dict[bytes, Answer]) -> None:
        with self._open() as file:
            rows = [(key, *answer) for key, answer in answers.items()]
            file.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", rows)


def _describe(original: OriginalEngine) -> str:
    """Return what tells one original from another: its classes, and some weights if it has any."""
    stage, digest = original.stage, hashlib.blake2b(digest_size=8)
    model = stage.model if isinstance(stage, OpaqueClassifier) else None
    if (encoder := find_encoder(model)) is not None:
        for weights in (encoder if hasattr(encoder, "parameters") else encoder.model).parameters():
            digest.update(weights.detach().flatten()[:_SAMPLED_WEIGHTS].float().cpu().numpy())
    head = model[-1] if isinstance(model, tuple | Pipeline) else getattr(model, "model_head", model)
    if isinstance(intercepts := getattr(head, "intercept_", None), np.ndarray):
        digest.update(intercepts.tobytes())
    threshold = stage.decision_threshold
    return json.dumps([[*map(str, stage.classes.tolist())], threshold, digest.hexdigest()])


def ask_once(
    original: OriginalEngine,
    X: Any,
    path: PathLike | None,
    n_jobs: int | None,
    report: Callable[[int], object],
) -> tuple[NDArray[np.intp], NDArray[np.float32] | None]:
    """Return the original's class indices, and its scores if the same query gives those too.

    ``X`` is a list of texts, or a table. ``report`` is told how many more rows are done.
    """
    file = None if path is None else AnswerFile(path, original)
    known, keys = {} if file is None else file.read(), _keys_of(X)
    new = np.sort([*{key: row for row, key in enumerate(keys) if key not in known}.values()])
    report(len(keys) - len(new))
    stage, size = original.stage, _CHUNK_ROWS
    if isinstance(stage, OpaqueClassifier) and original.batch_size:
        n_batches = 1 if type(stage.model) is Pipeline else count_threads(n_jobs, size)
        size = min(original.batch_size * n_batches, size)  # So that answers are kept promptly.
    for start in range(0, len(new), size):
        rows = new[start : start + size]
        labels, scores = _ask(original, copy.deepcopy(pick_items(X, rows)), n_jobs)
        table = np.asarray(() if scores is None else scores, "<f4")
        packed = [row.tobytes() for row in table.reshape(len(rows), table.size // len(rows))]
        answers = {keys[r]: Answer(*a) for r, *a in zip(rows, labels.tolist(), packed, strict=True)}
        known |= answers
        if file is not None:
            file.add(answers)
        report(len(rows))
    found = [known[key] for key in keys]
    labels = np.array([answer.label for answer in found], np.intp)
    if len(sizes := {len(answer.scores) for answer in found}) != 1 or sizes == {0}:
        return labels, None
    joined = np.frombuffer(b"".join(answer.scores for answer in found), "<f4")
    return labels, joined.reshape(len(keys), -1)


def _keys_of(X: Any) -> list[bytes]:
    if not (isinstance(X, list) and all(np.ndim(cell) == 0 for cell in X[:1])):
        table = np.array(X, object) if isinstance(X, list | tuple) else X
        X = zip(*(column.cells().tolist() for column in split_columns(table)), strict=True)
    return [hashlib.blake2b(ascii(row).encode(), digest_size=16).digest() for row in X]


def _ask(original: OriginalEngine, X: Any, n_jobs: int | None) -> tuple[NDArray[np.intp], Any]:
    if not isinstance(original, OpaqueEngine) or original.stage.threshold is not None:
        return original.winners(X, n_jobs), None
    model, adapter, X = original.stage.model, original.stage.adapter, original.prepare(X)
    if adapter is not None:
        labels, scores = adapter.predict_with_scores(X)
    elif type(model) is Pipeline and len(model) > 1:
        labels, scores = label_and_score(model[-1], model[:-1].transform(X))
    else:  # A function may return scores in place of labels.
        labels = original.respond("predict", X, n_jobs)
        scores = labels if labels.ndim == 2 else None
    return original.read(labels, len(X)), scores
