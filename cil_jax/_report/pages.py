"""Renders a page as one file that works offline, and in which users' text stays text."""

import base64
from pathlib import Path

import jinja2


def inline(picture: bytes, kind: str = "png") -> str:
    """A picture's bytes as the `src` of an image."""
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


def _number(value: float | None, places: int = 1) -> str:
    return "–" if value is None else f"{value:,.{places}f}"


def render(template: str, /, **values: object) -> str:
    """Fills a file of `templates/`, such as "release.html"."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    return environment.get_template(template).render(**values)
