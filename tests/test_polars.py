"""Polars expressions give the predictor's answers in eager, lazy and streaming queries."""

import importlib
import sys

import numpy as np
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import earlyvote as ev
import earlyvote.polars as ev_polars
from earlyvote.polars import predict, predict_proba
from tests import query_models as models

ROWS = pl.from_arrow(models.ROWS)
IS_OLD = tuple(map(int, pl.__version__.split(".")[:2])) < (1, 25)
STREAMING = {"streaming": True} if IS_OLD else {"engine": "streaming"}
# Older releases wrap the error that a function raises.
REFUSALS = ValueError, TypeError, pl.exceptions.ComputeError


def answers(expression, rows=ROWS):
    return rows.select(expression).to_series().to_list()


@pytest.mark.parametrize("kind", models.KINDS)
def test_every_kind_of_query_gives_the_predictors_answers(kind):
    for method, expected in models.expected(kind).items():
        expression = getattr(ev_polars, method)(models.fitted(kind)[0]).alias("answer")
        lazy = pl.concat([ROWS[:100].lazy(), ROWS[100:].lazy()]).with_columns(expression)
        empty = ROWS.clear().with_columns(expression)
        assert (len(empty), empty.schema) == (0, lazy.collect_schema())
        for result in ROWS.with_columns(expression), lazy.collect(), lazy.collect(**STREAMING):
            assert result.schema == empty.schema
            assert result["answer"].to_list() == expected


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("text", pl.String),
        ("objects", pl.String),
        ("int16", pl.Int16),
        ("booleans", pl.Boolean),
        ("floats", pl.Float32),
        ("dates", pl.Date),
        ("times", pl.Datetime("us")),
    ],
)
def test_labels_keep_their_type(kind, dtype):
    fast, frame = models.with_labels(kind)
    lazy = ROWS.lazy().select(predict(fast), predict_proba(fast))
    assert lazy.collect_schema() == {"prediction": dtype, "probability": pl.List(pl.Float64)}
    assert lazy.collect().schema == lazy.collect_schema()
    assert lazy.collect()["prediction"].to_list() == fast.predict(frame).tolist()


@pytest.mark.parametrize("kind", ["pipeline", "lightgbm", "xgboost"])
@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["red", "pink", "green", "blue"])])
def test_categories_are_read_by_value(kind, dtype):
    rows = ROWS.with_columns(pl.col("colour").cast(dtype))
    found = answers(predict_proba(models.fitted(kind)[0]), rows)
    assert found == models.expected(kind)["predict_proba"]


@pytest.mark.parametrize(("kind", "name"), [("forest", "count"), ("lightgbm", "colour")])
def test_a_column_of_bare_nulls_is_missing(kind, name):
    fast, frame = models.fitted(kind)
    blank = frame.assign(**{name: frame[name].where(np.zeros(len(frame), bool))})
    rows = ROWS.with_columns(pl.lit(None).alias(name))
    assert answers(predict_proba(fast), rows) == fast.predict_proba(blank).tolist()


@pytest.mark.parametrize(("kind", "n_read"), [("pipeline", 4), ("lightgbm", 3)])
def test_only_the_needed_columns_are_read_from_a_file(kind, n_read, tmp_path):
    ROWS.write_parquet(tmp_path / "rows.parquet")
    lazy = pl.scan_parquet(tmp_path / "rows.parquet").select(predict(models.fitted(kind)[0]))
    assert f"PROJECT {n_read}/{ROWS.width} COLUMNS" in lazy.explain()
    assert lazy.collect(**STREAMING).to_series().to_list() == models.expected(kind)["predict"]


@pytest.mark.skipif(IS_OLD, reason="Its streaming engine cannot write a Python function's result.")
def test_a_streaming_query_hands_over_a_part_of_the_rows_at_a_time(tmp_path, monkeypatch):
    fast, sizes, original = models.fitted("forest")[0], [], ev.Predictor.predict
    pl.concat([ROWS] * 10).write_parquet(tmp_path / "rows.parquet", row_group_size=len(ROWS))
    monkeypatch.setattr(
        ev.Predictor, "predict", lambda f, X: sizes.append(len(X)) or original(f, X)
    )
    with pl.Config(streaming_chunk_size=len(ROWS)):
        lazy = pl.scan_parquet(tmp_path / "rows.parquet").select(predict(fast))
        lazy.sink_parquet(tmp_path / "answers.parquet")
    assert max(sizes) < sum(sizes) == 10 * len(ROWS)


def test_an_expression_works_in_filters_and_groups():
    expression, labels = predict(models.fitted("forest")[0]), models.expected("forest")["predict"]
    assert len(ROWS.lazy().filter(expression == "low").collect()) == labels.count("low")
    groups = ROWS.group_by("day").agg((expression == "low").sum())
    assert groups["prediction"].sum() == labels.count("low")


