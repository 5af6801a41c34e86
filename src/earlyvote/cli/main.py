"""The entry point. Subcommands import what they need when they run, so that help is quick."""

import argparse
from collections.abc import Sequence

from earlyvote import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="earlyvote", description="Make trained classifiers predict many times faster."
    )
    parser.add_argument("--version", action="version", version=f"earlyvote {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    about = "train a forest on handwritten digits, and time it before and after"
    commands.add_parser("demo", help=about, description=about.capitalize() + ".")
    if parser.parse_args(arguments).command is None:
        parser.print_help()
        return 0
    try:
        from earlyvote.cli.demo import run_demo

        run_demo()
    except KeyboardInterrupt:
        return 130
    return 0
