"""Libraries for every processor, called from other languages. `.ci/export` installs the tools."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import earlyvote as ev
from earlyvote.compiler.export import linking
from tests.exporting.check_models import ROWS, THREE, X, add_calendar, boosted
from tests.exporting.check_steps import fitted
from tests.exporting.helpers import churn_pipeline, customers, exported, this_processor_only

HERE, EXAMPLES = Path(__file__).parent, Path(__file__).parents[2] / "examples" / "export"
ZIG = sys.executable, "-m", "ziglang"
QUIET = {"allow_writing_files": False, "verbose": 0}
FROM_UCRT = (
    "__acrt_iob_func __p___argc __p___argv _configure_narrow_argv _setmode atoi exit fputs fread "
    "fwrite malloc"
)
MACHINES = {
    "plain": ("x86_64-linux", ["qemu-x86_64", "-cpu", "qemu64"]),
    "avx2": ("x86_64-linux", ["qemu-x86_64", "-cpu", "max"]),
    "neon": ("aarch64-linux", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done


def build(source, folder, compiler=("cc",)):
    """Compile a C program against the library in a folder."""
    linked = f"-I{folder}", f"-L{folder}", f"-l{folder.name}", f"-Wl,-rpath,{folder}"
    program = folder.parent / source.stem
    run(*compiler, "-O1", "-Wall", "-Werror", source, *linked, "-o", program)
    return program


@pytest.mark.parametrize("processor", MACHINES)
@pytest.mark.parametrize("model", [boosted(), RandomForestClassifier(20, random_state=0)])
def test_each_processor_gives_the_predictors_answers(model, processor, tmp_path):
    (target, emulator), fast = MACHINES[processor], ev.accelerate(model.fit(X, THREE))
    fast.export(folder := tmp_path / "model", target=target, explain=True)
    needed = re.findall(rb"NEEDED +(\S+)", run("objdump", "-p", folder / "libmodel.so").stdout)
    assert set(needed) <= {b"libc.so.6", b"libm.so.6"}
    for_arm = (*ZIG, "cc", "-target", "aarch64-linux-gnu")
    program = build(HERE / "run_matrix.c", folder, for_arm if processor == "neon" else ("cc",))
    check_answers(fast, [*emulator, program], processor)


def build_for_windows(folder):
    """Compile `run_matrix` against the DLL in a folder, and leave the program there."""
    for name in ("run_matrix", "start_on_windows"):
        options = "-target", "x86_64-windows-gnu", "-c", "-O1", "-Wall", "-Werror", "-I."
        run(*ZIG, "cc", *options, HERE / f"{name}.c", "-o", f"{name}.obj", cwd=folder)
    (folder / "c.def").write_text(f"LIBRARY ucrtbase.dll\nEXPORTS {FROM_UCRT}\n")
    run(*ZIG, "lld-link", "-machine:x64", "-def:c.def", "-out:c.lib", cwd=folder)
    parts = "run_matrix.obj", "start_on_windows.obj", "model.lib", "c.lib"
    run(*ZIG, "lld-link", "-entry:start", "-subsystem:console", "-nodefaultlib", *parts, cwd=folder)
    return folder / "run_matrix.exe"


def test_the_dll_under_wine(tmp_path):
    fast = ev.accelerate(boosted().fit(X, THREE))
    fast.export(folder := tmp_path / "model", target="x86_64-windows", explain=True)
    needed = re.findall(rb"DLL Name: (\S+)", run("objdump", "-p", folder / "model.dll").stdout)
    assert set(needed) <= {b"ucrtbase.dll", b"ntdll.dll"}
    flags = set(Path("/proc/cpuinfo").read_text().split())
    processor = "avx512" if "avx512vbmi" in flags else "avx2" if "avx2" in flags else "plain"
    # The overrides keep Wine from offering to download .NET and a browser.
    settings = {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml="}
    environment = os.environ | settings | {"WINEPREFIX": str(prefix := tmp_path / "wine")}
    try:
        check_answers(fast, ["wine", build_for_windows(folder)], processor, env=environment)
    finally:
        subprocess.run(["wineserver", "--kill"], env=environment)  # It serves only this prefix.
        shutil.rmtree(prefix, ignore_errors=True)


def check_answers(fast, command, processor, **options):
    """Compare what `run_matrix` prints with the predictor, for single rows and batches."""
    rows = ROWS.copy()
    rows[4000::9, 1] = np.nan
    decision = fast.decide(rows)
    expected = {1: fast.predict_proba(rows), 4: np.c_[decision.class_indices, decision.n_members]}
    for output, wanted in (expected | {5: fast.explain(rows[-150:]).values}).items():
        for size in (1, 4000):
            given = rows[-len(wanted) :].tobytes()
            done = run(*command, str(output), str(size), input=given, **options)
            assert done.stderr.decode().endswith(processor)
            np.testing.assert_allclose(np.frombuffer(done.stdout), wanted.ravel(), rtol=1e-14)


@pytest.mark.parametrize("model", [boosted(), catboost.CatBoostClassifier(30, **QUIET)])
def test_each_class_is_explained_from_one_reading_of_a_stream(model, tmp_path):
    names = ["years of age", "b", "c", "d"]  # LightGBM stores the first with underscores.
    frame, rows = (pd.DataFrame(own, columns=names) for own in (X, ROWS[:700]))
    fast = ev.accelerate(model.fit(frame, THREE))
    package, expected = exported(fast, tmp_path / "three", explain=True), fast.explain(rows)
    for given in (pa.table(rows).to_reader(300), rows.to_dict("records")):
        why = package.explain(given)
        np.testing.assert_array_equal(why.values, expected.values)
        np.testing.assert_array_equal(why.base_values, expected.base_values)
        assert why.top(2) == list(expected.top(2))
        assert why.top(2, output=1) == list(expected.top(2, output=1))


def with_categories():
    model = catboost.CatBoostClassifier(30, cat_features=["job", "floor"], **QUIET)
    return ev.accelerate(model.fit(*customers(1000)))


def with_dates():
    times = (np.arange(len(X)) * 10**6).astype("M8[s]")
    frame = pd.DataFrame({"when": times, "a": X[:, 0], "b": X[:, 1]})
    model = make_pipeline(FunctionTransformer(add_calendar), boosted())
    return ev.accelerate(model.fit(frame, frame["when"].dt.month > 6), example=frame)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ev.accelerate(churn_pipeline()),
        lambda: ev.accelerate(RandomForestClassifier(20, random_state=0).fit(X, THREE)),
        with_categories,
        with_dates,
        *(lambda name=name: fitted(name)[1] for name in ("mixed", "skrub", "counters")),
    ],
)
def test_no_request_reads_out_of_bounds(make, tmp_path):
    # valgrind cannot run AVX-512, so there the library must be able to choose other code.
    has_avx512 = "avx512f" in Path("/proc/cpuinfo").read_text()
    with contextlib.nullcontext() if has_avx512 else this_processor_only():
        make().export(folder := tmp_path / "model", explain=True)
    done = run("valgrind", "-q", "--error-exitcode=9", build(HERE / "fuzz.c", folder), "3000")
    assert min(map(int, done.stdout.split())) > 30  # Each status is met often.


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A folder with the examples and their model, linked by Zig."""
    frame = customers(1000)[0][["age", "job"]].assign(income=lambda own: own["age"] * 900)
    steps = make_column_transformer(
        (SimpleImputer(), ["age", "income"]), (OneHotEncoder(), ["job"])
    )
    labels = np.where(frame["job"] == "clerk", np.where(frame["age"] < 43, "right", "old"), "other")
    model = make_pipeline(steps, lightgbm.LGBMClassifier(n_estimators=20, verbose=-1))
    folder = shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("served") / "here")
    with pytest.MonkeyPatch.context() as patch, this_processor_only():
        patch.setattr(linking.shutil, "which", lambda name: None)
        ev.accelerate(model.fit(frame, labels)).export(folder / "churn")
    return folder


def test_the_example_in_c(served):
    assert run(build(served / "predict.c", served / "churn")).stdout == b"right\n"


def test_the_example_in_node(served):
    run("npm", "install", "--prefix", served, "--no-audit", "--no-fund", "koffi@2")
    assert run("node", "predict.js", cwd=served).stdout == b"right\n"


def test_the_example_in_go(served):
    assert run("go", "run", "predict.go", cwd=served).stdout == b"right\n"


def test_pip_installs_the_folder_without_an_index(served, tmp_path):
    run(
        sys.executable, "-m", "pip", "install", "--no-index", "--target", tmp_path, served / "churn"
    )
    program = "import churn; print(*churn.predict({'age': 41, 'job': 'clerk', 'income': None}))"
    assert run(sys.executable, "-S", "-E", "-c", program, cwd=tmp_path).stdout == b"right\n"