@pytest.mark.parametrize("has_own_step", [False, True])
def test_a_model_without_names_takes_columns_in_order(has_own_step):
    fast, labels = models.nameless(has_own_step)
    assert answers(predict(fast, columns=models.NUMBERS)) == labels
    assert answers(predict(fast), ROWS.select(models.NUMBERS)) == labels
    with pytest.raises(REFUSALS, match=r"takes 3 columns, but would get 4.*columns=\["):
        answers(predict(fast), ROWS.select("id", "a", "b c", "count"))


def test_a_model_of_texts_takes_one_column():
    fast, texts, labels = models.for_texts()
    rows = pl.DataFrame({"id": range(len(texts)), "text": texts})
    assert answers(predict(fast, columns=["text"]), rows) == labels
    with pytest.raises(REFUSALS, match="'text' has a null"):
        answers(predict(fast, columns=["text"]), rows.with_columns(pl.col("text").shift()))


@pytest.mark.skipif(IS_OLD, reason="It cannot select such a column at all.")
def test_a_name_is_not_taken_for_a_pattern():
    fast, labels = models.nameless()
    names = ["*", "^a.*$", "ab"]
    rows = pl.DataFrame(dict(zip(names, ROWS.select(models.NUMBERS), strict=True)))
    assert answers(predict(fast, columns=names), rows) == labels


def test_a_step_that_was_written_for_polars_gets_polars():
    step = FunctionTransformer(lambda X: X.with_columns(twice=2 * pl.col("a")))
    rows = ROWS.select(models.NUMBERS)
    model = make_pipeline(step, models.forest()).fit(rows, models.Y)
    assert answers(predict(ev.accelerate(model))) == model.predict(rows).tolist()


def test_fitting_again_does_not_change_an_expression():
    frame = models.FRAME[models.NUMBERS]
    cascade = ev.CascadeClassifier([models.forest()], [], [1]).fit(frame, models.Y)
    expression, labels = predict(cascade), cascade.predict(frame).tolist()
    cascade.fit(frame, 2 - models.Y)
    assert answers(expression) == labels


def test_errors_name_the_column_and_no_row():
    expression = predict(models.fitted("pipeline")[0])
    with pytest.raises(REFUSALS, match="column 'colour' holds the category 'pink'") as caught:
        answers(expression, pl.from_arrow(models.with_row("colour", "pink")))
    assert "row " not in str(caught.value)
    with pytest.raises(pl.exceptions.ColumnNotFoundError, match="colour"):
        ROWS.lazy().drop("colour").select(expression).collect()
    with pytest.raises(REFUSALS, match="'a' has the type List"):
        answers(expression, ROWS.with_columns(a="tags"))
    with pytest.raises(REFUSALS, match=r"lacks 1 .*\['b_c'\]"):
        answers(predict(models.fitted("lightgbm")[0]), ROWS.drop("b c"))


def test_a_frame_with_none_of_the_respelled_columns_is_refused():
    fast = ev.accelerate(
        LGBMRegressor(n_estimators=2, verbose=-1).fit(models.FRAME[["b c"]], models.Y)
    )
    assert answers(predict(fast)) == fast.predict(models.FRAME[["b c"]]).tolist()
    with pytest.raises(REFUSALS, match=r"lacks 1 .*\['b_c'\]"):
        answers(predict(fast), ROWS.drop("b c"))


def test_bad_arguments_are_refused_before_any_query():
    nameless = models.nameless()[0]
    with pytest.raises(TypeError, match="Cannot predict with a RandomForestClassifier"):
        predict(models.forest())
    with pytest.raises(TypeError, match="no predict_proba"):
        predict_proba(models.fitted("regressor")[0])
    with pytest.raises(ValueError, match="Leave columns out"):
        predict(models.fitted("forest")[0], columns=["a"])
    with pytest.raises(TypeError, match="list of column names"):
        predict(nameless, columns="a")
    with pytest.raises(ValueError, match="takes 3 columns, but would get 1"):
        predict(nameless, columns=["a"])
    with pytest.raises(ValueError, match="a column twice"):
        predict(nameless, columns=["a", "a", "id"])
    with pytest.raises(TypeError, match="labels have several"):
        predict(ev.accelerate([len], classes=np.array([1, "a"], object)))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    monkeypatch.delitem(sys.modules, "earlyvote.polars")
    with pytest.raises(ImportError, match="pip install polars"):
        importlib.import_module("earlyvote.polars")


@pytest.mark.parametrize("kind", models.EXPLAINED)
def test_explain_gives_the_predictors_values(kind):
    fast, frame = models.fitted(kind)
    lazy = ROWS.lazy().select(ev_polars.explain(fast))
    assert ROWS.clear().select(ev_polars.explain(fast)).schema == lazy.collect_schema()
    assert lazy.collect(**STREAMING)["explanation"].to_list() == models.explained(fast, frame)


def test_explain_names_fields_by_the_given_columns_and_refuses_at_once():
    fast, rows = models.nameless()[0], models.FRAME[models.NUMBERS].to_numpy()
    found = answers(ev_polars.explain(fast, columns=models.NUMBERS))
    assert found == models.explained(fast, rows, models.NUMBERS)
    for kind in "voting", "cascade":
        with pytest.raises(TypeError, match="Cannot explain"):
            ev_polars.explain(models.fitted(kind)[0])
