"""Every kind of head that can be stored. A new head is one class, and one entry in `HEADS`."""

from collections.abc import Iterator
from functools import cache

from earlyvote.model.heads.bands import BandHead
from earlyvote.model.heads.classes import MarginHead, VoteHead
from earlyvote.model.heads.head import Head
from earlyvote.model.heads.numbers import IsolationHead, NumberHead
from earlyvote.storage.fields import (
    BYTES,
    DOUBLES,
    FLAG,
    FLOAT,
    FLOAT_TYPES,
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
    Record,
    Registry,
)


def _heads() -> Iterator[Kind[Head]]:
    yield from HEADS
    yield from _rarer_heads()


# A head's class gets each field as a keyword argument. Fields of these three types are first
# turned into objects: a head, a tuple of heads, and a Link.
HEAD = Registry(_heads)
INNER_HEADS = Many(HEAD)
LINK = Record(
    kind=TEXT,  # Names the function that is applied to the margins: see model/heads/links.py.
    scale=FLOAT,  # Multiplies the margin inside a logistic function.
    # A margin is raw score / `divisor` * `gain` + `bias`. The bias has one number for each raw
    # score, or is empty.
    divisor=FLOAT,
    gain=Added(FLOAT, 1.0),
    bias=Added(Many(FLOAT, tuple), ()),
)

_MARGINS: dict[str, Field] = {
    "n_margins": Count(1, 1 << 24),  # The number of raw scores.
    "dtype": Choice(*FLOAT_TYPES),  # Their precision.
    "link": LINK,  # Turns them into probabilities or numbers.
}
_FLOAT_ARRAY = Array("float32", "float64")

HEADS: list[Kind[Head]] = [
    Kind(
        VoteHead,  # There is one raw score for each class.
        classes=Labels(),
        total=Maybe(FLOAT),  # Scores are divided by this or, if it is null, by the row's sum.
        dtype=Added(Choice(*FLOAT_TYPES), "float64"),  # That of the probabilities.
    ),
    Kind(
        MarginHead,
        classes=Labels(),
        **_MARGINS,
        # `label_by`: the largest probability wins, or the largest margin. A single margin selects
        # the second class if it is above `cut`; with "margin_from_zero", 0 selects it too.
        label_by=Choice("probability", "margin", "margin_from_zero"),
        cut=Added(FLOAT, 0.0),
        # The decision function, if there is one, is the raw scores over `decision_divisor`.
        decision_divisor=Added(Maybe(FLOAT), None),
        labels_as_column=Added(FLAG, False),  # Whether labels have the shape (n_rows, 1).
        # With `labels_as_flags` and no threshold, each probability above 0.5 sets a flag.
        labels_as_flags=Added(FLAG, False),
    ),
    # The inner `head` returns a score, which is cut into bands at the `edges`.
    Kind(BandHead, classes=Labels(), head=HEAD, edges=DOUBLES),
    # `ranks` says whether the original is a ranker.
    Kind(NumberHead, **_MARGINS, ranks=FLAG),
    # score_samples is -2 ** (-raw score / `usual_depth`). A row below `offset` is an outlier.
    Kind(IsolationHead, usual_depth=FLOAT, offset=FLOAT),
]


@cache
def _rarer_heads() -> list[Kind[Head]]:
    """Most models load without importing these."""
    from earlyvote.model.heads.decisions import DecisionHead
    from earlyvote.model.heads.several import (
        ConstantHead,
        FlagsHead,
        MeanHead,
        OneVsRestHead,
        OutputsHead,
    )
    from earlyvote.model.heads.staged import StagedHead
    from earlyvote.model.heads.targets import TargetHead

    return [
        # The raw scores are a linear classifier's decision function. The `curve` turns each into a
        # probability, and a row's are then divided by their sum. With null, there are none.
        Kind(DecisionHead, classes=Labels(), curve=Maybe(Choice("logistic", "modified_huber"))),
        # The raw scores are the original's probabilities, if the original `has_probabilities`.
        Kind(StagedHead, classes=Labels(), has_probabilities=FLAG),
        Kind(
            TargetHead,  # It undoes a transformation of the target, after the inner head.
            head=HEAD,
            operations=Many(TEXT, tuple),  # Names of NumPy functions, which are applied in turn.
            operands=Many(_FLOAT_ARRAY, tuple),  # One array for each operation.
            transformer=Maybe(BYTES),  # In place of those two, the transformer as a skops file.
            is_flat=FLAG,  # Whether the target was 1-D.
        ),
        # In the next three kinds, each of the inner `heads` takes the next of the raw scores.
        Kind(OutputsHead, heads=INNER_HEADS),  # Each head answers for one column.
        Kind(MeanHead, heads=INNER_HEADS, weights=Maybe(_FLOAT_ARRAY)),
        Kind(
            OneVsRestHead,
            heads=INNER_HEADS,
            classes=Labels(),
            # It `gives` one label, or flags in an array or in a sparse matrix of this type.
            gives=Choice("label", "flags", "csr_matrix", "csc_matrix", "csr_array", "csc_array"),
            last_wins=FLAG,  # Whether the last class wins a tie.
        ),
        # An inner head of "one_vs_rest" that takes no raw score, and always returns its `flag`.
        Kind(ConstantHead, flag=Count(0, 1)),
        Kind(
            FlagsHead,  # A row can have several labels, each with its own margin.
            classes=Labels(),
            **_MARGINS,
            flag_dtype=Choice("float64", "int64"),  # The dtype of the flags.
            # A margin above the `cut` sets a flag. With null, a probability above 0.5 does.
            cut=Maybe(FLOAT),
        ),
    ]
