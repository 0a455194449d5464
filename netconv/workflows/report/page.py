"""Writes the report as one file, with its data, scripts and styles inside."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from netconv.formats.writing.replacing import write_text


def write_page(path: Path, content: Mapping[str, Any]) -> None:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    write_text(path, templates.get_template("page.html").render(content=content, plotly=get_plotlyjs()))
