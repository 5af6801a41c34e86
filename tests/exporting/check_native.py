"""Libraries for every processor, called from other languages. `.ci/export` installs the tools."""

import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import earlyvote as ev
from earlyvote.compiler.export import linking
from tests.exporting.check_models import ROWS, THREE, X, add_calendar, boosted
from tests.exporting.helpers import churn_pipeline, customers, this_processor_only

HERE, EXAMPLES = Path(__file__).parent, Path(__file__).parents[2] / "examples" / "export"
ZIG = sys.executable, "-m", "ziglang"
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
    fast.export(folder := tmp_path / "model", target=target)
    needed = re.findall(rb"NEEDED +(\S+)", run("objdump", "-p", folder / "libmodel.so").stdout)
    assert set(needed) <= {b"libc.so.6", b"libm.so.6"}
    for_arm = (*ZIG, "cc", "-target", "aarch64-linux-gnu")
    program = build(HERE / "run_matrix.c", folder, for_arm if processor == "neon" else ("cc",))

    rows = ROWS.copy()
    rows[4000::9, 1] = np.nan
    decision = fast.decide(rows)
    expected = {1: fast.predict_proba(rows), 4: np.c_[decision.class_indices, decision.n_members]}
    for output, wanted in expected.items():
        for size in (1, 4000):
            done = run(*emulator, program, str(output), str(size), input=rows.tobytes())
            assert done.stderr.decode().endswith(processor)
            np.testing.assert_allclose(np.frombuffer(done.stdout), wanted.ravel(), rtol=1e-14)


def with_categories():
    options = {"cat_features": ["job", "floor"], "allow_writing_files": False, "verbose": 0}
    return ev.accelerate(catboost.CatBoostClassifier(30, **options).fit(*customers(1000)))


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
    ],
)
def test_no_request_reads_out_of_bounds(make, tmp_path):
    # valgrind cannot run AVX-512, so there the library must be able to choose other code.
    has_avx512 = "avx512f" in Path("/proc/cpuinfo").read_text()
    with contextlib.nullcontext() if has_avx512 else this_processor_only():
        make().export(folder := tmp_path / "model")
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
