"""Time probabilities for a Parquet file in Polars, in DuckDB and at the command line."""

import multiprocessing
import os
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import earlyvote as ev
from earlyvote.support.jit.background import waiting_for_kernels

TARGET = 1.5
_GROUP_ROWS = 100_000
# The range of each number, and the count of each column's categories, are those of adult.
_NUMBERS = {"age": 90, "weight": 10**6, "years": 16, "gain": 10**5, "loss": 4000, "hours": 99}
_TEXTS = {
    **{"employer": 8, "education": 16, "marriage": 7, "job": 14},
    **{"relation": 6, "race": 5, "sex": 2, "country": 41},
}


def draw(n_rows: int, random: np.random.Generator):
    """Return an Arrow table of rows like adult's, with some missing jobs, and their labels."""
    import pyarrow as pa

    numbers = {name: random.integers(top, size=n_rows) for name, top in _NUMBERS.items()}
    codes = {name: random.integers(count, size=n_rows) for name, count in _TEXTS.items()}
    score = sum(numbers[name] / top for name, top in _NUMBERS.items())
    score += sum(np.sin(3 * own) for own in codes.values()) / 3 + random.normal(0, 0.5, n_rows)
    texts = {
        name: pa.array([f"{name}-{code}" for code in range(_TEXTS[name])]).take(
            pa.array(own, mask=(random.random(n_rows) < 0.05) & (name == "job"))
        )
        for name, own in codes.items()
    }
    return pa.table(numbers | texts), score > np.quantile(score, 0.75)


def save_model(X, y: np.ndarray, path: Path) -> None:
    from lightgbm import LGBMClassifier
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    text = OneHotEncoder(handle_unknown="ignore"), list(X.select_dtypes(exclude="number"))
    steps = make_column_transformer(text, remainder="passthrough")
    ev.accelerate(make_pipeline(steps, LGBMClassifier(verbose=-1)).fit(X, y)).save(path)


def prepare(folder: Path, n_rows: int) -> None:
    """Write the model, the rows, and a smaller file of rows to warm up on."""
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    table, y = draw(20_000, random)
    save_model(table.to_pandas(), y, folder / "model.ev")
    pq.write_table(table, folder / "warm.parquet")
    with pq.ParquetWriter(folder / "rows.parquet", table.schema) as writer:
        for start in range(0, n_rows, _GROUP_ROWS):
            writer.write_table(draw(min(_GROUP_ROWS, n_rows - start), random)[0])


def read_then_predict(fast, path: str) -> float:
    import polars as pl

    return fast.predict_proba(pl.read_parquet(path))[:, 1].mean()


def in_polars(fast, path: str) -> float:
    import polars as pl

    from earlyvote.polars import predict_proba

    share = predict_proba(fast).list.get(1)
    return pl.scan_parquet(path).select(share.mean()).collect(engine="streaming").item()


def in_duckdb(fast, path: str) -> float:
    import duckdb

    from earlyvote.duckdb import register

    settings = {"autoinstall_known_extensions": False, "threads": 1}
    with duckdb.connect(config=settings) as connection:
        register(connection, "f", fast)
        query = "SELECT avg(f_proba(t)[2]) FROM read_parquet(?) t"
        return connection.execute(query, [path]).fetchone()[0]


def from_arrow_reader(fast, path: str) -> float:
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = pq.ParquetFile(path)
    batches = file.iter_batches(use_threads=False)
    stream = pa.RecordBatchReader.from_batches(file.schema_arrow, batches)
    return fast.predict_proba(stream)[:, 1].mean()


WAYS = {
    "read_parquet, then predict_proba": read_then_predict,
    "Polars, streaming": in_polars,
    "DuckDB": in_duckdb,
    "Arrow reader": from_arrow_reader,
}


def measure(way: str, folder: Path) -> tuple[float, float, float]:
    """Return the seconds, this process's peak megabytes, and the mean probability."""
    fast = ev.load(folder / "model.ev")
    with waiting_for_kernels():
        WAYS[way](fast, str(folder / "warm.parquet"))
        began = time.perf_counter()
        mean = WAYS[way](fast, str(folder / "rows.parquet"))
        seconds = time.perf_counter() - began
    # Unlike ru_maxrss, this peak does not include the parent's. It exists only on Linux.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return seconds, int(peak) / 1024, mean


