"""Renders the HTML templates of this package."""

import base64
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from glt_jax.files import open_atomic
from glt_jax.reporting import plots
from glt_jax.reporting.quantities import format_duration, format_quantity, format_share

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("glt_jax", "reporting"),
    autoescape=True,  # Paths, column names and class names come from users' files.
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters.update(duration=format_duration, quantity=format_quantity, share=format_share)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def write_page(path: Path, template_name: str, **variables: Any) -> None:
    """Renders the template ``template_name`` with ``variables``, and replaces ``path``."""
    html = _TEMPLATES.get_template(template_name).render(variables)
    with open_atomic(path) as file:
        file.write(html.encode(errors="replace"))  # A file name need not be valid Unicode.


def encode_image(figure: Figure) -> str:
    """Returns ``figure`` as a PNG file in Base64."""
    return base64.b64encode(plots.render_png(figure)).decode()
