"""A first stage for texts, or for a table with columns of text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from earlyvote.compiler.lower import CompiledModel
from earlyvote.inputs.containers import as_array, is_sparse
from earlyvote.inputs.frames import as_frame, split_columns
from earlyvote.inputs.items import count_items, pick_items
from earlyvote.model.cascade import words
from earlyvote.model.cascade.columns import TableLayout, select
from earlyvote.model.cascade.layout import TextLayout
from earlyvote.model.cascade.stages import Distilled
from earlyvote.model.cascade.text import LONGEST_TEXT, TermTable, TextFeatures, known_shares
from earlyvote.runtime.cascade.distilled import DistilledEngine
from earlyvote.training.distillation.network import Matrix
from earlyvote.training.distillation.search import Candidate
from earlyvote.training.distillation.students import as_model, network_cost
from earlyvote.training.distillation.table import fit_features
from earlyvote.training.distillation.teacher import Targets, Teacher
from earlyvote.training.distillation.text_network import (
    FOR_LABELS,
    FOR_SCORES,
    HIDDEN_UNITS,
    train_text_network,
)

Layout = TableLayout | TextLayout

_FEWEST_TEXTS, _MOST_NGRAMS = 3, 1 << 16
"""An n-gram is kept only if this many different texts have it, so that none gives one text away."""
_MOST_CHARACTERS, _BLOCK_TEXTS = 1 << 24, 1024
_MOST_PASSED_ON, _LEAST_KNOWN = 0.01, 0.5
"""A text is foreign if under half its words are known, unless over 1% of the rows then would be."""
_SAMPLED_ROWS, _DISTINCT_SHARE, _FEWEST_SPACES = 1000, 0.2, 3
_TABLE_SCALE = 0.3  # A standardised column, beside a text's whole vector of norm 1.
_TEXT_COST, _CHARACTER_COST = 5.0, 0.3  # Microseconds.


class TextTeacher(Teacher):
    """Its targets are softer, since the unlikely classes' scores say much about a text."""

    typical_lead, least_probability = 1.5, 1e-12


