"""DuckDB functions give the predictor's answers."""

import importlib
import sys

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import earlyvote as ev
from earlyvote.duckdb import register
from earlyvote.predictor import explainer_of
from tests import query_models as models

NO_EXTENSIONS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
FUNCTIONS = {"predict": "f", "predict_proba": "f_proba"}


@pytest.fixture
def connection():
    with duckdb.connect(config=NO_EXTENSIONS) as connection:
        connection.from_arrow(models.ROWS).create("rows")
        yield connection


def answers(connection, call="f(t)", source="rows"):
    return [row[0] for row in connection.sql(f"SELECT {call} FROM {source} t").fetchall()]


@pytest.mark.parametrize("kind", models.KINDS)
def test_functions_give_the_predictors_answers(connection, kind):
    register(connection, "f", models.fitted(kind)[0])
    expected = models.expected(kind)
    for method, values in expected.items():
        assert answers(connection, f"{FUNCTIONS[method]}(t)") == values
        assert answers(connection, f"{FUNCTIONS[method]}(t)", "(FROM rows WHERE a > 99)") == []
    if "predict_proba" not in expected:
        with pytest.raises(duckdb.CatalogException, match="f_proba"):
            answers(connection, "f_proba(t)")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("text", "VARCHAR"),
        ("objects", "VARCHAR"),
        ("int16", "SMALLINT"),
        ("booleans", "BOOLEAN"),
        ("floats", "FLOAT"),
        ("dates", "DATE"),
        ("times", "TIMESTAMP"),
    ],
)
def test_labels_keep_their_type(connection, kind, name):
    fast, frame = models.with_labels(kind)
    register(connection, "f", fast)
    query = connection.sql("SELECT f(t), f_proba(t) FROM rows t")
    assert list(map(str, query.types)) == [name, "DOUBLE[]"]
    assert answers(connection) == fast.predict(frame).tolist()


@pytest.mark.parametrize("kind", ["pipeline", "lightgbm", "xgboost"])
def test_enums_are_read_by_value(connection, kind):
    register(connection, "f", models.fitted(kind)[0])
    enum = "ENUM('red', 'pink', 'green', 'blue')"
    source = f"(SELECT * REPLACE (colour::{enum} AS colour) FROM rows)"
    assert answers(connection, "f_proba(t)", source) == models.expected(kind)["predict_proba"]


def test_many_batches_of_a_file_on_several_threads(connection, tmp_path):
    pq.write_table(pa.concat_tables([models.ROWS] * 30), tmp_path / "f.pq", row_group_size=2500)
    connection.read_parquet(str(tmp_path / "f.pq")).create_view("file")
    connection.execute("SET threads = 2")
    register(connection, "f", models.fitted("pipeline")[0])
    expected = models.expected("pipeline")["predict_proba"]
    assert answers(connection, "f_proba(t)", "file") == expected * 30


@pytest.mark.parametrize(("kind", "name"), [("forest", "count"), ("lightgbm", "colour")])
def test_a_null_is_a_missing_value(connection, kind, name):
    fast, frame = models.fitted(kind)
    register(connection, "f", fast)
    blank = frame.assign(**{name: frame[name].where(np.zeros(len(frame), bool))})
    # DuckDB 1.1 cannot pass a NULL that has no type to any Arrow function.
    null = "NULL" if int(duckdb.__version__.split(".")[0]) > 1 else "NULL::VARCHAR"
    source = f"(SELECT * REPLACE ({null} AS {name}) FROM rows)"
    assert answers(connection, "f_proba(t)", source) == fast.predict_proba(blank).tolist()


def test_a_null_row_is_a_row_of_missing_values(connection):
    fast, frame = models.fitted("regressor")
    register(connection, "f", fast)
    found = answers(connection, "f(CASE WHEN id % 2 = 0 THEN t END)")
    assert found == fast.predict(frame.where(models.FRAME["id"] % 2 == 0, axis=0)).tolist()


def test_names_ignore_case_and_a_struct_may_be_packed(connection):
    register(connection, "f", models.fitted("regressor")[0])
    found = answers(connection, 'f(struct_pack("COUNT" := count, "A" := a))')
    assert found == models.expected("regressor")["predict"]


