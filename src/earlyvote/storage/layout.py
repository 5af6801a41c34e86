"""The top-level records of a saved file. The other layout files describe their parts.

Saved models must open in every later release. A new field must therefore be `Added`, with the
value that it has in older models, and any other change needs a migration. Files from version 2 on
are all read with this layout.
"""

from earlyvote.storage.fields import (
    BYTES,
    DOUBLES,
    FLAG,
    FLOAT,
    INDICES,
    N_COLUMNS,
    NAMES,
    PAIR,
    TEXT,
    VALUE,
    Added,
    Array,
    Count,
    Field,
    Kinds,
    Labels,
    Many,
    Maybe,
    Record,
)
from earlyvote.storage.layout_rules import RULE
from earlyvote.storage.layout_schemas import SCHEMA
from earlyvote.storage.layout_scorers import MODEL_FIELDS

# The `provenance` of a predictor says what is known about its conversion.
_PROVENANCE = Record(
    verified=TEXT,  # What was checked against the original, in words.
    unlike=Maybe(TEXT),  # Why the members do not look exchangeable.
    assumed_alike=FLAG,  # Whether nothing shows how the members were trained.
)
_CASCADE_FIELDS: dict[str, Field] = {
    "classes": Labels(),  # The class labels, as in every classifier's head.
    # Each of the constructor's `parameters`: its `name`, its `values`, and whether it `is_list`.
    "parameters": Many(Record(name=TEXT, values=Many(VALUE), is_list=FLAG)),
    # `accuracy_loss`, `accuracy_loss_interval` and `curve` are the estimator's fitted attributes.
    "accuracy_loss": Maybe(FLOAT),
    "accuracy_loss_interval": Maybe(PAIR),
    "curve": Maybe(
        # A TradeOff's `threshold`, `complexity_ratio`, `error_rate`, `alpha` and `beta`.
        Record(
            threshold=Array("float64", ndim=(1, 2)),
            complexity_ratio=DOUBLES,
            error_rate=DOUBLES,
            alpha=FLOAT,
            beta=FLOAT,
        )
    ),
}

MODEL = Kinds()
MODEL.add(
    "predictor",
    **MODEL_FIELDS,
    rule=RULE,
    n_jobs=Maybe(Count(-(2**31))),  # The number of threads.
    provenance=Added(Maybe(_PROVENANCE), None),
)
MODEL.add(
    "knn",
    **_CASCADE_FIELDS,
    schema=SCHEMA,  # The columns, with the categories of the nominal ones.
    # A value is scaled to (value / 2 - `low`) / `span`. A missing value becomes `fill`.
    low=DOUBLES,
    span=DOUBLES,
    fill=DOUBLES,
    rows=Array("float32", ndim=2),  # The scaled training rows, in the order that breaks ties.
    labels=INDICES,  # Each row's index in the classes.
    k=Count(1),  # The number of neighbours.
    # The first stage's `view` of a row: some `columns`, or a projection by `weights`.
    view=Maybe(Record(name=TEXT, columns=Maybe(INDICES), weights=Maybe(Array("float32", ndim=2)))),
    # `threshold`, `n_stages` and `summary` are the estimator's fitted attributes.
    threshold=FLOAT,
    n_stages=Count(1, 2),
    summary=TEXT,
)
MODEL.add(
    "cascade",
    **_CASCADE_FIELDS,
    stages=Many(MODEL),
    # `thresholds` and `costs` are the estimator's fitted attributes.
    thresholds=DOUBLES,
    costs=DOUBLES,
    # The number (`n_features`) and the `names` of the columns that the cascade was fitted on.
    n_features=Maybe(N_COLUMNS),
    names=NAMES,
)
MODEL.add(
    "online",  # An OnlinePredictor. Its account and its rows are never stored.
    predictor=MODEL,  # The original, with the rule or the first stage that was learned.
    # The arguments of `online`: `max_disagreement`, `cost`, the `confidence` of the bound, and
    # whether a refit `guards_classes`.
    max_disagreement=FLOAT,
    confidence=FLOAT,
    guards_classes=FLAG,
    cost=Maybe(FLOAT),
)
MODEL.add("skops", skops=BYTES)  # A cascade's stage that cannot be converted, as a skops file.
