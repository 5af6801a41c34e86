"""Every kind of scorer that can be stored. A new scorer is one class, and one entry here."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from earlyvote.model.model import Scorer
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.steps.base import Step
from earlyvote.storage.fields import (
    BYTES,
    DOUBLES,
    FLAG,
    FLOAT,
    FLOAT_TYPES,
    INDICES,
    N_COLUMNS,
    TEXT,
    Added,
    Array,
    Choice,
    Count,
    Field,
    Kind,
    Labels,
    Many,
    Maybe,
    PickleOnly,
    Record,
    Registry,
)
from earlyvote.storage.layout_heads import HEAD
from earlyvote.storage.layout_rules import THRESHOLD
from earlyvote.storage.layout_schemas import COLUMN_SPEC, SCHEMA
from earlyvote.support.aliases import NUMBER_TYPES


def _steps() -> list[Kind[Step]]:
    from earlyvote.storage.layout_steps import STEPS  # A model without steps loads without them.

    return STEPS


STEP = Registry(_steps)
SCORER: Registry[Scorer] = Registry(lambda: _scorers())

# A model. Some scorers hold further models, as their `parts`.
MODEL_FIELDS: dict[str, Field] = {
    "engine": SCORER,
    "head": HEAD,
    "steps": Many(STEP),
    "skops": Maybe(BYTES),  # If a step cannot be converted: the list of all the transformers.
    # If dicts can reach the user's own code, `example_types` has the `name` and the `type` of each
    # of the example's columns. A type is pandas's name for it, or "object or None".
    "example_types": Added(Many(Record(name=TEXT, type=TEXT)), ()),
}

# A linear leaf adds its entry of `constants`, plus its `factors` times the row's values in its
# `columns`. Those two lie between its entry of `starts` and the next. If one of the values is NaN,
# the leaf adds its plain value instead.
_SLOPES = Record(constants=DOUBLES, starts=INDICES, columns=Array("int32"), factors=DOUBLES)

# Each tree's nodes are in breadth-first order, so the children of its k-th split are its nodes
# 2k + 1 and 2k + 2, and no links are stored. The trees of the first scores come first, member by
# member.
_TREES = Record(
    n_features=N_COLUMNS,
    starts=INDICES,  # Each tree's first node, and then the number of nodes.
    feature=Array("int32"),  # Per node: the column that a split reads, or -1 for a leaf.
    threshold=Array(*FLOAT_TYPES),  # Per node: a greater value goes right.
    missing_right=Array("bool"),  # Per node: whether NaN goes right.
    n_members=Count(1),  # A forest's trees, or the boosting rounds.
    intercept=Array(*FLOAT_TYPES),  # Where each score starts. Its dtype is that of the sums.
    value_row=Array("int32"),  # Per node: a leaf's row in the values.
    values=Array(*FLOAT_TYPES, ndim=2),  # What leaves add: a column for each score of a tree.
    are_votes=FLAG,  # Whether each tree shares out one vote. Values then start with the identity.
    # `reach` is, per node, the share of its tree's training rows that came to it, or is empty. It
    # changes no answer. Up to version 3, the rows are counted by weight.
    reach=Array("float32"),
    # The `categories` that go right. A node's lie between its entry of `category_starts` and the
    # next. Both may be empty.
    category_starts=INDICES,
    categories=Array("int32"),
    category_floor=FLOAT,  # A value above this is truncated to a category. Any other is in none.
    # `offsets` says what a base_margin does.
    offsets=Added(Choice("refused", "replace the intercept", "follow the sum"), "refused"),
    slopes=Added(Maybe(_SLOPES), None),  # Linear leaves.
    # `hash_seeds` is per node, or empty. Where a seed is not 0, category c goes right if
    # lowbias32(seed XOR c) is even, and a value in no category goes where NaN does.
    hash_seeds=Added(Array("uint32"), np.empty(0, np.uint32)),
    rows_per_tree=Added(Count(), 0),  # A tree's distinct training rows on average; 0 if unknown.
    # `aggregation` is "averaging" for a forest. Up to version 3, only its `reach` shows that.
    aggregation=Added(Choice("averaging", "boosting"), None),
    # `leaf_cover` is, per leaf, the training weight by which the original's SHAP values weight it.
    # A split's is the sum of its children's. It is empty if unknown.
    leaf_cover=Added(Array("float32", "uint8", "uint16", "uint32"), np.empty(0, np.uint8)),
)

# The first axis of each array is the member.
_NETWORKS = Record(
    features=Array("int64", ndim=2),  # The column behind each input.
    # An input is (value - `means`) / `scales`. Both are empty if nothing is scaled.
    means=Array("float64", ndim=(2, 1)),
    scales=Array("float64", ndim=(2, 1)),
    narrow=FLAG,  # Whether those two are first rounded to the rows' precision.
    # Each of the `layers` is (n_members, 1 + n_inputs, n_outputs), with the biases first. The last
    # returns a logit for each class.
    layers=Many(Array(*FLOAT_TYPES, ndim=3), tuple),
    activation=TEXT,  # One of identity, relu, logistic and tanh.
    soft=FLAG,  # Whether members vote with their probabilities.
    bagged=FLAG,  # Whether those are summed as float64.
)

_NEIGHBOURS = Record(
    X=Array(*NUMBER_TYPES, ndim=2),  # The training rows: finite, in the original's dtype.
    labels=Array("int32"),  # Each row's index in the head's classes. Every class occurs.
    k=Count(1),  # The number of neighbours, at most that of the rows.
    weights=Choice("uniform", "distance"),
    metric=Choice("euclidean", "l2", "sqeuclidean"),  # As in KNeighborsClassifier.
    algorithm=Choice("brute", "kd_tree", "ball_tree"),  # The one that the fit chose.
    leaf_size=Count(1),  # That of the search tree. Brute force ignores it.
)

_MEMBER = Record(
    name=TEXT,
    method=Choice("predict", "predict_proba"),  # The method to call.
    features=Maybe(INDICES),  # The columns that the member takes.
    places=Maybe(INDICES),  # The class index of each of its scores.
)
_ENSEMBLE = Record(
    members=Many(_MEMBER),
    labels=Labels(),  # What the members call each class.
    # `soft`, `outputs`, `weights` and `batch_size` come from the arguments of accelerate.
    soft=FLAG,
    outputs=Maybe(Choice("logits", "probabilities")),
    weights=Maybe(DOUBLES),
    batch_size=Maybe(Count(1, 2**63 - 1)),
    schema=Maybe(SCHEMA),  # Set if all the members take the same table.
    bagged=FLAG,  # Whether members get an array, even if the user passes a frame.
    plain=FLAG,  # Whether no member has steps that could produce NaN.
)

_CALIBRATOR = Record(
    method=Choice("sigmoid", "isotonic", "temperature"),
    n_classes=Count(1, 1 << 20),  # The number of classes.
    places=INDICES,  # The class index that each curve is for.
    # Each of the `curves` has two rows: a slope and an offset, knots and their values, or the
    # inverse temperature twice.
    curves=Many(Array(*FLOAT_TYPES, ndim=2), tuple),
    # With `takes_logits`, it reads probabilities and never margins. Unless it is isotonic, it
    # takes their logits, as scikit-learn does from 1.10.
    takes_logits=Added(FLAG, False),
    # With `weighs_knots`, a float32 isotonic curve is a weighted mean of two knots' values, as in
    # SciPy from 1.18.
    weighs_knots=Added(FLAG, False),
)

# The input of a learned stage. Each array has one entry for each column of the schema.
_STAGE_FEATURES = Record(
    schema=SCHEMA,  # The columns that are neither costly nor unused.
    # For each of these columns, the schema holds 32-bit BLAKE2b hashes in place of the values.
    # `hashing` says what was hashed.
    hashed=Added(
        Many(Record(column=Count(), hashing=Choice("of the value", "of CatBoost's hash"))), ()
    ),
    # `lows`, `highs` and `has_gaps` say which values are familiar: the range that was seen, and
    # whether missing values were.
    lows=DOUBLES,
    highs=DOUBLES,
    has_gaps=Array("bool"),
    # A number is standardized by its entries of `centres` and `scales`.
    centres=DOUBLES,
    scales=DOUBLES,
    n_flags=INDICES,  # The number of categories that are one-hot encoded.
)

# A text's vector is the sum of its terms' vectors, over the Euclidean norm of their `weights`.
_TERMS = Record(
    keys=Array("uint32"),  # The terms' ascending hashes, as in model/cascade/words.py.
    # A term's vector is its row of `codes` times its entry of `scales`.
    codes=Array("int8", ndim=2),
    scales=Array("float32"),
    weights=Array("float32"),
)
# What a learned stage reads of one column of text.
_STAGE_TEXT = Record(
    column=Count(),  # Its position in the schema of the stage's features, or 0.
    pieces=Maybe(_TERMS),  # Pretrained embeddings of the pieces of words.
    ngrams=_TERMS,  # Learned vectors of common n-grams.
    longest=Count(),  # The most characters in a familiar text.
    least_known=FLOAT,  # The lowest share of a familiar text's words that are among the n-grams.
    takes_blanks=FLAG,  # Whether a missing text, or one without words, is familiar.
)

_TREE_SCORER = Kind(TreeScorer, schema=SCHEMA, trees=_TREES)


def _scorers() -> Iterator[Kind[Scorer]]:
    yield _TREE_SCORER
    yield from _other_scorers()  # Trees load without importing these.


@cache
def _other_scorers() -> list[Kind[Scorer]]:
    from earlyvote.model.scorers.cascade import Cascade
    from earlyvote.model.scorers.ensembles import Combination, SideBySide
    from earlyvote.model.scorers.linear import LinearScorer
    from earlyvote.model.scorers.members import MemberScorer, TorchScorer
    from earlyvote.model.scorers.neighbours import NeighbourScorer
    from earlyvote.model.scorers.networks import NetworkScorer

    return [
        # `weights` has a row for each column, and `intercepts` an entry for each raw score. A score
        # is the sum of value times weight, from the first column to the last, plus the intercept.
        Kind(LinearScorer, schema=SCHEMA, weights=Array("float64", ndim=2), intercepts=DOUBLES),
        Kind(NetworkScorer, schema=SCHEMA, networks=_NETWORKS),
        # `fitted` is what a KNeighborsClassifier holds after its fit.
        Kind(NeighbourScorer, schema=SCHEMA, fitted=_NEIGHBOURS),
        # `skops` is the list of estimators, and the `ensemble` says how they vote.
        Kind(MemberScorer, skops=BYTES, ensemble=_ENSEMBLE),
        PickleOnly(TorchScorer, ensemble=_ENSEMBLE),
        Kind(
            Combination,  # A vote whose members are converted models, each with a `calibrator`.
            ensemble=_ENSEMBLE,
            parts=Many(Record(**MODEL_FIELDS, calibrator=Maybe(_CALIBRATOR))),
        ),
        # The raw scores are those of the parts, one after another.
        Kind(SideBySide, parts=Many(Record(**MODEL_FIELDS))),
        Kind(
            Cascade,  # A distilled stage and the original. The rule's first margin is its gap.
            # The `layout` of the original's input: `specs` for each column, the indices of the
            # `costly` ones, and whether a frame's columns are found `by_name`, in any order.
            # It has no `specs` if the input is a sequence of texts.
            layout=Record(specs=Many(COLUMN_SPEC), costly=Many(Count()), by_name=FLAG),
            features=Maybe(_STAGE_FEATURES),  # Null for texts, or if the original runs alone.
            texts=Added(Many(_STAGE_TEXT), ()),  # Their features follow the table's own.
            # The learned stage's model, if there is one. Then the original's, if it was converted.
            parts=Many(Record(**MODEL_FIELDS)),
            # Otherwise the original is `foreign`: its `model` is a skops file, or is null if
            # the user passes it to `load`.
            foreign=Maybe(
                Record(model=Maybe(BYTES), classes=Labels(), batch_size=Maybe(Count(1, 2**63 - 1)))
            ),
            threshold=Maybe(THRESHOLD),  # The original's decision threshold.
        ),
    ]
