"""A report's plots. Each draws on the Matplotlib axes that it is given."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from earlyvote.support.extras import install_command
from earlyvote.tools.report.findings import Findings, Result
from earlyvote.tools.report.wording import baseline_phrase, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CLASSES_DRAWN = 12
_HIGHLIGHT, _GREY = "#c2410c", "#6b7280"
_FAMILIES = {
    "baseline": (_GREY, "s"),
    "exact": ("#111827", "D"),
    "confidence": ("#1d6fb8", "o"),
    "calibrated": ("#0f8a6c", "^"),
    "threshold": ("#1d6fb8", "o"),
}
Measure = Callable[[Result], tuple[float, float, float]]
"""Returns an estimate, and the lower and upper ends of its interval."""


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ImportError(f"Plots need Matplotlib: {install_command('plot')}") from None


def draw_disagreement(findings: Findings, ax: "Axes") -> None:
    _draw_settings(findings, ax, lambda r: (r.changes.estimate, *r.change_interval))
    ax.set_ylabel("labels changed, %")


def draw_accuracy(findings: Findings, ax: "Axes") -> None:
    def gain(result: Result) -> tuple[float, float, float]:
        least_lost, most_lost = result.loss_interval
        return -(result.loss.estimate if result.loss else 0.0), -most_lost, -least_lost

    _draw_settings(findings, ax, gain)
    ax.set_ylabel("change in accuracy, points")


def _draw_settings(findings: Findings, ax: "Axes", measure: Measure) -> None:
    def draw(results: list[Result], label: str, colour: str, marker: str, size: int) -> None:
        middle, low, high = 100 * np.array([measure(result) for result in results]).T
        speeds = [result.speed_up for result in results]
        ax.vlines(speeds, low, high, color=colour, alpha=0.45, linewidth=1.2)
        ax.plot(speeds, middle, marker, color=colour, markersize=size, label=label)

    ax.axhline(0, color="0.85", linewidth=1, zorder=0)
    for family, style in _FAMILIES.items():
        if results := [r for r in (findings.baseline, *findings.others) if r.family == family]:
            draw(results, findings.baseline.name if family == "baseline" else family, *style, 5)
    draw([findings.own], "this model", _HIGHLIGHT, "*", 13)
    ax.set_xlabel(f"speed-up over {baseline_phrase(findings)}")
    # Put the legend above the axes, where it hides no point.
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.2}
    ax.legend(ncols=3, frameon=False, fontsize="small", handletextpad=0.1, columnspacing=1, **place)
    _tidy(ax)


def draw_work(findings: Findings, ax: "Axes") -> None:
    shares = 100 * findings.rows_by_step / findings.n_rows
    steps = np.flatnonzero(shares) + 1
    if findings.kind != "ensemble":
        bars = ax.bar(np.arange(len(shares)), shares, 0.6, color=_HIGHLIGHT)
        ax.bar_label(bars, fmt="%.1f%%", padding=2)
        ax.set(xticks=range(len(shares)), xlabel="stage that answered, from 0")
        ax.margins(y=0.1)
    else:
        # Draw lines, since bars would be too thin to see with a thousand members.
        ax.vlines(steps, 0, shares[steps - 1], color=_HIGHLIGHT, linewidth=3)
        mean = findings.own.work * findings.n_steps
        ax.axvline(mean, color=_GREY, linestyle=":", label=f"mean, {mean:.1f}")
        ax.set(xlim=(0, 1.03 * findings.n_steps), ylim=(0, None), xlabel="members asked")
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.legend(frameon=False, fontsize="small")
    ax.set_ylabel("rows, %")
    _tidy(ax)


def draw_classes(findings: Findings, ax: "Axes") -> None:
    labels, changes = zip(*findings.by_class[:CLASSES_DRAWN], strict=True)
    places = np.arange(len(labels))
    if not findings.own.is_exact:
        lows, highs = 100 * np.array([change.interval for change in changes]).T
        ax.hlines(places, lows, highs, color=_HIGHLIGHT, alpha=0.45, linewidth=1.2)
    ax.plot(
        [100 * change.estimate for change in changes], places, "o", color=_HIGHLIGHT, clip_on=False
    )
    # A label such as "$5 to $9" is text, not a formula.
    names = [printable(label, 20) for label in labels]
    ax.set_yticks(places, names, parse_math=False, usetex=False)
    ax.set(xlim=(0, None), ylim=(len(labels) - 0.5, -0.5), xlabel="labels changed, %")
    _tidy(ax)


def draw_curve(findings: Findings, ax: "Axes") -> None:
    from earlyvote.training.cascades.display import TradeOffDisplay  # It needs scikit-learn.

    if findings.curve is not None:
        TradeOffDisplay(findings.curve).plot(ax)
        ax.legend(frameon=False, fontsize="small")
        _tidy(ax)


def _tidy(ax: "Axes") -> None:
    ax.spines[["top", "right"]].set_visible(False)
