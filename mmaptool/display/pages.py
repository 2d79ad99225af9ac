"""Making a page from a template, and saving it. A page is one file, with no script and nothing to fetch."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import Any

import jinja2

from mmaptool import __version__
from mmaptool.display.table import Meter, Remark, plain
from mmaptool.errors import UsageError
from mmaptool.files import fs

_SUFFIXES = (".html", ".htm")
# Control characters, those that turn text around, and halves of surrogate pairs, which UTF-8 cannot hold.
_UNSAFE = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests |= {
        "meter": lambda cell: isinstance(cell, Meter),
        "remark": lambda cell: isinstance(cell, Remark),
    }
    environment.filters |= {
        "percent": lambda fraction: f"{100 * min(max(fraction, 0), 1):.1f}%",
        "sentence": lambda text: text[:1].upper() + text[1:],
    }
    return environment


def render(template: str, *, title: str | None, **values: Any) -> str:
    """Return a whole page with this `title`, or without one a fragment for a notebook."""
    html = _environment().get_template(template).render(title=title, version=__version__, **values)
    return _UNSAFE.sub(lambda match: plain(match[0]), html)


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raise, before any long work, if --html names a file that cannot be written or that may be someone's data."""
    path = Path(path)
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"the page cannot be saved as {path}", "give --html a file in a folder that can be written")
    if path.exists() and path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"{path} exists, and may not be a page", "give --html a name that ends in .html")


def save(path: str | os.PathLike[str], html: str) -> None:
    fs.write(os.path.abspath(path), html.encode())
