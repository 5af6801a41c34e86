import importlib
import os
import shutil
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

import earlyvote as ev
from tests import cluster_models as models
from tests.helpers import ROOT, mixed_table
from tests.importers.numbers import kinds
from tests.query_models import explained

pytest.importorskip("pyspark", reason="needs the spark extra")
from pyspark.sql import SparkSession, functions

from earlyvote.spark import explain, predict, predict_proba

HAS_JAVA = shutil.which("java") or os.environ.get("JAVA_HOME")
pytestmark = [
    pytest.mark.skipif(not HAS_JAVA, reason="Spark needs Java"),
    pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas:FutureWarning"),
]
FRAME, Y = models.numbers()


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",  # It starts sooner.
        "spark.sql.execution.arrow.pyspark.enabled": "true",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "2500",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        "spark.executorEnv.PYTHONPATH": str(ROOT),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session:
            yield session


def spread(spark, frame):
    return spark.createDataFrame(frame.assign(id=range(len(frame))))


def labels_of(result):
    return [label for _, label in sorted(result.select("id", "prediction").collect())]


def test_columns_are_found_by_name_and_the_others_are_kept(spark):
    original = models.forest().fit(FRAME[:300], np.array(["007", "NA", "x"])[Y[:300]])
    fast = ev.accelerate(original, confidence=0.8)
    assert (fast.predict(FRAME) != original.predict(FRAME)).any()
    data = spread(spark, FRAME[models.NAMES[::-1]]).withColumn("tags", functions.array("id"))
    result = predict(fast, data)
    assert result.dtypes == [*data.dtypes, ("prediction", "string")]
    assert labels_of(result) == fast.predict(FRAME).tolist()


@pytest.mark.parametrize("y", [Y == 1, Y])
def test_explain_adds_a_struct_with_the_frames_own_names(spark, y):
    fast = ev.accelerate(LGBMClassifier(n_estimators=3, verbose=-1).fit(FRAME, y))
    result = explain(fast, spread(spark, FRAME[:50])).select("id", "explanation")
    found = [row.asDict() for _, row in sorted(result.collect())]
    assert found == explained(fast, FRAME[:50], models.NAMES)


def test_probabilities_are_added_beside_labels(spark):
    original = XGBClassifier(n_estimators=5, n_jobs=1).fit(FRAME, Y)
    fast = ev.accelerate(original)
    result = predict_proba(fast, predict(fast, spread(spark, FRAME)))
    assert result.dtypes[-2:] == [("prediction", "bigint"), ("probability", "array<double>")]
    shares = [row for _, row in sorted(result.select("id", "probability").collect())]
    np.testing.assert_allclose(shares, original.predict_proba(FRAME), atol=1e-6)
    with pytest.raises(ValueError, match="already has a column named 'probability'"):
        predict_proba(fast, result)


def test_a_saved_pipeline_with_empty_partitions_missing_cells_and_an_unused_column(spark, tmp_path):
    pipeline, frame = models.text_pipeline()
    ev.accelerate(pipeline, confidence=1.0).save(tmp_path / "model.ev")
    data = spread(spark, frame.drop(columns="noise"))
    assert data.where("colour is null").count() == frame["colour"].isna().sum()
    data = data.repartition(5, data.id % 2)
    assert data.select(functions.spark_partition_id()).distinct().count() < 5
    fast = ev.load(tmp_path / "model.ev")
    assert "blank" in pipeline.predict(frame)
    assert labels_of(predict(fast, data)) == pipeline.predict(frame).tolist()
    assert labels_of(predict(fast, data.where("id < 0"))) == []


@pytest.mark.parametrize(
    ("labels", "kind"), [(Y.astype(np.uint8), "bigint"), (Y > 0, "boolean"), (Y * 1.0, "double")]
)
def test_a_model_without_names_and_each_type_of_label(spark, labels, kind):
    X = FRAME.to_numpy().round(2)
    original = HistGradientBoostingClassifier(max_iter=5).fit(X, labels)
    decimals = pd.DataFrame(X, columns=models.NAMES).assign(a=[Decimal(str(v)) for v in X[:, 0]])
    result = predict(ev.accelerate(original), spread(spark, decimals), columns=models.NAMES)
    assert result.dtypes[-1] == ("prediction", kind)
    assert labels_of(result) == original.predict(X).tolist()


def test_lightgbm_with_categories_and_spaces_in_names(spark):
    lightgbm = pytest.importorskip("lightgbm")
    frame, y = mixed_table()
    frame = frame[["size", "colour"]].rename(columns={"size": "its size"})
    typed = frame.astype({"colour": "category"})
    original = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(typed, y)
    result = predict(ev.accelerate(original), spread(spark, frame))
    assert labels_of(result) == original.predict(typed).tolist()


def test_a_cascade_on_text(spark):
    frame = models.text_pipeline()[1]
    knn = ev.TwoStageKNNClassifier(selector=None).fit(frame, Y[: len(frame)])
    assert labels_of(predict(knn, spread(spark, frame))) == knn.predict(frame).tolist()


