"""Plots the candidates' size, time and loss, as one HTML file that works offline."""

import itertools
from pathlib import Path

import jinja2
from plotly import colors, graph_objects, subplots

from netconv.formats.writing.replacing import write_text
from netconv.workflows.optimization.results import Optimization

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
_HIGHEST_USAGE = 1000  # in percent. A ruined candidate would leave no room for the others.


def write_plot(path: Path, result: Optimization, title: str, summary: str) -> None:
    """`summary` is HTML, which stands below the plots."""
    figure = subplots.make_subplots(cols=3, horizontal_spacing=0.07)
    for candidate, color in zip(result.candidates, itertools.cycle(colors.qualitative.D3), strict=False):
        is_winner, drop = candidate is result.winner, candidate.loss.drop
        usage = min(100 * candidate.loss.usage, _HIGHEST_USAGE)
        interval = drop and {"array": [drop.high - drop.mean], "arrayminus": [drop.mean - drop.low], "color": color}
        places: list[dict[str, object]] = [
            {"x": [candidate.bytes / 1e6], "y": [usage]},
            {"x": [result.candidates[0].ms / candidate.speedup], "y": [usage]},
            {"x": [candidate.name], "y": [drop.mean if drop else candidate.loss.error], "error_y": interval},
        ]
        marker = {"color": color, "symbol": "star" if is_winner else "circle", "size": 18 if is_winner else 11}
        name = f"{candidate.name} (chosen)" if is_winner else candidate.name
        for column, place in enumerate(places, 1):
            style = {"mode": "markers", "marker": marker, "name": name, "legendgroup": name, "showlegend": column == 1}
            figure.add_trace(graph_objects.Scatter(**place, **style), row=1, col=column)
    for column, axis in enumerate(("size, MB", "time, ms"), 1):
        figure.update_xaxes(title_text=axis, rangemode="tozero", col=column)
        figure.update_yaxes(title_text="share of the budget on other data, %", col=column)
        figure.add_hline(100, line_dash="dash", row=1, col=column)
    if result.max_drop is None:
        figure.update_yaxes(title_text="largest relative error", col=3)
    else:
        figure.update_yaxes(title_text="drop in the metric" if result.has_metric else "drop in accuracy, points", col=3)
    figure.update_layout(template="plotly_white", height=440, margin={"t": 30})
    page = jinja2.Template(_PAGE, autoescape=True)
    write_text(path, page.render(title=title, figure=figure.to_html(full_html=False), summary=summary))
