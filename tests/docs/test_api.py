"""The API reference is current, and explains every public name and argument."""

import runpy
from pathlib import Path

import reelvec
import reelvec.extract

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "api.md").read_text(encoding="utf-8")


def test_the_page_is_what_the_docstrings_give():
    render = runpy.run_path(str(DOCS / "make_api.py"))["render"]
    assert render() == PAGE, "run `make docs`"


def test_every_exported_name_is_on_the_page():
    for package in (reelvec, reelvec.extract):
        for name in package.__all__:
            assert f"`{package.__name__}.{name}`" in PAGE
