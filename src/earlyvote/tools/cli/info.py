"""``earlyvote info``: describe a saved model and the columns that it needs."""

import os
from argparse import Namespace

from earlyvote.tools.cli.streams import open_saved
from earlyvote.tools.cli.terminal import print_facts, print_json
from earlyvote.tools.facts import describe


def run(given: Namespace) -> None:
    facts = describe(open_saved(given)[0])
    size = os.path.getsize(given.model)
    if given.json:
        print_json(facts | {"bytes": size})
        return
    n_columns = facts.pop("n_columns")
    in_order = f"{n_columns or 'some'} without names, read in order"
    print_facts(facts | {"columns": facts["columns"] or in_order, "size": f"{size:,} bytes"})
