"""The record of a stopping rule."""

from earlyvote.storage.fields import (
    DOUBLES,
    FLAG,
    FLOAT,
    PAIR,
    TEXT,
    VALUE,
    Added,
    Array,
    Choice,
    Count,
    Many,
    Maybe,
    Record,
    Scalar,
)

# A decision threshold. The class at the index `place` wins where its probability is at least
# `value`. With `on_margin`, its margin is compared instead.
THRESHOLD = Record(value=FLOAT, place=Count(0, 1), on_margin=FLAG)

# What the kernels follow. At check k, let top and second be a row's two largest tallies. Every
# row stops at the last check. One that passes no test there gets the label that the original's
# own arithmetic gives.
_BOUNDARY = Record(
    order=Array("int32"),  # The members, in the order in which they are asked.
    checks=Array("int32"),  # The numbers of members after which rows are tested.
    margins=DOUBLES,  # A row stops if top - second > margins[k].
    # It also stops if top >= `enough`[k, ceil(second)]. The last column repeats, and 2**31 - 1
    # means never.
    enough=Array("int32", ndim=2),
    # It also stops if top >= `too_few_below`[k, second], and the exact probability of another
    # label (Eq. 2 of the first paper) is within the `budget`.
    too_few_below=Maybe(Array("int32", ndim=2)),
    budget=FLOAT,
    max_voted=Count(1),  # But not if the row has votes in more classes than this.
    # `cuts` replace those tests. There are two for each edge e between classes or bands. A row
    # stops if, for every e, its last score is below cuts[k, 2e] or above cuts[k, 2e + 1]. Its
    # class is the number of edges that it is above.
    cuts=Maybe(Array("float64", ndim=2)),
    # `ceilings` has one entry for each class. A learned stage does not answer a row for which it
    # gives a class that probability or more.
    ceilings=Added(Maybe(DOUBLES), None),
    # A row that does not stop drops class c if its score is more than `max_deficits`[k, c] behind
    # top. Later checks ignore that class.
    max_deficits=Added(Maybe(Array("float64", ndim=2)), None),
    threshold=Maybe(THRESHOLD),
)

# The rule of top_k. A row's merit is its score, or minus its score if the lowest are best.
_RANKING = Record(
    k=Scalar(int, float),  # The number of rows to find in a group, or their share.
    largest=FLAG,  # Whether the highest scores are best.
    # `drops`: at each of its `checks`, a row is dropped if its merit is below that entry of
    # `floors`, or more than that entry of `gaps` behind the k-th best in its group.
    drops=Record(checks=Array("int32"), gaps=DOUBLES, floors=DOUBLES),
    sizes=PAIR,  # The exact rule runs for a group whose size is outside this range.
    least_merit=FLOAT,  # It also runs for a group whose k-th best merit ends below this.
)

# One class on the testing rows: its `label`, and the attributes of a ClassChanges (`n_rows`,
# `n_lost`, `n_gained`, `lost_bound` and `gained_bound`).
_ROW_COUNT = Count(0, 2**63 - 1)
_CLASS_CHANGES = Record(
    label=VALUE,
    n_rows=_ROW_COUNT,
    n_lost=_ROW_COUNT,
    n_gained=_ROW_COUNT,
    lost_bound=Maybe(FLOAT),
    gained_bound=Maybe(FLOAT),
)

# The attributes of a Rule, which that class documents: `kind`, `confidence`, `notes`,
# `max_disagreement`, `n_rows`, `disagreement`, `bound`, `bands`, `per_class` and `by_class`.
RULE = Record(
    kind=Choice("bayesian", "exact", "calibrated", "full"),
    confidence=FLOAT,
    notes=Many(TEXT, tuple),
    max_disagreement=Maybe(FLOAT),
    n_rows=Maybe(Count(1, 2**63 - 1)),
    disagreement=Maybe(FLOAT),
    bound=Maybe(FLOAT),
    bands=Added(Maybe(Many(FLOAT, tuple)), None),
    per_class=Added(Scalar(bool, str, type(None)), None),
    by_class=Added(Many(_CLASS_CHANGES), ()),
    boundary=_BOUNDARY,  # When a row stops.
    ranking=Added(Maybe(_RANKING), None),  # When top_k drops a row.
)