def test_lazy_unpacked_once_per_worker_and_on_one_thread(spark, tmp_path):
    fast = ev.accelerate(models.witnessed_forest(tmp_path, FRAME, Y))
    waves = [functions.sin(functions.col("id") * k).alias(n) for k, n in enumerate(models.NAMES)]
    result = predict(
        fast, spark.range(40_000, numPartitions=8).select("id", *waves), columns=models.NAMES
    )
    assert not list(tmp_path.iterdir())
    rows = pd.DataFrame(result.collect(), columns=result.columns)
    np.testing.assert_array_equal(rows["prediction"], fast.predict(rows[models.NAMES]))
    batches, unpickled = (models.read_notes(tmp_path, name) for name in ("batches", "unpickled"))
    assert len(batches) == 16
    assert sorted(unpickled) == sorted({(process,) for process, *_ in batches})
    assert len(unpickled) < 8
    assert {tuple(threads) for _, *threads in batches} == {(1, 0)}


def test_mistakes_show_before_any_job_runs(spark):
    named = ev.accelerate(models.forest().fit(FRAME, Y))
    nameless = ev.accelerate(models.forest().fit(FRAME.to_numpy(), Y))
    data = spread(spark, FRAME[:5])
    with pytest.raises(TypeError, match="DataFrame from pandas"):
        predict(named, FRAME)
    with pytest.raises(ValueError, match=r"lacks 2 .*\['h', 'i'\]"):
        predict(named, data.drop("h", "i"))
    with pytest.raises(ValueError, match=r"lacks 1 .*\['i'\]"):  # "id" must not stand in for it.
        predict(named, data.drop("i"))
    with pytest.raises(ValueError, match="Leave columns out"):
        predict(named, data, columns=models.NAMES[::-1])
    with pytest.raises(ValueError, match="takes 6 columns, but would get 7"):
        predict(nameless, data)
    with pytest.raises(TypeError, match="list of column names"):
        predict(nameless, data, columns="a")
    with pytest.raises(ValueError, match="already has a column named 'prediction'"):
        predict(named, data.withColumnRenamed("id", "Prediction"))
    with pytest.raises(TypeError, match="'h' has the type array<double>"):
        predict(named, data.withColumn("h", functions.array("h")))
    with pytest.raises(TypeError, match="all text, integers"):
        predict(ev.accelerate([len], classes=[b"a", b"b"]), data)


@pytest.mark.parametrize(
    "model",
    [
        LGBMClassifier(n_estimators=12, verbose=-1, n_jobs=1),
        XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1),
        XGBClassifier(n_estimators=5, enable_categorical=True, missing=0, n_jobs=1),
    ],
    ids=["lightgbm", "xgboost", "xgboost-missing"],
)
def test_categories_that_are_numbers_beside_flags_with_nulls(spark, model):
    shops = np.repeat([10, 20, 30, 40, 50, 60], 100).tolist()  # No partition holds them all.
    flags = [True, False, None, True] * 150
    X = pd.DataFrame({"shop": pd.Categorical(shops), "flag": pd.array(flags, "boolean")})
    model.fit(X, np.array(shops) % 3)
    rows = list(zip(shops, flags, range(600), strict=True))
    frame = spark.createDataFrame(rows, "shop long, flag boolean, id long")
    assert labels_of(predict(ev.accelerate(model), frame)) == model.predict(X).tolist()


@pytest.mark.parametrize(
    ("kind", "answer_type"),
    [
        ("regressor", "double"),
        ("several numbers", "array<float>"),
        ("outliers", "bigint"),
        ("several labels", "array<string>"),
        ("sparse flags", "array<bigint>"),
    ],
)
def test_other_kinds_of_answer(spark, kind, answer_type):
    original, _ = kinds.fitted(kind)
    result = predict(ev.accelerate(original), spread(spark, kinds.FRAME))
    assert result.dtypes[-1] == ("prediction", answer_type)
    assert labels_of(result) == kinds.dense(original.predict(kinds.FRAME)).tolist()


def test_bands(spark):
    original, _ = kinds.fitted("regressor")
    result = predict(ev.accelerate(original, bands=[1.2, 1.8]), spread(spark, kinds.FRAME))
    assert labels_of(result) == np.digitize(original.predict(kinds.FRAME), [1.2, 1.8]).tolist()


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([2**60 + 1, 2**60 + 2, None], "long"),
        ([Decimal("0.1"), Decimal("0.2"), None], "decimal(2,1)"),
    ],
)
def test_categories_that_a_float_would_round(spark, values, kind):
    frame = pd.DataFrame({"code": pd.Series(values * 10, dtype=object)})
    original = make_pipeline(OneHotEncoder(handle_unknown="ignore"), models.forest())
    fast = ev.accelerate(original.fit(frame, [0, 1, 2] * 10))
    data = spark.createDataFrame(list(enumerate(values * 2)), f"id int, code {kind}").coalesce(1)
    assert labels_of(predict(fast, data)) == [0, 1, 2] * 2


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark", None)
    monkeypatch.delitem(sys.modules, "earlyvote.spark")
    with pytest.raises(ImportError, match="pip install .*pyspark"):
        importlib.import_module("earlyvote.spark")
