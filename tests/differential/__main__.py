"""The long mode: compare earlyvote with the original models on many drawn cases.

    python -m tests.differential 0 20000
    python -m tests.differential 100000 20000   # also dicts, combinations and more steps
    python -m tests.differential 200000 20000   # regressors, rankers and models of several outputs
    python -m tests.differential 300000 20000   # linear models, and pipelines that read text
    python -m tests.differential 400000 20000   # traced steps, projections, other libraries' steps
    python -m tests.differential 1234 1 --verbose

To prove that nothing became a refusal, record another checkout and compare with it:

    PYTHONPATH=../old/src python -m tests.differential 0 20000 --record old.txt
    python -m tests.differential 0 20000 --compare old.txt
"""

import argparse
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import sklearn

from tests.differential.cases import CASES_PER_MODEL, draw_case, draw_model
from tests.differential.outcomes import CRASHED, MEANINGS, REFUSED, RIGHT, WRONG, read_records, run

WORST_FIRST = WRONG, CRASHED, REFUSED, RIGHT


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first_seed", type=int)
    parser.add_argument("n_cases", type=int)
    parser.add_argument("--verbose", action="store_true", help="print each case in full")
    parser.add_argument("--record", type=Path, help="write each case's outcome to this file")
    parser.add_argument("--compare", type=Path, help="fail on refusals of what it has as right")
    arguments = parser.parse_args()
    records = read_records(arguments.compare) if arguments.compare else {}

    outcomes = []
    for outcome in run(range(arguments.first_seed, arguments.first_seed + arguments.n_cases)):
        outcomes.append(outcome)
        if arguments.verbose:
            show(outcome)
    if arguments.record:
        arguments.record.write_text("".join(outcome.to_record() for outcome in outcomes))

    for verdict in (REFUSED, CRASHED, WRONG):
        print_groups(MEANINGS[verdict], [(o.seed, o.first(verdict)) for o in outcomes])
    new = [(o.seed, checks[0]) for o in outcomes if (checks := o.new_refusals(records))]
    print_groups("newly refused", new)
    print_counts(outcomes)
    n_compared = sum((o.seed, o.fingerprint) in records for o in outcomes)
    if arguments.compare:
        print(f"{n_compared} cases are also in {arguments.compare}; {len(new)} are newly refused.")
    has_faults = any(outcome.first(WRONG, CRASHED) for outcome in outcomes)
    return int(has_faults or bool(new) or bool(arguments.compare and not n_compared))


def print_groups(title, seeds_and_checks):
    groups = defaultdict(list)
    for seed, check in seeds_and_checks:
        if check:
            groups[check.kind].append(seed)
    if groups:
        print(f"\n{title}:")
    for kind, seeds in sorted(groups.items(), key=lambda group: -len(group[1])):
        one_for_each_model = {seed // CASES_PER_MODEL: seed for seed in seeds}
        print(f"{len(seeds):6}  {kind}  seeds {list(one_for_each_model.values())[:3]}")


def print_counts(outcomes):
    order = [*WORST_FIRST, *reversed(MEANINGS)]
    cases = Counter(min(outcome.verdicts, key=order.index) for outcome in outcomes)
    checks = Counter("".join(outcome.verdicts for outcome in outcomes))
    print(f"\n{len(outcomes)} cases, each counted by its worst check:")
    for verdict, meaning in MEANINGS.items():
        print(f"{cases[verdict]:6}  {meaning} ({checks[verdict]} checks)")


def show(outcome):
    with warnings.catch_warnings(action="ignore"):
        fitted = draw_model(outcome.seed // CASES_PER_MODEL)
        batch = draw_case(outcome.seed, fitted).batch
    with sklearn.config_context(print_changed_only=True):
        print(
            f"\nseed {outcome.seed}: {outcome.description}\n{fitted.estimator!r}\n{batch!r:.2000}"
        )
    print(getattr(batch, "dtypes", getattr(batch, "dtype", "")))
    for check in outcome.checks:
        print(f"{check.who}, {check.how}: {MEANINGS[check.verdict]}  {check.detail}")


if __name__ == "__main__":
    sys.exit(main())
