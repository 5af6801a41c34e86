"""``earlyvote predict``: predict labels or numbers for a table, one chunk at a time."""

import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.predictor import NO_SCORE, Predictor, compiled_of, model_of
from earlyvote.runtime.outputs import RAW_SCORES
from earlyvote.tools import facts
from earlyvote.tools.cli.best_rows import find_best_rows
from earlyvote.tools.cli.parser import UsageError, check_search
from earlyvote.tools.cli.reading import open_rows
from earlyvote.tools.cli.reasons import ReasonColumns
from earlyvote.tools.cli.refusals import ask
from earlyvote.tools.cli.streams import open_saved, start_stream
from earlyvote.tools.cli.terminal import print_json, with_progress
from earlyvote.tools.tables.table import FileColumn
from earlyvote.tools.tables.writing import open_output, why_unwritable


def run(given: Namespace) -> None:
    output = None if given.output == "-" else given.output
    if given.json and output is None:
        raise UsageError("--json prints a summary, so the predictions need a file: add -o FILE.")
    if output and (cause := why_unwritable(output)):
        raise UsageError(cause)
    check_search(given)
    model, saved = open_saved(given, given.jobs)
    live = start_stream(model, saved, given)
    if given.top_k is None:
        summary = _write_answers(model, given, output, live)
    else:
        summary = _write_best(model, given, output)
    if live is not None:
        summary["status"] = asdict(live.status)
    if given.json:
        print_json(summary | {"output": output})


def _write_answers(model: Any, given: Namespace, output: str | None, live: Any) -> dict[str, Any]:
    answers, id_names = _Answers(model, given, live), list(dict.fromkeys(given.id))
    n_ids, n_rows = len(id_names), 0
    reasons = ReasonColumns(model, given) if given.reasons else None
    no_rows = answers.no_rows | (reasons.no_rows if reasons else {})
    with open_rows(given, model, [*id_names, *given.base_margin]) as reader:
        names = _distinct([*reader.carried_names[:n_ids], *no_rows])
        # Without IDs, predictions match rows by position, so a skipped row needs a warning.
        watches_order, first_row = reader.skips_blank_rows and not id_names, 0
        with open_output(output, names, given.raw) as write:
            for X, carried, numbers, _ in with_progress(reader, "Predicting"):
                first_row = first_row or int(numbers[0])
                if watches_order:
                    watches_order = not _warn_of_blank_row(numbers, first_row + n_rows)
                call = partial(ask, X=X, numbers=numbers, names=reader.names)
                if offsets := carried[n_ids:]:
                    call = partial(call, base_margin=reader.read_amounts(offsets))
                columns = [*map(_as_written, carried[:n_ids]), *answers.columns(call)]
                write(columns + (reasons.columns(call, reader.names) if reasons else []))
                n_rows += len(numbers)
            if n_rows == 0:  # A table without rows still has its header.
                write([*[pa.array([], pa.string())] * n_ids, *no_rows.values()])
    return {"rows": n_rows, "predictions": answers.counts}


def _warn_of_blank_row(numbers: NDArray[np.int64], first: int) -> bool:
    """Warn and return True if the row numbers do not count up from ``first`` without a gap."""
    expected = first + np.arange(len(numbers))
    if len(skipped := expected[numbers != expected]):
        warnings.warn(
            f"Row {skipped[0]} is blank, and blank rows get no prediction. Use --id to match the "
            "predictions to the rows, or to keep rows in which every feature is missing.",
            stacklevel=1,
        )
    return len(skipped) > 0


def _write_best(model: Any, given: Namespace, output: str | None) -> dict[str, Any]:
    if given.proba or given.members or given.base_margin:
        raise UsageError("--top-k cannot be combined with --proba, --members or --base-margin.")
    if given.reasons:
        raise UsageError("--top-k cannot be combined with --reasons.")
    if not hasattr(model, "top_k"):
        raise UsageError(NO_SCORE.format("--top-k"))
    carried = list(dict.fromkeys([*[given.group] * (given.group is not None), *given.id]))
    with open_rows(given, model, carried) as reader:
        names = _distinct([*reader.carried_names, "row", "rank", "score"])
        best, n_rows = find_best_rows(model, reader, given)
        ids, numbers, _ = best.carried
        ranks = np.arange(len(numbers)) - best.groups.searchsorted(best.groups) + 1
        with open_output(output, names, given.raw) as write:
            write([*map(_as_written, ids), *map(pa.array, (numbers, ranks, best.scores))])
    return {"rows": n_rows, "best_rows": len(numbers)}


