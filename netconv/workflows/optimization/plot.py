"""Plots the candidates' size, time and loss, as one HTML file that works offline."""

from pathlib import Path

import jinja2
from plotly import graph_objects, subplots

from netconv.formats.writing.replacing import write_text
from netconv.workflows.optimization.results import Candidate, Optimization

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<title>{{ title }} · netconv</title>
<style>body { font-family: system-ui, sans-serif; margin: 1rem 2rem; } table { border-spacing: 1rem 0.2rem; }</style>
</head>
<body>
<h1>{{ title }}</h1>
{{ figure | safe }}
{{ summary | safe }}
</body>
</html>
"""
_KINDS = {
    "chosen": ("#1a7f37", "star"),
    "within the budget": ("#0969da", "circle"),
    "over the budget": ("#cf222e", "x"),
}


def write_plot(path: Path, result: Optimization, title: str, summary: str) -> None:
    """`summary` is HTML, which stands below the plots."""
    figure = subplots.make_subplots(cols=2, shared_yaxes=True)
    for kind, (color, symbol) in _KINDS.items():
        shown = [each for each in result.candidates if _kind(result, each) == kind]
        sides = [each.bytes / 1e6 for each in shown], [result.candidates[0].ms / each.speedup for each in shown]
        for column, values in enumerate(sides, 1):
            points = graph_objects.Scatter(
                x=values,
                y=[_height(each) for each in shown],
                text=[each.name for each in shown],
                mode="markers+text",
                textposition="top center",
                cliponaxis=False,
                marker={"color": color, "symbol": symbol, "size": 12},
                name=kind,
                legendgroup=kind,
                showlegend=column == 1,
            )
            figure.add_trace(points, row=1, col=column)
    has_drop = result.winner.loss.drop is not None
    loss = ("drop in the metric" if result.has_metric else "drop in accuracy, points") if has_drop else "relative error"
    figure.add_hline(result.max_drop if has_drop else result.max_error, line_dash="dash", annotation_text="budget")
    figure.update_xaxes(title_text="size, MB", rangemode="tozero", col=1)
    figure.update_xaxes(title_text="time, ms", rangemode="tozero", col=2)
    figure.update_yaxes(title_text=loss, col=1)
    figure.update_layout(template="plotly_white", height=440, margin={"t": 30})
    page = jinja2.Template(_PAGE, autoescape=True)
    write_text(path, page.render(title=title, figure=figure.to_html(full_html=False), summary=summary))


def _kind(result: Optimization, candidate: Candidate) -> str:
    if candidate is result.winner:
        return "chosen"
    return "within the budget" if candidate.loss.usage <= 1 else "over the budget"


def _height(candidate: Candidate) -> float:
    return candidate.loss.drop.mean if candidate.loss.drop else candidate.loss.error
