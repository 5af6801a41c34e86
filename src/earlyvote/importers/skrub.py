"""Converting skrub's ``TableVectorizer`` and ``Cleaner``.

Both pass each input column through its own chain of fitted transformers. Each chain becomes one
branch of a `ByColumn`, so a chain that cannot be converted runs its own code beside the others.
"""

import copy
import importlib.util
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils._set_output import _get_output_config
from sklearn.utils.fixes import parse_version

from earlyvote.importers.graphs.dates import SECOND, DateParts, as_count, read_dates
from earlyvote.importers.graphs.graph import FLOAT, Graph, Value
from earlyvote.importers.own_code import cause_of_keeping, keeps_own_code, names_used, package_of
from earlyvote.inputs.dates import DAY, DateReader
from earlyvote.inputs.schema import Schema
from earlyvote.inputs.spelled import pandas_reads_numbers_exactly
from earlyvote.model.steps.base import OutputFrame, Step
from earlyvote.model.steps.compose import Branch, ByColumn
from earlyvote.model.steps.expressions import Expressions, Result
from earlyvote.model.steps.foreign import Foreign
from earlyvote.model.steps.linear import Projection
from earlyvote.model.steps.nodes import READERS, Node

ReadChain = Callable[[Sequence[Any], int, int], list[Step]]
"""Converts scikit-learn's transformers, given their numbers of input and output columns."""

_RELEASES = (0, 11), (1,)
"""The first release that is converted, and the first that is not."""
_FIELDS = {
    "TableVectorizer": "_pipeline transformers_",
    "Cleaner": "_pipeline",
    "CheckInputDataFrame": "feature_names_in_ feature_names_out_ module_name_",
    "ApplyToEachCol": "all_outputs_ n_jobs transformers_",
    "CleanCategories": "",
    "CleanNullStrings": "null_strings_",
    "DatetimeEncoder": "_periodic_encoders all_outputs_ extracted_features_",
    "Drop": "",
    "DropUninformative": "all_outputs_ drop_",
    "PassThrough": "",
    "StringEncoder": "all_outputs_ n_components scaling_factor_ to_str tsvd_ vectorizer_",
    "ToCategorical": "",
    "ToDatetime": "format_ output_dtype_ output_time_zone_",
    "ToFloat": "_thousand decimal parentheses",
    "ToStr": "",
}
"""The classes that are converted, and the fields that ``transform`` may read.

Any other field must be None or False, as a later release's unused option would be.
"""
_FORMATS = {
    "pandas": r"(?=.*%[Yy])([^%]|%[YmdHMSfzyIpbB])+",
    "polars": r"(?=.*%Y)(?=.*%m)(?=.*%d)([^%]|%[YmdHMS]|\.%f)+",
}
"""The formats of dates that each library reads as Python does."""
_UNITS = {"D": DAY, "s": SECOND, "ms": 1e3, "us": 1.0, "ns": 1.0}
_PARTS = {"weekday": "ISO day"}
_LARGEST_PERIODIC = 31


class _OwnCodeError(TypeError):
    """Part of a transformer cannot be converted. The message is the reason, for the warning."""

    def __init__(self, transformer: Any, reason: str = "") -> None:
        super().__init__(reason or cause_of_keeping(transformer))
        self.owner = type(transformer).__name__


class _Link(NamedTuple):
    """One transformer in a column's chain."""

    transformer: Any
    applier: Any
    """The ``ApplyToEachCol`` that holds it."""
    outputs: list[str]


def is_table_step(transformer: object) -> bool:
    kind = type(transformer)
    return package_of(kind) == "skrub" and kind.__name__ in ("TableVectorizer", "Cleaner")


def read_table_step(transformer: Any, read_chain: ReadChain) -> list[Step]:
    """Convert a transformer for which `is_table_step` holds, or raise `TypeError`."""
    check, *appliers = (step for _, step in transformer._pipeline.steps)
    names, library = list(check.feature_names_out_), check.module_name_
    is_numbered = list(check.feature_names_in_) == list(range(len(names)))
    if not (
        _RELEASES[0] <= parse_version(sys.modules["skrub"].__version__).release < _RELEASES[1]
        and all(map(_known_name, (transformer, check, *appliers)))
        and (is_numbered or list(check.feature_names_in_) == names)
        # Polars needs PyArrow to take a pandas frame.
        and (library == "pandas" or importlib.util.find_spec("pyarrow"))
    ):
        raise _OwnCodeError(transformer)
    owner, branches = type(transformer).__name__, []
    caster = appliers.pop() if owner == "TableVectorizer" else None
    for place, name in enumerate(names):
        links = _chain_of(name, appliers)
        if steps := _ColumnReader(name, library, owner, read_chain).read(links, caster):
            branches.append(Branch(np.array([place], np.int64), steps))
    outputs = tuple(transformer.all_outputs_)
    schema = Schema(len(names), None if is_numbered else tuple(names), owner)
    whole = ByColumn(schema, _merged(branches), False, False, output=OutputFrame("pandas", outputs))
    chosen = _get_output_config("transform", transformer)["dense"]
    return [whole, *_in_library(library if chosen == "default" else chosen, outputs, owner)]


