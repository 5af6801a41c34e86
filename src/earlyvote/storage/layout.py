"""Format version 3, field by field. docs/format.md says what each means.

Saved files must open for ever: a change here needs a new version, and a migration from this one.
What has not changed since version 1 is taken from its layout. Version 2 is the same as this one,
without the fields that are `Added`.
"""

from earlyvote.storage import layout_v1 as v1
from earlyvote.storage.fields import (
    FLAG,
    FLOAT,
    NUMBER_TYPES,
    TEXT,
    Added,
    Array,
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
from earlyvote.storage.layout_steps import COLUMN_SPEC, SCHEMA, STEP, kept

_SLOPES = Record(
    constants=Array("float64"), starts=v1.PLACES, columns=Array("int32"), factors=Array("float64")
)
_ENGINE = Kinds()
_ENGINE.add(
    "trees",
    schema=SCHEMA,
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
        offsets=Added(Choice("refused", "replace the intercept", "follow the sum"), "refused"),
        slopes=Added(Maybe(_SLOPES), None),
    ),
)
_ENGINE.add("networks", schema=SCHEMA, networks=Record(**kept(v1.NETWORKS), narrow=FLAG))
_ENGINE.add(
    "neighbours",
    schema=SCHEMA,
    fitted=Record(
        X=Array(*NUMBER_TYPES, ndim=2),
        labels=Array("int32"),
        k=Count(1),
        weights=Choice("uniform", "distance"),
        metric=Choice("euclidean", "l2", "sqeuclidean"),
        algorithm=Choice("brute", "kd_tree", "ball_tree"),
        leaf_size=Count(1),
    ),
)
_MEMBERS = Record(**kept(v1.MEMBERS, "columns"), schema=Maybe(SCHEMA))
_ENGINE.add("members", skops=v1.BYTES, ensemble=_MEMBERS)

_LINK = Record(
    kind=TEXT,
    scale=FLOAT,
    divisor=FLOAT,
    gain=Added(FLOAT, 1.0),
    bias=Added(Many(FLOAT, tuple), ()),
)
_LINKED: dict[str, Field] = {
    "link": _LINK,
    "n_margins": Count(1, 1 << 24),
    "dtype": Choice(*v1.FLOATS),
}
_HEAD = Kinds()
_HEAD.add("votes", classes=Labels(), total=Maybe(FLOAT))
_HEAD.add(
    "margins",
    classes=Labels(),
    label_by=Choice("probability", "margin", "margin_from_zero"),
    decision_divisor=Maybe(FLOAT),
    cut=Added(FLOAT, 0.0),
    labels_as_column=Added(FLAG, False),
    **_LINKED,
)
_HEAD.add("staged", classes=Labels(), has_probabilities=FLAG)
_HEAD.add("bands", classes=Labels(), head=_HEAD, edges=Array("float64"))
_HEAD.add("numbers", **_LINKED, ranks=FLAG)
_HEAD.add("isolation", usual_depth=FLOAT, offset=FLOAT)
_HEAD.add(
    "target",
    head=_HEAD,
    operations=Many(TEXT, tuple),
    operands=Many(Array(*v1.FLOATS[::-1]), tuple),
    is_flat=FLAG,
    transformer=Maybe(v1.BYTES),
)
_HEAD.add("outputs", heads=Many(_HEAD))
_HEAD.add("mean", heads=Many(_HEAD), weights=Maybe(Array(*v1.FLOATS[::-1])))
_HEAD.add(
    "one_vs_rest",
    heads=Many(_HEAD),
    classes=Labels(),
    gives=Choice("label", "flags", "csr_matrix", "csc_matrix", "csr_array", "csc_array"),
    last_wins=FLAG,
)
_HEAD.add("constant", flag=Count(0, 1))
_HEAD.add(
    "flags", **_LINKED, classes=Labels(), flag_dtype=Choice("float64", "int64"), cut=Maybe(FLOAT)
)

_CALIBRATOR = Record(
    method=Choice("sigmoid", "isotonic", "temperature"),
    n_classes=Count(1, 1 << 20),
    places=v1.PLACES,
    curves=Many(Array(*v1.FLOATS, ndim=2), tuple),
)
_PART = Record(engine=_ENGINE, head=_HEAD, steps=Many(STEP), skops=Maybe(v1.BYTES))
_VOTING_PART = Record(**_PART.fields, calibrator=Maybe(_CALIBRATOR))
_ENGINE.add("combination", ensemble=_MEMBERS, parts=Many(_VOTING_PART))
_ENGINE.add("side_by_side", parts=Many(_PART))
_ENGINE.add(
    "staged",
    layout=Record(specs=Many(COLUMN_SPEC), costly=Many(Count()), by_name=FLAG),
    features=Maybe(
        Record(
            schema=SCHEMA,
            has_gaps=Array("bool"),
            n_flags=Array("int64"),
            **dict.fromkeys(("lows", "highs", "centres", "scales"), Array("float64")),
        )
    ),
    parts=Many(_PART),
    foreign=Maybe(Record(model=v1.BYTES, classes=Labels(), batch_size=Maybe(Count(1, 2**63 - 1)))),
    threshold=Maybe(Record(value=FLOAT, place=Count(0, 1), on_margin=FLAG)),
)

_RULE_V1 = v1.MODEL.records["predictor"].fields["rule"]
assert isinstance(_RULE_V1, Record)
_RANKING = Record(
    k=Scalar(int, float),
    largest=FLAG,
    drops=Record(checks=Array("int32"), gaps=Array("float64"), floors=Array("float64")),
    sizes=v1.PAIR,
    least_merit=FLOAT,
)
_RULE = Record(
    kind=Choice("bayesian", "exact", "calibrated", "full"),
    bands=Added(Maybe(Many(FLOAT, tuple)), None),
    ranking=Added(Maybe(_RANKING), None),
    **kept(_RULE_V1),
)

MODEL = Kinds()
MODEL.add(
    "predictor",
    engine=_ENGINE,
    head=_HEAD,
    steps=Many(STEP),
    rule=_RULE,
    **kept(v1.MODEL.records["predictor"], "engine", "classes", "steps", "rule"),
)
MODEL.add("knn", schema=SCHEMA, **kept(v1.MODEL.records["knn"], "columns", "categories"))
MODEL.add("cascade", stages=Many(MODEL), **kept(v1.MODEL.records["cascade"], "stages"))
MODEL.add("skops", skops=v1.BYTES)
