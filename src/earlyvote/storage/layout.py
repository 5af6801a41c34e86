"""Format version 2, field by field. docs/format.md says what each means.

Saved files must open for ever: a change here needs a new version, and a migration from this one.
What has not changed since version 1 is taken from its layout.
"""

from earlyvote.storage import layout_v1 as v1
from earlyvote.storage.fields import (
    FLAG,
    FLOAT,
    TEXT,
    VALUE,
    Array,
    Category,
    Choice,
    Count,
    Field,
    Kinds,
    Labels,
    Many,
    Maybe,
    Record,
    Scalar,
)

_CATEGORIES = Many(Category())
_SCHEMA = Record(
    n_columns=v1.N_COLUMNS,
    names=v1.NAMES,
    owner=TEXT,
    conventions=Record(
        to_float32=Choice("nothing", "everything", "odd arrays", "odd and object arrays"),
        allow_nan=FLAG,
        allow_infinity=FLAG,
        names=Choice("exact", "any order", "as text", "by position"),
        frames=Choice("as one array", "as one array, then cast", "by column"),
        ignores_byte_order=FLAG,
        absent=Choice("zero", "missing", "refused"),
        repeats=Choice("sum", "last", "by format"),
        dense_zero=FLOAT,
        categories=Choice("by value", "typed", "typed in order"),
        unknown_category=Maybe(FLOAT),
        missing_category=FLOAT,
        cuts_names=FLAG,
    ),
    categories=Many(Record(column=Count(), values=Maybe(_CATEGORIES))),
    ordered_categories=Maybe(Many(_CATEGORIES)),
    missing_columns=Many(Count()),
    missing_range=v1.PAIR,
)


def _kept(record: Record, *replaced: str) -> dict[str, Field]:
    return {name: f for name, f in record.fields.items() if name not in ("kind", *replaced)}


_ENGINE = Kinds()
_ENGINE.add(
    "trees",
    schema=_SCHEMA,
    trees=Record(
        n_features=v1.N_COLUMNS,
        starts=v1.PLACES,
        feature=Array("int32"),
        threshold=Array(*v1.FLOATS),
        missing_right=Array("bool"),
        n_members=Count(1),
        intercept=Array(*v1.FLOATS),
        value_row=Array("int32"),
        values=Array(*v1.FLOATS, ndim=2),
        are_votes=FLAG,
        reach=Array("float32"),
        category_starts=v1.PLACES,
        categories=Array("int32"),
        category_floor=FLOAT,
    ),
)
_ENGINE.add("networks", schema=_SCHEMA, networks=Record(**_kept(v1.NETWORKS), narrow=FLAG))
_MEMBERS = Record(**_kept(v1.MEMBERS, "columns"), schema=Maybe(_SCHEMA))
_ENGINE.add("members", skops=v1.BYTES, ensemble=_MEMBERS)

_HEAD = Kinds()
_HEAD.add("votes", classes=Labels(), total=Maybe(FLOAT))
_HEAD.add(
    "margins",
    classes=Labels(),
    link=Record(kind=TEXT, scale=FLOAT, divisor=FLOAT),
    label_by=Choice("probability", "margin", "margin_from_zero"),
    n_margins=Count(1),
    dtype=Choice(*v1.FLOATS),
    decision_divisor=Maybe(FLOAT),
)

_STEP = Kinds()
_OUTPUT = Maybe(Record(library=Choice("pandas", "polars"), names=Many(TEXT, tuple)))
_BRANCH = Record(places=v1.PLACES, steps=Many(_STEP), weight=Maybe(Scalar(int, float)))
_NEW_FIELDS: dict[str, dict[str, Field]] = {
    "scale": {"sparse": Choice("refused", "csr", "csr or csc")},
    "impute": {"fills": _CATEGORIES},
    "lookup": {"categories": Many(_CATEGORIES)},
    "one_hot": {"categories": Many(_CATEGORIES)},
    "by_column": {"branches": Many(_BRANCH)},
}
for _kind, _fields in _NEW_FIELDS.items():
    _old = _kept(v1.STEP.records[_kind], "columns", "names", *_fields)
    _STEP.add(_kind, schema=_SCHEMA, output=_OUTPUT, **_old, **_fields)
_STEP.add("union", **_kept(_STEP.records["by_column"]))
_ADDED: dict[str, dict[str, Field]] = {
    "power": {
        "method": Choice("box-cox", "yeo-johnson", "yeo-johnson by powers"),
        "lambdas": Array(*v1.FLOATS, "float16"),
    },
    "elementwise": {
        "function": TEXT,
        "keywords": Many(TEXT, tuple),
        "arguments": Many(Scalar(int, float, type(None)), tuple),
        "validates": FLAG,
    },
    "bins": {
        "edges": Many(Array("float64"), tuple),
        "encode": Choice("ordinal", "onehot", "onehot-dense"),
        "dtype": Maybe(Choice(*v1.FLOATS)),
    },
    "flags": {
        "any_null": FLAG,
        "missing": VALUE,
        "flagged": v1.PLACES,
        "refuses_others": FLAG,
        "sparse": Maybe(FLAG),
    },
}
for _kind, _fields in _ADDED.items():
    _STEP.add(_kind, schema=_SCHEMA, output=_OUTPUT, **_fields)

_CALIBRATOR = Record(
    method=Choice("sigmoid", "isotonic", "temperature"),
    n_classes=Count(1, 1 << 20),
    places=v1.PLACES,
    curves=Many(Array(*v1.FLOATS, ndim=2), tuple),
)
_PART = Record(
    engine=_ENGINE,
    head=_HEAD,
    steps=Many(_STEP),
    skops=Maybe(v1.BYTES),
    calibrator=Maybe(_CALIBRATOR),
)
_ENGINE.add("combination", ensemble=_MEMBERS, parts=Many(_PART))

MODEL = Kinds()
MODEL.add(
    "predictor",
    engine=_ENGINE,
    head=_HEAD,
    steps=Many(_STEP),
    **_kept(v1.MODEL.records["predictor"], "engine", "classes", "steps"),
)
MODEL.add("knn", schema=_SCHEMA, **_kept(v1.MODEL.records["knn"], "columns", "categories"))
MODEL.add("cascade", stages=Many(MODEL), **_kept(v1.MODEL.records["cascade"], "stages"))
MODEL.add("skops", skops=v1.BYTES)
