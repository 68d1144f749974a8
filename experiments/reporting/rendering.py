"""Rendering the templates of pages, drawings and the model card. Text is escaped, and images are embedded."""

import base64
import io
import re
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from PIL import Image

from chestlab import __version__
from chestlab.storage import write_file

_TEMPLATES = Environment(
    loader=PackageLoader("chestlab.experiments.reporting", ""),
    autoescape=select_autoescape(disabled_extensions=["md"], default=True),  # Markdown has the filter `md`
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
# An underscore within a word is plain text, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def render(template: str, **values: Any) -> bytes:
    """Return `template` rendered with `values`, as UTF-8."""
    text = _TEMPLATES.get_template(template).render(version=__version__, **values)
    if template.endswith(".svg"):
        text = _NOT_IN_XML.sub("", text).lstrip()
    return text.encode(errors="backslashreplace")


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template` with `values`, and write the page to `path`."""
    write_file(path, render(template, **values))


def data_url(content: bytes, media_type: str) -> str:
    """Return `content` as a base64 data URL of `media_type`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def image_url(image: Image.Image) -> str:
    """Return `image` as the data URL of a JPEG."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return data_url(buffer.getvalue(), "image/jpeg")


def _as_markdown(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(text).split()))


def _markdown_table(table: pd.DataFrame) -> str:
    heading, *rows = (list(map(_as_markdown, row)) for row in [("", *table.columns), *table.itertuples()])
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---", *["---:"] * len(table.columns)], *rows])


def _markdown_code(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


_TEMPLATES.filters |= {
    "md": _as_markdown,
    "table": _markdown_table,
    "code": _markdown_code,
    "svg_url": partial(data_url, media_type="image/svg+xml"),
}
