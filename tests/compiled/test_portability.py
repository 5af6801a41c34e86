import shutil

from tests.support import ROOT, run_python


def test_every_kernel_on_a_generic_processor():
    tests = (
        "tests/forest/test_exact.py::test_any_forest_on_any_kernel",
        "tests/members/test_networks.py::test_bagged_networks_match",
        "tests/neighbours/test_index.py",
    )
    output = run_python("-m", "pytest", "-q", *tests, NUMBA_CPU_NAME="generic")
    assert " passed" in output.splitlines()[-1]


def test_an_install_with_nowhere_to_cache(tmp_path):
    package = tmp_path / "earlyvote"
    shutil.copytree(ROOT / "src/earlyvote", package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not stop root, but a file in the place of each cache folder stops anyone.
    blocked = tmp_path / "blocked"
    for path in (
        blocked,
        *(init.with_name("__pycache__") for init in package.rglob("__init__.py")),
    ):
        path.touch()
    code = "import earlyvote as ev; print(ev.__file__, ev.agreement_probability([2, 0], 3))"
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    output = run_python("-c", code, PYTHONPATH=str(tmp_path), **homes)
    assert output.strip() == f"{package / '__init__.py'} 1.0"
    assert not list(tmp_path.rglob("*.nbi"))
