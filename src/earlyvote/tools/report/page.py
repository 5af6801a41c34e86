"""A report as one HTML page, which runs no script and fetches nothing."""

from collections.abc import Callable, Iterable
from functools import partial
from html import escape
from importlib import resources
from itertools import starmap
from typing import TYPE_CHECKING, NamedTuple

import earlyvote
from earlyvote.tools.report import plots, wording
from earlyvote.tools.report.advice import Advice
from earlyvote.tools.report.figures import Figures, TopKFigures
from earlyvote.tools.report.findings import Changes, ClassDetail, Findings, Result
from earlyvote.tools.report.importance import Importance
from earlyvote.tools.report.svg import inline_svg

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS_DRAWN = 15
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_BASELINES = {
    "ensemble": (
        "The baseline is earlyvote without early exit, which gives the original model's labels. "
        "The original was not run, so these speed-ups come from early exit alone."
    ),
    "learned stage": "The baseline is the original model alone, without the distilled stage.",
    "cascade": (
        "The baseline is this cascade's own last stage, answering every row. No other library was "
        "run, so these speed-ups come from the earlier stages alone."
    ),
}
_ON_INTERVALS = (
    "The ranges are 95% confidence intervals, which assume independent rows like these. Rows that "
    "trained or calibrated the model make it look better than it is, and duplicate rows make the "
    "intervals too narrow."
)
_ON_GROUPS = (
    "The range is a 95% confidence interval, which assumes independent groups like these. Rows "
    "that trained or calibrated the model make it look better than it is."
)
_ON_ORIGINAL = (
    "A number matches the original's if it differs only by rounding. The original ran with its own "
    "number of threads, and its time includes copying the rows."
)
_ON_TIMES = (
    "Times are medians for all the rows in one batch, preprocessing included, on the machine that "
    "made this page. Other machines and batch sizes will differ."
)


class _Markup(str):
    """Finished HTML. `_tag` escapes any other text."""


class _Content(NamedTuple):
    """The parts of the page that differ between `Findings` and `Figures`."""

    introduction: str
    sections: list[_Markup]
    caveats: list[str]


def _tag(name: str, /, *children: str, **attributes: str) -> _Markup:
    opening = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, _Markup) else escape(child) for child in children)
    return _Markup(f"<{name}{opening}>{inside}</{name}>")