def _known_name(transformer: Any) -> str | None:
    """Return the name of a skrub class that is converted, unless the instance uses a novelty."""
    kind = type(transformer)
    if package_of(kind) != "skrub" or kind.__name__ not in _FIELDS or keeps_own_code(transformer):
        return None
    fields = vars(transformer)
    unknown = names_used(kind, ("transform",)) & fields.keys() - {*_FIELDS[kind.__name__].split()}
    is_unused = all(fields[name] is None or fields[name] is False for name in unknown)
    return kind.__name__ if is_unused else None


def _chain_of(name: str, appliers: Sequence[Any]) -> list[_Link]:
    """Return a column's transformers in order. Only the last may rename or split the column."""
    links = []
    for applier in appliers:
        if (transformer := applier.transformers_.get(name)) is not None:
            links.append(_Link(transformer, applier, list(applier.input_to_outputs_[name])))
            if links[-1].outputs != [name]:
                break
    return links


class _ColumnReader:
    """Converts the chain of one input column."""

    def __init__(self, name: str, library: str, owner: str, read_chain: ReadChain) -> None:
        self._name, self._library, self._owner = name, library, owner
        self._read_chain, self._graph = read_chain, Graph()

    def read(self, links: list[_Link], caster: Any) -> list[Step]:
        """Return no steps for a dropped column. ``caster`` rounds outputs to float32 at the end."""
        outputs = links[-1].outputs if links else [self._name]
        if not outputs:
            return []
        casts = [caster and caster.transformers_.get(name) for name in outputs]
        if any(cast and _known_name(cast) != "ToFloat" for cast in casts):
            raise _OwnCodeError(caster)
        try:
            steps, is_narrow = self._convert(links, outputs)
        except _OwnCodeError as error:
            steps, is_narrow = self._own_code(links, outputs, error), False
        if is_narrow or not any(casts):
            return steps
        graph, nodes = Graph(), []
        for place, cast in enumerate(casts):
            node = graph.add("number" if cast else "cells", values=[place])
            nodes.append(graph.add("astype", node, dtype="float32") if cast else node)
        return [*steps, self._step(graph, list(map(Result, outputs, nodes)), len(outputs))]

    def _convert(self, links: list[_Link], outputs: list[str]) -> tuple[list[Step], bool]:
        """Return the steps, and whether all their outputs are float32."""
        chain = [link.transformer for link in links]
        if chain and _known_name(chain[-1]) == "StringEncoder":
            return self._embed(chain, outputs), True
        encoder = chain.pop() if chain and not _known_name(chain[-1]) else None
        if encoder is not None and package_of(type(encoder)) == "skrub":
            raise _OwnCodeError(encoder)
        if unknown := [transformer for transformer in chain if not _known_name(transformer)]:
            raise _OwnCodeError(unknown[0])
        parts = {type(transformer).__name__: transformer for transformer in chain}
        nulls = parts["CleanNullStrings"].null_strings_ if "CleanNullStrings" in parts else []
        names = outputs if encoder is None else [self._name]
        if "ToDatetime" in parts:
            results = self._dates(parts, nulls, names)
        elif "DatetimeEncoder" in parts:  # Nothing records the time zone of its training column.
            raise _OwnCodeError(parts["DatetimeEncoder"])
        elif "ToFloat" in parts:
            if "DropUninformative" not in parts:  # Nothing shows whether it was fitted on text.
                raise _OwnCodeError(parts["ToFloat"])
            results = [Result(names[0], self._numbers(parts["ToFloat"], nulls).node)]
        else:
            results = [self._labels(parts, nulls, names[0])]
        steps = [self._step(self._graph, results)]
        if encoder is None:
            return steps, all(self._graph.nodes[own.node].dtype == "float32" for own in results)
        steps += _in_library(self._library, names, self._owner)
        encoding = self._read_chain([encoder], 1, len(outputs))
        if any(step.is_foreign for step in encoding):
            raise _OwnCodeError(encoder)
        return [*steps, *encoding], False

    def _embed(self, chain: list[Any], outputs: list[str]) -> list[Step]:
        """Convert a chain that ends in a ``StringEncoder``: TF-IDF, a projection and a scale."""
        *cleaners, encoder = chain
        graph, names = self._graph, [_known_name(own) for own in (*cleaners, encoder.to_str)]
        if not {"CleanCategories", "CleanNullStrings", "DropUninformative", "ToStr"}.issuperset(
            names
        ):
            raise _OwnCodeError(encoder)
        nulls = [text for own in cleaners for text in getattr(own, "null_strings_", ())]
        labels = graph.add("label", values=[0, self._library, True, *nulls])
        filled = graph.add("replace", labels, values=[np.nan, ""], dtype="object")
        counting = self._read_chain([encoder.vectorizer_], 1, 0)
        if any(step.is_foreign for step in counting):
            raise _OwnCodeError(encoder)
        if hasattr(encoder, "tsvd_"):
            weights = np.array(encoder.tsvd_.components_.T, order="C")
        else:  # There were too few terms or rows to project, so it keeps the first terms.
            weights = np.eye(counting[-1].width, len(outputs), dtype=np.float32)
        factor = encoder.scaling_factor_
        scales = np.full(len(outputs), factor, np.result_type(np.ones(1, np.float32), factor))
        schema, output = (
            Schema(len(weights), None, "StringEncoder"),
            OutputFrame("pandas", (*outputs,)),
        )
        projection = Projection(schema, weights, None, scales, False, narrows=True, output=output)
        return [self._step(graph, [Result(self._name, filled)]), *counting, projection]

    def _numbers(self, caster: Any, nulls: Sequence[str]) -> Value:
        """``nulls`` is empty unless the training column held text or objects."""
        if not nulls:
            node = self._graph.add("number", values=[0])
        elif self._library == "polars" or pandas_reads_numbers_exactly():
            node = self._graph.add("parse", values=[0, self._library, True, True, *nulls])
        else:
            raise _OwnCodeError(caster, "this release of pandas rounds numbers that are text")
        return self._narrow(Value(node, "number", FLOAT))

    def _labels(self, parts: dict[str, Any], nulls: Sequence[str], name: str) -> Result:
        is_category = "CleanCategories" in parts or "ToCategorical" in parts
        spells = "CleanCategories" in parts or "ToStr" in parts
        if spells or nulls:
            node = self._graph.add("label", values=[0, self._library, spells, *nulls])
        elif is_category:  # Nothing says whether its categories are text or integers.
            raise _OwnCodeError(parts["ToCategorical"])
        else:
            node = self._graph.add("cells", values=[0])
        return Result(name, node, "category" if is_category else "plain")

    def _dates(self, parts: dict[str, Any], nulls: Sequence[str], names: list[str]) -> list[Result]:
        parser, graph = parts["ToDatetime"], self._graph
        form, zone, dtype = parser.format_, parser.output_time_zone_, str(parser.output_dtype_)
        if zone not in (None, "UTC"):
            raise _OwnCodeError(parser, f"it reads {self._name!r} in the time zone {zone}")
        if form is not None and not re.fullmatch(_FORMATS[self._library], form):
            raise _OwnCodeError(parser, f"it reads {self._name!r} in the format {form!r}")
        found = re.search(r"[\['](s|ms|us|ns)\b", dtype)
        if (unit := "D" if dtype == "Date" else found and found[1]) is None:
            raise _OwnCodeError(parser, f"it gives {self._name!r} the dtype {dtype}")
        if form is not None and unit == "ns":  # It makes missing the dates that do not fit.
            raise _OwnCodeError(parser, f"it reads the text in {self._name!r} as nanoseconds")
        reader = DateReader(form, "optional", coerces=form is not None)
        if form is not None and not all(_is_no_date(reader, text) for text in nulls):
            raise _OwnCodeError(parser, f"one of null_strings may be a date in {self._name!r}")
        dates = read_dates(graph, 0, reader)
        if _UNITS[unit] > 1:
            dates = DateParts(graph, dates).floor(_UNITS[unit])
        if "DatetimeEncoder" in parts:
            values = self._encode_dates(parts["DatetimeEncoder"], dates)
            return [Result(name, own.node) for name, own in zip(names, values, strict=True)]
        if zone is not None or unit != "us":
            raise _OwnCodeError(parser, f"it passes {self._name!r} on with the dtype {dtype}")
        return [Result(names[0], dates.node, "date")]

    def _encode_dates(self, encoder: Any, dates: Value) -> list[Value]:
        graph, plain, periodic = self._graph, [], []
        parts = DateParts(graph, dates)
        for feature in encoder.extracted_features_:
            if feature == "total_seconds":
                # Polars first drops the microseconds.
                count = as_count(parts.floor(1e3) if self._library == "polars" else dates)
                value: Value | None = graph.compute("divide", count, SECOND)
            else:
                value = parts.get(_PARTS.get(feature, feature))
            if value is None:
                raise _OwnCodeError(encoder, f"it extracts the {feature}")
            if feature in encoder._periodic_encoders:
                periodic += self._tabulate(encoder._periodic_encoders[feature], value)
            else:
                plain.append(self._narrow(value))
        return plain + periodic

    def _tabulate(self, encoder: Any, part: Value) -> list[Value]:
        """Record a periodic encoder's outputs, by calling it on every value of a date's part."""
        keys, graph = list(range(_LARGEST_PERIODIC + 1)), self._graph
        series = importlib.import_module(self._library).Series
        table = encoder.transform(series(np.array(keys))).to_numpy().astype(np.float32)
        # A part's bin is the part itself, so all the outputs share one look-up.
        bins = graph.compute("bin", part, values=list(map(float, keys[1:])))
        tables = ([*keys, *column, np.nan, np.nan] for column in table.T.tolist())
        nodes = (graph.add("map", bins.node, values=own, dtype="float32") for own in tables)
        return [Value(node, "number", np.dtype(np.float32)) for node in nodes]

    def _narrow(self, value: Value) -> Value:
        return self._graph.compute("astype", value, dtype=np.float32)

    def _own_code(self, links: list[_Link], outputs: list[str], error: _OwnCodeError) -> list[Step]:
        """Return steps that run the chain itself, on a frame of the library it was fitted on."""
        appliers = []
        for place, link in enumerate(links):
            applier = copy.copy(link.applier)
            applier.transformers_, applier.all_outputs_ = (
                {self._name: link.transformer},
                link.outputs,
            )
            applier.n_jobs = None
            appliers.append((str(place), applier))
        graph, schema = Graph(), Schema(1, (self._name,), error.owner)
        reason = str(error) or f"earlyvote has no version of it for the column {self._name!r}"
        own_code = Foreign(schema, len(outputs), Pipeline(appliers), False, reason=reason)
        if self._library == "pandas":  # Unlike `_as_frame`, this keeps another library's dtypes.
            return [
                self._step(graph, [Result(self._name, graph.add("cells", values=[0]))]),
                own_code,
            ]
        to_polars = _as_frame("polars", [self._name], self._owner)
        return [to_polars, own_code, _as_frame("pandas", outputs, self._owner)]

    def _step(self, graph: Graph, results: list[Result], n_inputs: int = 1) -> Step:
        output = OutputFrame("pandas", tuple(str(result.name) for result in results))
        return Expressions(Schema(n_inputs, None, self._owner), graph.nodes, results, output=output)


