"""Attribute extraction: a product's images become property-value pairs, each with its evidence.

The modules, in the order in which a product meets them:

- `products`, `schema` and `gold` read the user's files, and `settings` holds the options.
- `run` works through all the products, and `stages` through the steps of one.
- `images` decodes and tiles its images, and `cache` keeps whatever was costly to make.
- `llm_reader` asks a `chat` model about them, and `answers` parses the reply. `ocr` reads them with
  no model, and checks what a model says.
- `claims` merges what the readers say, with `matching` and `notation` to tell equal values.
- `output` writes the row, with each value's numbers from `quantities`.
- `table` and the `review` modules write the files for people, and `corrections` reads their marks.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reelvec.extract.matching import same_value
    from reelvec.extract.products import read_products
    from reelvec.extract.run import Report, extract
    from reelvec.extract.settings import Model, Settings

__all__ = ["Model", "Report", "Settings", "extract", "read_products", "same_value"]

# Each name is loaded on first use, since every command imports `settings` from this package.
_MODULE_OF = {
    "Model": "settings",
    "Report": "run",
    "Settings": "settings",
    "extract": "run",
    "read_products": "products",
    "same_value": "matching",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'reelvec.extract' has no attribute {name!r}")
    return getattr(import_module(f"reelvec.extract.{_MODULE_OF[name]}"), name)
