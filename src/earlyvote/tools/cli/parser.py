"""The commands and their options. Nothing slow is imported here, so that help is quick."""

import argparse
import contextlib
import io
import math

from earlyvote import __version__

_FORMATS = "CSV, TSV, JSON Lines, gzip, Parquet or xlsx; - is standard input"
_EXIT_CODES = (
    "Exit codes: 0 done; 1 a file's content cannot be used; 2 a mistake in the command; 3 a file "
    "cannot be opened or written; 4 a package is missing; 128 + N stopped by signal N."
)


class UsageError(Exception):
    """A mistake in the command, such as options that cannot be combined."""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="earlyvote",
        description="Make trained models predict many times faster.",
        epilog=_EXIT_CODES,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"earlyvote {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")

    def add(name: str, about: str, more: str = "") -> argparse.ArgumentParser:
        description = f"{about[0].upper()}{about[1:]}. {more}"
        # With abbreviations, each new option could break somebody's script.
        return commands.add_parser(name, help=about, description=description, allow_abbrev=False)

    _add_fit(add("fit", "train a fast model on a table, and test it on held-out rows"))
    _add_convert(
        add(
            "convert",
            "convert a trained model into a fast one",
            "Opening a pickle or joblib file runs code from it: convert only files that you trust.",
        )
    )
    _add_predict(
        add("predict", "predict a label or number for each row of a table, or find the best rows")
    )
    _add_report(add("report", "write an HTML page on a model's speed-up and changed predictions"))
    info = add("info", "describe a saved model")
    _add_saved_model(info)
    _add_json(info)
    _add_saved_model(
        add("warm", "compile a saved model's kernels now, so that it starts quickly later")
    )
    _add_export(add("export", "write a saved model as a native library, which needs no Python"))
    add("demo", "train a forest on handwritten digits, and time it before and after")
    return parser


def _add_fit(fit: argparse.ArgumentParser) -> None:
    fit.add_argument("data", metavar="DATA", help=f"the table: {_FORMATS}")
    fit.add_argument("--target", required=True, metavar="COLUMN", help="the column to predict")
    fit.add_argument(
        "--task",
        choices=("classification", "regression"),
        default="classification",
        help="whether the target holds classes (the default) or numbers",
    )
    _add_output(fit, "the model to write, such as model.ev")
    fit.add_argument(
        "--model",
        dest="kind",
        choices=("forest", "knn"),
        default="forest",
        help="a random forest (the default), or the nearest-neighbour cascade",
    )
    _add_columns(fit, "--categorical", "read this column as categories, even if it holds numbers")
    _add_confidence(fit)
    _add_shared(fit)


def _add_convert(convert: argparse.ArgumentParser) -> None:
    convert.add_argument(
        "model",
        metavar="MODEL",
        help="a joblib, pickle or skops file, or an XGBoost, LightGBM or CatBoost model file",
    )
    _add_output(convert, "the model to write, such as model.ev")
    rule = convert.add_mutually_exclusive_group()
    _add_confidence(rule)
    rule.add_argument(
        "--max-disagreement",
        type=_share,
        metavar="SHARE",
        help="the largest share of labels that may differ from the original's, such as 0.005; "
        "needs --calibration",
    )
    convert.add_argument(
        "--calibration",
        dest="data",
        metavar="FILE",
        help=f"rows that did not train the model, to calibrate --max-disagreement on: {_FORMATS}",
    )
    convert.add_argument(
        "--per-class",
        action="store_true",
        help="apply --max-disagreement within each class or band",
    )
    convert.add_argument(
        "--bands",
        type=_edges,
        metavar="EDGES",
        help="predict which interval the score falls in, given edges such as 0.1,0.8",
    )
    _add_search(
        convert,
        "make the model for finding the best rows, so that --max-disagreement limits how many are "
        "missed",
    )
    convert.add_argument(
        "--decision-threshold",
        type=_share,
        metavar="P",
        help="for two classes: predict the second if its probability is at least P",
    )
    convert.add_argument(
        "--example",
        metavar="FILE",
        help="real rows to check the conversion on, and to take names of categories from",
    )
    convert.add_argument(
        "--verify",
        metavar="FILE",
        help="compare the saved model with the original on this table, and write nothing if they "
        "differ for any reason but early exit",
    )
    convert.add_argument(
        "--allow-skops",
        action="store_true",
        help="use skops to save any scikit-learn parts that earlyvote cannot convert",
    )
    _add_shared(convert)


def _add_predict(predict: argparse.ArgumentParser) -> None:
    _add_saved_model(predict)
    predict.add_argument("data", metavar="ROWS", help=f"the table: {_FORMATS}")
    _add_output(
        predict, "a .csv, .tsv, .jsonl, .csv.gz or .parquet file (default: standard output)", False
    )
    _add_columns(predict, "--id", "copy this column to the output")
    predict.add_argument(
        "--proba", action="store_true", help="add a column probability_LABEL for each class"
    )
    _add_columns(
        predict,
        "--base-margin",
        "for boosted trees: each row's offset, one column for each raw score",
    )
    predict.add_argument(
        "--score",
        action="store_true",
        help="for a model converted with --bands: add the score itself",
    )
    predict.add_argument(
        "--max-disagreement",
        type=_share,
        metavar="SHARE",
        help="learn to stop early while reading, and change at most this share of the labels, "
        "such as 0.01; needs no calibration file",
    )
    predict.add_argument(
        "--reasons",
        type=_count,
        metavar="K",
        help="for a tree model: add the K columns that push each row's score up most or, with "
        "--smallest, down most, and their SHAP values",
    )
    _add_search(predict, "write only the best rows")
    predict.add_argument(
        "--members",
        action="store_true",
        help="add how many trees or other members ran for each row or, for a cascade, the stage "
        "that answered",
    )
    predict.add_argument(
        "--raw",
        action="store_true",
        help="do not escape text that a spreadsheet would run as a formula",
    )
    _add_shared(predict)