@pytest.mark.parametrize("has_own_step", [False, True])
def test_a_model_without_names_takes_columns_in_order(connection, has_own_step):
    fast, labels = models.nameless(has_own_step)
    register(connection, "f", fast, columns=models.NUMBERS)
    register(connection, "g", fast)
    assert answers(connection) == labels
    assert answers(connection, "g(t)", '(SELECT a, "b c", "d.e" FROM rows)') == labels
    assert answers(connection, 'g(row(a, "b c", "d.e"))') == labels
    with pytest.raises(duckdb.Error, match=r"takes 3 columns, but would get 9.*columns=\["):
        answers(connection, "g(t)")


def test_a_model_of_texts_takes_one_column(connection):
    fast, texts, labels = models.for_texts()
    connection.from_arrow(pa.table({"id": range(len(texts)), "text": texts})).create("texts")
    register(connection, "f", fast, columns=["text"])
    assert answers(connection, source="texts") == labels
    assert answers(connection, "f({'text': 'so bad'::ENUM('so bad')})", "range(1)") == ["down"]
    register(connection, "g", fast)
    for source in "texts", "(FROM texts LIMIT 2)":  # As many rows as columns must not pass.
        with pytest.raises(duckdb.Error, match=r"one column of text, name that with columns="):
            answers(connection, "g(t)", source)


def test_a_functions_name_stays_text(connection):
    name = 'it\'s "a" model; -- of 100%'
    register(connection, name, models.fitted("forest")[0])
    quoted = name.replace('"', '""')
    assert answers(connection, f'"{quoted}"(t)') == models.expected("forest")["predict"]


def test_a_name_in_use_is_refused_and_nothing_is_registered(connection):
    fast = models.fitted("forest")[0]
    with pytest.raises(ValueError, match="already has a function named 'ABS'"):
        register(connection, "ABS", fast)
    register(connection, "f", fast)
    connection.remove_function("f")
    connection.remove_function("f_explain")
    with pytest.raises(ValueError, match=r"remove_function\('f_proba'\)"):
        register(connection, "f", fast)
    connection.remove_function("f_proba")
    register(connection, "f", models.fitted("pipeline")[0])
    assert answers(connection) == models.expected("pipeline")["predict"]


def test_errors_name_the_column_and_no_row(connection):
    register(connection, "f", models.fitted("pipeline")[0])
    connection.from_arrow(models.with_row("colour", "pink", 10)).create("odd")
    with pytest.raises(duckdb.Error, match="In X, column 'colour' holds the category 'pink'"):
        answers(connection, source="odd")
    with pytest.raises(duckdb.Error, match=r"lacks 1 .*\['day'\]"):
        answers(connection, source="(SELECT * EXCLUDE (day) FROM rows)")
    with pytest.raises(duckdb.Error, match="'a' has the type list"):
        answers(connection, source="(SELECT * REPLACE (tags AS a) FROM rows)")
    for call in "f(a)", "f(t, a)":
        with pytest.raises(duckdb.Error, match="f takes one whole row"):
            answers(connection, call)


def test_bad_arguments_are_refused(connection):
    fast = models.fitted("forest")[0]
    with pytest.raises(TypeError, match=r"duckdb.connect\(\) returns; got a module"):
        register(duckdb, "f", fast)
    with pytest.raises(TypeError, match="name must be"):
        register(connection, fast, "f")
    with pytest.raises(TypeError, match="Cannot predict with a RandomForestClassifier"):
        register(connection, "f", models.forest())


@pytest.mark.parametrize("package", ["duckdb", "pyarrow"])
def test_a_missing_extra_gives_the_install_command(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "earlyvote.duckdb")
    with pytest.raises(ImportError, match="pip install duckdb pyarrow"):
        importlib.import_module("earlyvote.duckdb")


@pytest.mark.parametrize("kind", models.EXPLAINED)
def test_explain_gives_the_predictors_values(connection, kind):
    register(connection, "f", models.fitted(kind)[0])
    assert answers(connection, "f_explain(t)") == models.explained(*models.fitted(kind))


def test_explain_is_prepared_when_called_and_its_fields_are_distinct(connection):
    frame = models.FRAME[models.NUMBERS].set_axis(["a", "A", "base_value"], axis=1)
    fast = ev.accelerate(models.forest().fit(frame, models.Y == 1))
    register(connection, "f", fast)
    assert "_outputs" not in vars(explainer_of(fast))
    kind = connection.sql("SELECT f_explain(t) FROM rows t").types[0]
    assert [name for name, _ in kind.children] == ["a", "A_", "base_value", "base_value_"]
    register(connection, "g", models.fitted("voting")[0])
    with pytest.raises(duckdb.CatalogException, match="g_explain"):
        answers(connection, "g_explain(t)")
