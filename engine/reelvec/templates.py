"""The HTML pages' templates. All text in them is escaped."""

from jinja2 import Environment, PackageLoader, Template


def template(path: str) -> Template:
    """`path` starts at the package. A report extends report.html."""
    loader = PackageLoader("reelvec", ".")
    return Environment(loader=loader, autoescape=True, lstrip_blocks=True).get_template(path)