def _add_report(report: argparse.ArgumentParser) -> None:
    _add_saved_model(report)
    report.add_argument(
        "data", metavar="ROWS", help=f"rows that did not train the model: {_FORMATS}"
    )
    _add_output(report, "the page to write, such as report.html")
    _add_columns(
        report, "--target", "the true labels or numbers, to measure error; one for each output"
    )
    _add_group(report)
    report.add_argument(
        "--original",
        metavar="FILE",
        help="the original model's file, to compare with; opening a pickle runs code from it",
    )
    _add_shared(report)


def _add_search(command: argparse.ArgumentParser, about: str) -> None:
    command.add_argument(
        "--top-k",
        type=_count_or_share,
        metavar="K",
        help=f"{about}: K rows of each group or, if K is below 1, that share of the rows",
    )
    _add_group(command)
    direction = command.add_mutually_exclusive_group()
    for flag, which in (("--largest", "highest"), ("--smallest", "lowest")):
        direction.add_argument(
            flag,
            action="store_const",
            const=which == "highest",
            dest="largest",
            help=f"for --top-k: the {which} scores are the best",
        )


def check_search(given: argparse.Namespace) -> None:
    has_direction = given.largest is not None and not getattr(given, "reasons", None)
    if given.top_k is None and (given.group is not None or has_direction):
        raise UsageError("--group, --largest and --smallest are for --top-k. Give that too.")


def _add_group(command: argparse.ArgumentParser) -> None:
    command.add_argument("--group", metavar="COLUMN", help="the column of groups, such as queries")


def _add_export(export: argparse.ArgumentParser) -> None:
    _add_saved_model(export)
    export.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FOLDER",
        help="the folder to write, whose name is the Python package's and the C symbols' prefix",
    )
    export.add_argument(
        "--target",
        choices=("x86_64-linux", "aarch64-linux", "x86_64-windows"),
        help="the system that the library is for (default: this one)",
    )
    export.add_argument(
        "--explain", action="store_true", help="make the library give SHAP values too"
    )


def _add_saved_model(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a file from fit, convert or save")
    command.add_argument(
        "--allow-skops",
        action="store_true",
        help="load any parts that were saved with skops, which earlyvote does not check",
    )


def _add_output(command: argparse.ArgumentParser, about: str, required: bool = True) -> None:
    command.add_argument("-o", "--output", required=required, metavar="FILE", help=about)


def _add_columns(command: argparse._ActionsContainer, flag: str, about: str) -> None:
    command.add_argument(
        flag, action="append", default=[], metavar="COLUMN", help=f"{about} (may be repeated)"
    )


def _add_confidence(command: argparse._ActionsContainer) -> None:
    command.add_argument(
        "--confidence",
        type=_share,
        metavar="P",
        help="the confidence needed for an early exit; the default, 1, changes no label, and 0.99 "
        "changes a few",
    )


def _add_json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print the summary as JSON")


def _add_shared(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--jobs",
        type=_jobs,
        metavar="N",
        help="the number of threads; -1 is one for each processor",
    )
    _add_json(command)
    table = command.add_argument_group(
        "reading the table", "Seldom needed: the format is detected from the file."
    )
    _add_columns(table, "--ignore", "leave this column out of the features")
    table.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether there is a header row; without one, the columns are named 1, 2, 3 and so on",
    )
    table.add_argument("--delimiter", type=_delimiter, metavar="CHAR", help="one character, or tab")
    table.add_argument("--decimal", type=_decimal, metavar="MARK", help="point or comma")
    table.add_argument(
        "--encoding", type=_encoding, metavar="NAME", help="the text encoding, such as shift_jis"
    )
    table.add_argument("--sheet", metavar="NAME", help="the sheet to read from an xlsx workbook")


def _share(text: str) -> float:
    try:
        if 0 < (share := float(text)) <= 1:
            return share
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most 1. Write 5% as 0.05.")


def _count(text: str) -> int:
    if text.isdecimal() and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more.")


def _count_or_share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if text.isdecimal() and int(text):
            return int(text)
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a whole number of rows, 1 or more, or a share between 0 and 1."
    )


def _edges(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        edges = [float(edge) for edge in text.split(",")]
        if not any(map(math.isnan, edges)) and edges == sorted(set(edges)):
            return edges
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a list of numbers that ascend, such as 0.1,0.8."
    )


def _jobs(text: str) -> int:
    if not (text.removeprefix("-").isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of threads, or -1.")
    return int(text)


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"{text!r} is not tab, or one character such as ';'.")
    return text


def _decimal(text: str) -> str:
    if (mark := {"point": ".", "comma": ","}.get(text, text)) not in (".", ","):
        raise argparse.ArgumentTypeError(f"{text!r} is not point or comma.")
    return mark


def _encoding(text: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding of text.") from None
    return text
