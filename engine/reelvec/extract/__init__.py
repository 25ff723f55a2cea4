"""Read a product's images into property-value pairs, each with its evidence."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reelvec.extract.matching import same_value
    from reelvec.extract.products import read_products
    from reelvec.extract.run import Report, extract
    from reelvec.extract.settings import Model, Settings

__all__ = ["Model", "Report", "Settings", "extract", "read_products", "same_value"]
_HOMES = {"read_products": "products", "Model": "settings", "Settings": "settings"}
_HOMES |= {"same_value": "matching", "extract": "run", "Report": "run"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'reelvec.extract' has no attribute {name!r}")
    return getattr(import_module(f"reelvec.extract.{_HOMES[name]}"), name)