def _is_no_date(reader: DateReader, text: str) -> bool:
    try:
        return bool(np.isnan(reader.read_cell(text)))
    except ValueError:
        return False


def _in_library(library: Any, names: Sequence[str], owner: str) -> list[Step]:
    """Return the steps that turn a pandas frame into a frame of ``library``.

    Later steps can tell: scikit-learn scales float32 in float64 only if it comes from Polars.
    """
    return [] if library == "pandas" else [_as_frame(library, names, owner)]


def _as_frame(library: Any, names: Sequence[str], owner: str) -> Step:
    every, output = Branch(np.arange(len(names), dtype=np.int64)), OutputFrame(library, (*names,))
    return ByColumn(Schema(len(names), None, owner), [every], False, False, output=output)


def _merged(branches: Sequence[Branch]) -> list[Branch]:
    """Join neighbouring branches of one step each, since every branch makes a frame of its own."""
    merged: list[Branch] = []
    for is_single, group in itertools.groupby(branches, lambda branch: len(branch.steps) == 1):
        neighbours = list(group)
        merged += [_joined(neighbours)] if is_single else neighbours
    return merged


def _joined(branches: Sequence[Branch]) -> Branch:
    nodes: list[Node] = []
    results: list[Result] = []
    for column, (step,) in enumerate(branch.steps for branch in branches):
        assert isinstance(step, Expressions)
        first = len(nodes)
        for node in step.nodes:
            values = (column, *node.values[1:]) if node.op in READERS else node.values
            nodes.append(node._replace(inputs=tuple(first + i for i in node.inputs), values=values))
        results += (result._replace(node=first + result.node) for result in step.results)
    output = OutputFrame("pandas", tuple(str(result.name) for result in results))
    schema = replace(branches[0].steps[0].schema, n_columns=len(branches))
    places = np.concatenate([branch.places for branch in branches])
    return Branch(places, [Expressions(schema, nodes, results, output=output)])
