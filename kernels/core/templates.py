"""Loads and renders the kernels' Jinja templates. Every source is the prelude, followed by one template."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta

from netconv.kernels.core.formula import VALUE_TYPES, Opcode

_LOADER = jinja2.FileSystemLoader(sorted(path.parent for path in Path(__file__).parents[1].glob("*/__init__.py")))
_ENVIRONMENT = jinja2.Environment(
    loader=_LOADER, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, auto_reload=False
)


@lru_cache(maxsize=4096)
def render(template: str, **context: Any) -> str:
    parts = (_ENVIRONMENT.get_template(f"{name}.cl") for name in ("prelude", template))
    return "\n".join(part.render(element_types=VALUE_TYPES, Opcode=Opcode, **context) for part in parts)


@cache
def template_texts(file_name: str) -> dict[str, str]:
    """The text of a template and of all that it includes or imports, by file name."""
    text, _, _ = _LOADER.get_source(_ENVIRONMENT, file_name)
    texts = {file_name: text}
    for name in filter(None, jinja2.meta.find_referenced_templates(_ENVIRONMENT.parse(text))):
        texts |= template_texts(name)
    return texts
