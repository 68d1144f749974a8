"""Rendering the HTML templates. All text is escaped, and images are embedded in the page."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from chestlab import __version__
from chestlab.storage import write_file

_TEMPLATES = Environment(
    loader=PackageLoader("chestlab.experiments.reporting", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template` with `values`, and write the page to `path`."""
    page = _TEMPLATES.get_template(template).render(version=__version__, **values)
    write_file(path, page.encode(errors="backslashreplace"))


def data_url(content: bytes, media_type: str) -> str:
    """Return `content` as a base64 data URL of `media_type`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def image_url(image: Image.Image) -> str:
    """Return `image` as the data URL of a JPEG."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return data_url(buffer.getvalue(), "image/jpeg")