def text_columns(X: Any, layout: Layout) -> list[int]:
    """Return the positions of the columns of text, among the columns that the stage reads.

    In a table, such a column has many different strings. Either the original is known to vectorize
    them, or they are several words long. Other strings are categories.
    """
    if isinstance(layout, TextLayout):
        return [0]
    if is_sparse(X) or (n_rows := count_items(X)) == 0:
        return []
    sample, places = pick_items(X, np.arange(0, n_rows, 1 + n_rows // _SAMPLED_ROWS)), []
    for place, column in enumerate(split_columns(_seen(sample, layout))):
        if (spec := layout.specs[layout.seen[place]]).kind == "unknown":
            texts = [cell for cell in column.cells().tolist() if isinstance(cell, str) and cell]
            is_long = sum(text.count(" ") for text in texts) >= _FEWEST_SPACES * len(texts)
            if len({*texts}) > _DISTINCT_SHARE * count_items(sample) and (is_long or spec.is_text):
                places.append(place)
    return places


def _seen(X: Any, layout: TableLayout) -> Any:
    return select(X if as_frame(X) else as_array(X, len(layout.specs)), layout.seen)


def train_text_stage(
    X: Any,
    targets: Targets,
    layout: Layout,
    places: Sequence[int],
    pieces: TermTable | None,
    random: np.random.RandomState,
) -> Candidate:
    """``places`` is the result of `text_columns`, and ``pieces`` a pretrained table, if any."""
    features, columns, plain = None, [X], np.empty((len(targets), 0), np.float32)
    if isinstance(layout, TableLayout):
        seen = _seen(X, layout)
        features, block = fit_features(seen, [layout.specs[place] for place in layout.seen])
        plain, by_place = features.encode(block)[0], split_columns(seen)
        columns = [by_place[place].cells().tolist() for place in places]
    texts = [[cell[:LONGEST_TEXT] if isinstance(cell, str) else "" for cell in c] for c in columns]
    lengths = np.sum([[*map(len, column)] for column in texts], axis=0)
    first = len(lengths) - np.cumsum(lengths[::-1]).searchsorted(_MOST_CHARACTERS, "right")
    texts, plain, targets = [column[first:] for column in texts], plain[first:], targets[first:]

    untrained = [
        _fit_column(place, column, pieces, is_in_table=features is not None)
        for place, column in zip(places, texts, strict=True)
    ]
    terms, pooled = zip(*map(_read_column, untrained, texts), strict=True)
    dense = np.hstack([plain, *pooled])
    centres = dense.mean(axis=0)
    spreads = [np.full(part.shape[1], np.sqrt(part.var(axis=0).sum()) or 1) for part in pooled]
    scales = np.concatenate([np.full(plain.shape[1], 1 / _TABLE_SCALE), *spreads], dtype=np.float32)
    network = train_text_network(
        sparse.hstack(terms, format="csr"),
        (dense - centres) / scales,
        targets,
        FOR_LABELS if np.isin(targets, (0, 1)).all() else FOR_SCORES,
        np.random.default_rng(random.randint(2**31 - 1)),
    )

    # The n-grams' vectors are already the hidden units' sums, so they pass through an identity.
    weights = network.by_input[1:] / scales[:, None]
    widths = np.cumsum([part.shape[1] for part in (plain, *pooled)])
    for_table, *for_pieces = np.split(weights, widths[:-1])
    layer = [network.by_input[0] - centres @ weights, for_table]
    for part in for_pieces:
        layer += [part, np.eye(HIDDEN_UNITS, dtype=np.float32)]
    layers = np.vstack(layer), network.output
    vectors = np.split(network.by_term, np.cumsum([part.shape[1] for part in terms])[:-1])
    stage = Distilled(features, as_model(layers), [*map(_with_vectors, untrained, vectors)])
    cost = network_cost([stage.width, HIDDEN_UNITS, targets.shape[1]])
    cost += _TEXT_COST * len(places) + _CHARACTER_COST * float(lengths.mean())
    description = "a network on " + "token embeddings and " * (pieces is not None) + "n-grams"
    return Candidate(DistilledEngine(stage, CompiledModel(stage.model)), description, cost, cost)


def _fit_column(
    place: int, texts: list[str], pieces: TermTable | None, is_in_table: bool
) -> TextFeatures:
    """Choose the n-grams, and which texts are familiar. The n-grams have no vectors yet."""
    distinct, found = list(dict.fromkeys(texts)), []
    for start in range(0, len(distinct), _BLOCK_TEXTS):
        keys, starts = words.hash_ngrams(words.split_words(distinct[start : start + _BLOCK_TEXTS]))
        rows = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        pairs = np.sort(rows << 32 | keys)
        found.append(pairs[np.diff(pairs, prepend=-1) != 0].astype(np.uint32))
    keys, counts = np.unique(np.concatenate(found), return_counts=True)
    kept = np.sort(np.argsort(-counts, kind="stable")[:_MOST_NGRAMS])
    kept = kept[counts[kept] >= _FEWEST_TEXTS]
    rarity = np.log(len(distinct) / counts[kept]) + 1  # The inverse document frequency.
    ngrams = TermTable.quantised(keys[kept], np.empty((len(kept), 0)), rarity)

    known = known_shares(words.split_words(texts), ngrams.keys)
    is_blank = np.isnan(known)
    least_known = min(np.quantile([*known[~is_blank], 1], _MOST_PASSED_ON), _LEAST_KNOWN)
    usual_length = np.quantile([*map(len, texts)], 1 - _MOST_PASSED_ON)
    longest = min(1 << int(2 * usual_length).bit_length(), LONGEST_TEXT)
    takes_blanks = is_in_table and bool(is_blank.mean() > _MOST_PASSED_ON)
    return TextFeatures(place, pieces, ngrams, longest, max(float(least_known), 0.01), takes_blanks)


def _read_column(features: TextFeatures, texts: list[str]) -> tuple[Any, Matrix]:
    """Return the n-grams as a CSR matrix, weighted as `TermTable` does, and the pooled pieces."""
    split, ngrams, pieces = words.split_words(texts), features.ngrams, features.pieces
    terms, starts = words.find_keys(words.hash_ngrams(split), ngrams.keys)
    matrix = sparse.csr_array(
        (ngrams.weights[terms], terms, starts), (len(texts), len(ngrams.keys))
    )
    rows = np.repeat(np.arange(len(texts), dtype=np.int32), np.diff(starts))
    matrix.data /= np.sqrt(np.bincount(rows, matrix.data**2)).astype(np.float32)[rows]
    matrix.sum_duplicates()
    if pieces is None:
        return matrix, np.empty((len(texts), 0), np.float32)
    return matrix, pieces.embed(words.find_pieces(split, pieces.keys))


def _with_vectors(features: TextFeatures, vectors: NDArray[np.float32]) -> TextFeatures:
    keys, weights = features.ngrams.keys, features.ngrams.weights
    return replace(features, ngrams=TermTable.quantised(keys, vectors * weights[:, None], weights))