_COMMAND = """
import sys
from earlyvote.tools.cli.main import main
if code := main(["predict", *sys.argv[1:3], "--proba", "-o", sys.argv[3], "--jobs", "1"]):
    sys.exit(code)
"""
_IN_POLARS = """
import sys
import earlyvote, earlyvote.polars, polars as pl
rows = pl.scan_parquet(sys.argv[2])
p = earlyvote.polars.predict_proba(earlyvote.load(sys.argv[1], 1))
"""
_WIDENED = "rows.select(p).select(a=pl.first().list.get(0), b=pl.first().list.get(1))"
PROGRAMS = {
    "Polars, with_columns": (_IN_POLARS + "rows.with_columns(p).sink_parquet", "parquet"),
    "Polars, select": (_IN_POLARS + "rows.select(p).sink_parquet", "parquet"),
    "Polars, select, to CSV": (_IN_POLARS + _WIDENED + ".sink_csv", "csv"),
    "earlyvote predict": (_COMMAND, "parquet"),
    "earlyvote predict, to CSV": (_COMMAND, "csv"),
}


def last_probabilities(path: Path) -> np.ndarray:
    import polars as pl

    scan = pl.scan_csv(path) if path.suffix == ".csv" else pl.scan_parquet(path)
    last = scan.select(pl.last()).collect().to_series()
    return (last.list.get(1) if last.dtype.is_nested() else last).to_numpy()


def measure_programs(name: str, given: Namespace, folder: Path) -> Iterator[list[str]]:
    """Yield a table row for each of `PROGRAMS`, which run in turn, each time in a fresh process."""
    from benchmarks import command_line, data

    task = data.load_amounts(name, given.data_dir)
    X = task.frame.drop(columns="dep_delay", errors="ignore")  # It would give the answer away.
    y = task.y > 15 if name == "flights" else task.y
    training, held = task.split(_GROUP_ROWS)
    save_model(X.iloc[training], y[training], model := folder / f"{name}.ev")
    command_line.write_rows(X.iloc[held], given.rows, rows := folder / "rows.parquet")
    command_line.write_rows(X.iloc[held], _GROUP_ROWS, warm := folder / "warm.parquet")

    def run(way: str, source: Path) -> tuple[float, float]:
        script, suffix = PROGRAMS[way]
        call = "" if script is _COMMAND else "(sys.argv[3])"
        return command_line.run(script + call, [model, source, folder / f"out.{suffix}"])

    answers = []
    for way, (_, suffix) in PROGRAMS.items():  # This also compiles the kernels.
        run(way, warm)
        answers.append(last_probabilities(folder / f"out.{suffix}"))
        if not np.array_equal(answers[-1], answers[0]):
            raise SystemExit(f"On {name}, {way!r} gives other probabilities than the first way.")
    rounds = [[run(way, rows) for way in PROGRAMS] for _ in range(given.rounds)]
    by_way = list(zip(*rounds, strict=True))
    medians = [statistics.median(seconds for seconds, _ in runs) for runs in by_way]
    for way, seconds, runs in zip(PROGRAMS, medians, by_way, strict=True):
        peak = max(memory for _, memory in runs)
        yield [name, way, f"{seconds:.2f}", f"{seconds / medians[0]:.2f}x", f"{peak:,.0f}"]


def main() -> None:
    from benchmarks import data, report  # Their imports would count towards each job's memory.

    parser = data.make_parser(__doc__, ["adult", "flights"])
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--rounds", type=int, default=3, help="for the command line")
    given = parser.parse_args()

    os.environ["POLARS_MAX_THREADS"] = "1"
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        prepare(Path(folder), given.rows)
        results = {way: pool.submit(measure, way, Path(folder)).result() for way in WAYS}
        programs = [row for s in given.sets for row in measure_programs(s, given, Path(folder))]

    base_seconds, _, base_mean = next(iter(results.values()))
    rows = []
    for way, (seconds, peak, mean) in results.items():
        if not np.isclose(mean, base_mean, rtol=1e-9, atol=0):
            raise SystemExit(f"{way} gives the mean probability {mean}, and not {base_mean}.")
        rows.append([way, f"{seconds:.2f}", f"{seconds / base_seconds:.2f}x", f"{peak:,.0f}"])
    method = (
        f"Measured on {report.describe_machine('polars', 'duckdb', 'pyarrow')}. Each way runs once "
        f"on one thread, in a warmed process of its own, and averages the probabilities of "
        f"{given.rows:,} Parquet rows like adult's, from one-hot encoding and LightGBM. The target "
        f"is {TARGET}x the first way's time."
    )
    header = ["way", "seconds", "against the first", "peak MB"]
    sections = [method, report.table(header, rows)]
    sections.append(
        f"Whole programs that write the probabilities of {given.rows:,} Parquet rows to a file, on "
        f"one thread, start-up included. Each time is the median of {given.rounds} fresh "
        f"processes. The command's target is {TARGET}x the first way's time."
    )
    sections.append(report.table(["data", *header], programs))
    report.publish(given.out, "queries", sections)


if __name__ == "__main__":
    main()
