"""Writing an HTML page from one of the templates beside this file. Users' text stays text in it."""

from pathlib import Path
from typing import Any

import jinja2

from dschat.utils.errors import UserError


def write_page(template: str, file: Path, flag: str, **values: Any) -> None:
    """`flag` is the one with which the user chooses the place."""
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = templates.get_template(template).render(values)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"{file} cannot be written: {error.strerror}. Choose another place with {flag}.") from None
