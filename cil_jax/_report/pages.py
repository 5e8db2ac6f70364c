"""Renders a page as one file that works offline, and in which users' text stays text."""

import base64
import datetime
from pathlib import Path

import cv2
import jinja2
import numpy as np
import simplejpeg

_THUMBNAIL = 160


def inline(content: bytes, kind: str = "png") -> str:
    """An image file's bytes as the `src` of an <img>."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _thumbnail(view: np.ndarray) -> str:
    small = cv2.resize(view, (_THUMBNAIL,) * 2, interpolation=cv2.INTER_AREA)
    return inline(simplejpeg.encode_jpeg(small), "jpeg")


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")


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
    environment.filters |= {"number": _number, "thumbnail": _thumbnail}
    environment.globals["now"] = _now
    return environment.get_template(template).render(**values)
