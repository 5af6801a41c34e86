"""Run the benchmarks on this machine, one after another: all, some, or just the README's."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import data

BESIDE_TREE_PEERS = ["forests", "batches", "shapes", "boosting", "sizes", "regressors", "scores"]
BENCHMARKS = [
    *BESIDE_TREE_PEERS,
    *(
        "grid",
        "costs",
        "verification",
        "kernels",
        "dropping",
        "pipelines",
        "text_pipelines",
        "text",
        "steps",
        "learned",
        "explanations",
        "fitted_neighbours",
    ),
    *("members", "neighbours", "cascades", "command_line", "clusters", "queries"),
    "export",
    *(
        "calibration",
        "freshness",
        "confidence",
        "score_promises",
        "streams",
        "polls",
        "voting_paper",
        "cascade_paper",
    ),
]

# The README's figures, on all their data sets, models and rows. Only the peers that are fastest on
# some model take part, since compiling for the others takes most of a full run's time.
HEADLINE = {
    "forests": "--peers 'own library' 'ONNX Runtime' oneDAL",
    "boosting": "--rounds 3 --peers 'own library' lignum",
    "regressors": "--groups 4 --peers 'own library' lignum",
    "pipelines": "",
}


def main() -> None:
    parser = data.make_parser(__doc__)
    parser.add_argument("--lleaves", type=Path, metavar="PYTHON", help="see benchmarks.boosting")
    parser.add_argument("--only", nargs="+", default=BENCHMARKS, choices=BENCHMARKS, metavar="NAME")
    parser.add_argument("--headline", action="store_true", help="only the README's figures")
    given, failed = parser.parse_args(), []
    shared = ["--out", given.out, *(["--data-dir", given.data_dir] if given.data_dir else [])]
    for name in HEADLINE if given.headline else given.only:
        options, began = [*shared], time.monotonic()
        if given.headline:
            options += shlex.split(HEADLINE[name])
        if given.lleaves and name in BESIDE_TREE_PEERS:
            options += ["--lleaves", given.lleaves]
        # Run each in its own process, so that none inherits another's threads or memory.
        if subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *map(os.fspath, options)]):
            failed.append(name)
        print(f"== {name} took {(time.monotonic() - began) / 60:.1f} minutes", flush=True)
    if failed:
        raise SystemExit(f"These failed. Run them again with --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