class _Answers:
    """Computes the output's columns, other than the IDs, as Arrow arrays."""

    def __init__(self, model: Any, given: Namespace, live: Any) -> None:
        if given.proba and (cause := facts.why_no_probabilities(model)):
            raise UsageError(f"{cause} Leave --proba out.")
        if given.score and not (
            facts.bands_of(model) or facts.task_of(model) == "outlier detector"
        ):
            raise UsageError("--score is for a model that was converted with --bands.")
        if given.base_margin:
            _check_offsets(model, len(given.base_margin))
        self._model, self._outputs = model, facts.outputs_of(model)
        self._live = live  # An online predictor that gives the labels, if any.
        is_predictor = isinstance(model, Predictor)
        takes_vote = not is_predictor or model_of(model).gives_one_class
        self._decides, self._shows_work = takes_vote and not given.base_margin, given.members
        self._labels = [None if own is None else _as_arrow(own) for _, own in self._outputs]
        self._tallies = [np.zeros(len(own), np.int64) for own in self._labels if own is not None]
        self._others: dict[str, list[str]] = {}  # Other methods to call, and their columns' names.
        if given.proba:
            labels = facts.probability_labels(model).tolist()
            self._others["predict_proba"] = [f"probability_{label}" for label in labels]
        if given.score or facts.task_of(model) == "outlier detector":
            self._others["decision_function"] = ["score"]
        self._shares_scores = (
            bool(self._others)
            and not (given.members or given.base_margin or live)
            and _follows_from_scores(model, self._others)
        )
        no_numbers = np.empty(0, facts.no_answers(model).dtype)
        self.no_rows = {
            name: pa.array(no_numbers) if labels is None else labels[:0]
            for (name, _), labels in zip(self._outputs, self._labels, strict=True)
        }
        for names in self._others.values():
            self.no_rows |= dict.fromkeys(_distinct(names), pa.array([], pa.float64()))
        if given.members:
            self.no_rows["members" if is_predictor else "stage"] = pa.array([], pa.int64())

    def columns(self, call: Callable[[Callable[..., Any]], Any]) -> list[Any]:
        """Return one chunk's columns. ``call`` runs one of the model's methods on its rows."""
        if self._shares_scores:
            by_output, others = self._score_once(call)
        else:
            by_output, work = self._decide(call) if self._decides else self._predict(call)
            others = [call(getattr(self._model, method)) for method in self._others]
        for tally, indices in zip(self._tallies, by_output, strict=False):
            tally += np.bincount(indices, minlength=len(tally))
        columns = [
            pa.array(cells) if labels is None else pa.DictionaryArray.from_arrays(cells, labels)
            for cells, labels in zip(by_output, self._labels, strict=True)
        ]
        for numbers in others:
            columns += map(pa.array, _by_column(numbers).astype(np.float64, copy=False))
        return [*columns, pa.array(work, pa.int64())] if self._shows_work else columns

    @property
    def counts(self) -> dict[str, Any] | None:
        """How often each label was predicted, by output if there are several. None for numbers."""
        counts = {
            name: dict(zip(map(str, labels.tolist()), tally.tolist(), strict=True))
            for (name, labels), tally in zip(self._outputs, self._tallies, strict=False)
            if labels is not None
        }
        return counts.get("prediction", counts or None)

    def _decide(self, call: Callable[[Any], Any]) -> tuple[list[NDArray[Any]], NDArray[Any]]:
        """Return each row's class index, and its number of members or its stage."""
        decision = call((self._live or self._model).decide)
        if isinstance(self._model, Predictor):
            return [decision.class_indices], decision.n_members
        return [np.searchsorted(self._model.classes_, decision.labels)], decision.stage

    def _predict(self, call: Callable[[Any], Any]) -> tuple[list[NDArray[Any]], NDArray[Any]]:
        """Return each output's numbers or label indices, and each row's number of members."""
        by_output = self._by_output(call(self._model.predict))
        return by_output, np.full(len(by_output[0]), self._model.rule_.n_members)

    def _score_once(self, call: Callable[[Any], Any]) -> tuple[list[NDArray[Any]], list[Any]]:
        """Return each output's numbers or label indices, and the other methods' results."""
        model, compiled = model_of(self._model), compiled_of(self._model)
        scores = call(lambda X: compiled.run(X, RAW_SCORES, self._model.n_jobs))
        # A head may overwrite the scores that it gets.
        others = [model.head.methods[method](scores.copy()) for method in self._others]
        if self._decides:
            return [model.class_head.winners(scores)], others
        return self._by_output(model.head.answers(scores)), others

    def _by_output(self, answers: Any) -> list[NDArray[Any]]:
        return [
            cells if labels is None else _indices_in(labels, cells)
            for cells, (_, labels) in zip(_by_column(answers), self._outputs, strict=True)
        ]


def _follows_from_scores(model: object, methods: Iterable[str]) -> bool:
    """Whether the raw scores from every member give both the labels and these methods' results.

    They do not if the rule's early exit may change a label.
    """
    if not isinstance(model, Predictor) or model.rule_.kind not in ("exact", "full"):
        return False
    parts = model_of(model)
    return parts.scorer.kind != "staged" and all(name in parts.head.methods for name in methods)


def _check_offsets(model: object, n_columns: int) -> None:
    scorer = model_of(model).scorer if isinstance(model, Predictor) else None
    if not isinstance(scorer, TreeScorer) or scorer.trees.are_alike:
        raise UsageError("--base-margin is for boosted trees, and this model is not. Leave it out.")
    if n_columns != (n_margins := scorer.n_scores):
        raise UsageError(
            f"Give --base-margin once for each of the model's margins, in order. It has "
            f"{n_margins}, and got {n_columns}."
        )


def _distinct(names: list[str]) -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"With those options, the output would have {repeated[0]!r} twice.")
    return names


def _by_column(answers: Any) -> NDArray[Any]:
    """Return the answers with shape (n_columns, n_rows)."""
    return np.ascontiguousarray(np.atleast_2d(facts.as_array(answers).T))


def _indices_in(labels: NDArray[Any], cells: NDArray[Any]) -> NDArray[np.intp]:
    places = {label: place for place, label in enumerate(labels.tolist())}
    return np.fromiter(map(places.__getitem__, cells.tolist()), np.intp, len(cells))


def _as_written(column: FileColumn) -> Any:
    return column.text() if column.is_text else column.cells


def _as_arrow(classes: Any) -> Any:
    try:
        return pa.array(classes.tolist())
    except (pa.ArrowException, OverflowError):  # Labels of mixed types.
        return pa.array(list(map(str, classes.tolist())))