def render(
    findings: Findings | Figures, advice: Advice, title: str, importance: Importance | None
) -> str:
    content = _of_settings(findings) if isinstance(findings, Findings) else _of_figures(findings)
    style = resources.files("earlyvote.tools.report").joinpath("page.css").read_text("utf-8")
    head = _tag(
        "head",
        _Markup('<meta charset="utf-8">'),
        _Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        _Markup(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        _Markup('<link rel="icon" href="data:,">'),
        _tag("title", title),
        _tag("style", _Markup(style)),
    )
    verdict = _tag("h2", advice.headline), _tag("p", " ".join(advice.reasons))
    notes = (_tag("li", note) for note in (*findings.notes, *content.caveats, _ON_TIMES))
    body = _tag(
        "body",
        _tag("header", _tag("h1", title), _tag("p", content.introduction)),
        _tag(
            "main",
            _tag("section", *verdict, id="recommendation", class_=advice.verdict),
            *content.sections,
            _columns(importance) if importance else "",
            _tag("section", _tag("h2", "How to read this"), _tag("ul", *notes), id="notes"),
        ),
        _tag("footer", f"Made by earlyvote {earlyvote.__version__}."),
    )
    return f"<!doctype html>\n{_tag('html', head, body, lang='en')}\n"


def _of_settings(findings: Findings) -> _Content:
    baseline = _tag("p", _describe_baseline(findings), id="baseline")
    sections = [_key_figures(findings), baseline, _settings(findings), _own_setting(findings)]
    return _Content(_introduce(findings), sections, [_ON_INTERVALS])


def _of_figures(figures: Figures) -> _Content:
    cards, caveats = [("time per row", wording.duration(figures.seconds_per_row), "")], []
    if figures.n_misread is not None:
        same = f"{figures.n_rows - figures.n_misread:,}"
        cards.append(("speed-up", f"{figures.speed_up:.1f}x", "over the original"))
        cards.append(("the original's answer", same, f"of {_count(figures.n_rows, 'row')}"))
        caveats.append(_ON_ORIGINAL)
    sections = [_cards(cards), _tag("p", figures.promise, id="promise")]
    if figures.top_k is not None:
        sections.append(_search(figures.top_k, figures.n_members))
        caveats.append(_ON_GROUPS)
    if figures.errors:
        sections.append(_errors(figures.errors))
        caveats.append("Rows that trained the model make its error look smaller than it is.")
    introduction = (
        f"This {figures.task} of {_count(figures.n_members, 'member')} was measured on "
        f"{_count(figures.n_rows, 'row')} {'with' if figures.errors else 'without'} true values."
    )
    return _Content(introduction, sections, caveats)


def _search(search: TopKFigures, n_members: int) -> _Markup:
    low, high = search["disagreement_interval"]
    spread = wording.percent_range((low, high)) if search["max_disagreement"] else "exact rule"
    cards = [
        ("speed-up", f"{search['speed_up']:.1f}x", "over asking every member"),
        ("best rows missed", wording.percent(search["disagreement"]), spread),
        ("mean members", f"{search['mean_members']:,.1f}", f"of {n_members:,}"),
        ("time per row", wording.duration(search["seconds_per_row"]), ""),
    ]
    heading = f"The best rows, in {_count(search['n_groups'], 'group')}"
    return _tag("section", _tag("h2", heading), _cards(cards), id="top-k")


def _errors(errors: dict[str, dict[str, float]]) -> _Markup:
    shown = {name: dict(starmap(wording.error, own.items())) for name, own in errors.items()}
    rows = (
        _tag(
            "tr",
            _tag("th", wording.printable(name, 200), scope="row"),
            *(_tag("td", size) for size in sizes.values()),
        )
        for name, sizes in shown.items()
    )
    table = _table("Errors", ["output", *next(iter(shown.values()))], rows)
    return _tag("section", _tag("h2", "Error against the true values"), table, id="errors")


def _columns(importance: Importance) -> _Markup:
    """Draw the bars in HTML, so that long names wrap, and no plotting library is needed."""
    drawn = importance["columns"][:_COLUMNS_DRAWN]
    longest = drawn[0]["mean_abs_shap"] or 1.0
    rows = (
        _tag(
            "tr",
            _tag("th", wording.printable(column["name"], 200), scope="row"),
            _tag("td", f"{column['mean_abs_shap']:,.3g}"),
            _tag("td", _tag("div", style=f"width: {column['mean_abs_shap'] / longest:.1%}")),
        )
        for column in drawn
    )
    about = (
        "How far each column moves the model's score, up or down: its mean absolute SHAP value on "
        f"{_count(importance['n_rows'], 'row')}, averaged over the scores if there are several."
    )
    if len(drawn) < (n_columns := len(importance["columns"])):
        about += f" These are the first {len(drawn)} of {n_columns:,} columns."
    table = _table("Columns", ["column", "mean |SHAP|", "relative size"], rows)
    return _tag(
        "section", _tag("h2", "Which columns matter"), _tag("p", about), table, id="columns"
    )


def _introduce(findings: Findings) -> str:
    what, part = (
        ("An ensemble", "member") if findings.kind == "ensemble" else ("A cascade", "stage")
    )
    labels = "without" if findings.own.accuracy is None else "with"
    return (
        f"{what} of {_count(findings.n_steps, part)}, measured on "
        f"{_count(findings.n_rows, 'row')} {labels} true labels."
    )


def _describe_baseline(findings: Findings) -> str:
    if findings.n_misread is None:
        return _BASELINES[findings.kind]
    if findings.kind == "learned stage":
        return f"{_BASELINES[findings.kind]} It was compared with the original that was given."
    n_same = findings.n_rows - findings.n_misread
    return (
        "The baseline is earlyvote without early exit. It gave the original model's label on "
        f"{n_same:,} of {_count(findings.n_rows, 'row')}. These speed-ups are over the baseline, "
        "not over the original's own library."
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _key_figures(findings: Findings) -> _Markup:
    current, baseline = findings.own, findings.baseline
    whole = (
        f"of {findings.n_steps:,}" if findings.kind == "ensemble" else "of the last stage's work"
    )
    figures = [
        ("speed-up", f"{current.speed_up:.1f}x", f"over {wording.baseline_phrase(findings)}"),
        ("labels changed", *_changes(current)),
        (_work_heading(findings), _work(current, findings), whole),
    ]
    if current.accuracy is not None:
        figures.append(("accuracy", f"{current.accuracy:.2%}", f"baseline {baseline.accuracy:.2%}"))
    return _cards(figures)


def _cards(figures: list[tuple[str, str, str]]) -> _Markup:
    """Render key figures, each given as a name, a value and a footnote."""
    cards = (
        _tag("div", _tag("dt", name), _tag("dd", value, _tag("small", aside)))
        for name, value, aside in figures
    )
    return _tag("dl", *cards)


def _changes(result: Result) -> tuple[str, str]:
    if result.is_exact:
        return "none", "on any rows"
    return wording.percent(result.changes.estimate), wording.percent_range(result.change_interval)


def _work_heading(findings: Findings) -> str:
    others = {"cascade": "complexity ratio", "learned stage": "share sent to the original"}
    return others.get(findings.kind, "mean members")


def _work(result: Result, findings: Findings) -> str:
    is_ensemble = findings.kind == "ensemble"
    return f"{result.work * findings.n_steps:,.1f}" if is_ensemble else f"{result.work:.2f}"


def _describe_setting(result: Result, findings: Findings) -> dict[str, tuple[str, str]]:
    """Return the value and the footnote for each column of a setting's row."""
    cells = {"speed-up": (f"{result.speed_up:.1f}x", ""), "labels changed": _changes(result)}
    if result.loss is not None:
        spread = "" if result.is_exact else wording.points_range(result.loss_interval)
        cells["accuracy, points"] = wording.points(result.loss.estimate), spread
    return cells | {
        _work_heading(findings): (_work(result, findings), ""),
        "time per row": (wording.duration(result.seconds_per_row), ""),
        "rows tested": (f"{result.changes.n_rows:,}", ""),
    }


def _settings(findings: Findings) -> _Markup:
    def row(result: Result) -> _Markup:
        role = {findings.own: "this model", findings.baseline: "baseline"}.get(result, "")
        name = _tag("th", result.name, _tag("small", role), scope="row")
        cells = (
            _tag("td", value, _tag("small", aside), **{"data-heading": heading})
            for heading, (value, aside) in _describe_setting(result, findings).items()
        )
        return _tag("tr", name, *cells, class_="own" if result is findings.own else "other")

    header = ["setting", *_describe_setting(findings.own, findings)]
    figures = [_figure(findings, plots.draw_disagreement, "Labels changed against speed.")]
    if findings.own.accuracy is not None:
        figures.append(_figure(findings, plots.draw_accuracy, "Accuracy against speed."))
    if findings.curve is not None:
        rows = "these rows" if findings.curve_is_measured else "the training rows"
        caption = f"The cascade's indices on {rows}. Higher is better."
        figures.append(_figure(findings, plots.draw_curve, caption))
    return _tag(
        "section",
        _tag("h2", "Speed and changed labels for each setting"),
        _tag(
            "p", "Each setting is compared with the baseline. Lines and ranges are 95% intervals."
        ),
        _tag("div", *figures, class_="plots"),
        _table("Settings", header, map(row, findings.results)),
        id="settings",
    )


def _class_row(label: object, changes: Changes, detail: ClassDetail, is_exact: bool) -> _Markup:
    n_gained, *bounds = detail
    cells = (
        f"{changes.n_changed:,} of {changes.n_rows:,}",
        wording.percent(changes.estimate),
        "exact" if is_exact else wording.percent_range(changes.interval),
        "" if n_gained is None else f"{n_gained:,} ({wording.percent(n_gained / changes.n_rows)})",
        "exact" if is_exact else " / ".join(map(wording.bound, bounds)),
    )
    heading = _tag("th", wording.printable(label, 200), scope="row")
    return _tag("tr", heading, *(_tag("td", cell) for cell in cells))


def _own_setting(findings: Findings) -> _Markup:
    work = (
        "Members asked per row." if findings.kind == "ensemble" else "Rows answered by each stage."
    )
    classes = "Labels changed, by the class that the baseline predicts."
    if len(findings.by_class) > plots.CLASSES_DRAWN:
        classes += f" Only the {plots.CLASSES_DRAWN} most changed classes are drawn."
    rows = (_class_row(*entry, findings.own.is_exact) for entry in findings.classes)
    heads = ["class", "lost", "share", "95% interval", "gained", "bounds on loss / gain"]
    table = _table("Classes", heads, rows)
    figures = (
        _figure(findings, plots.draw_work, work),
        _figure(findings, plots.draw_classes, classes),
    )
    return _tag(
        "section",
        _tag("h2", "This model, in detail"),
        _tag("p", findings.promise),
        _tag("div", *figures, class_="plots"),
        _tag("details", _tag("summary", "Every class, as a table"), table),
        id="detail",
    )


def _figure(findings: Findings, draw: Callable[[Findings, "Axes"], None], caption: str) -> _Markup:
    drawing = _Markup(inline_svg(partial(draw, findings), caption))
    return _tag("figure", drawing, _tag("figcaption", caption))


def _table(name: str, header: list[str], rows: Iterable[_Markup]) -> _Markup:
    names = _tag("tr", *(_tag("th", text, scope="col") for text in header))
    table = _tag("table", _tag("thead", names), _tag("tbody", *rows))
    # Focus lets a keyboard scroll a table that is wider than the screen.
    return _tag("div", table, class_="scrolls", tabindex="0", role="region", **{"aria-label": name})
