"""Write api.md from the docstrings of the public names. `make docs` runs it."""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/api.md"
INTRODUCTION = """# Python API

This page is made from the docstrings, by `make docs`. [Usage](usage.md#python) has an example, and
the [glossary](glossary.md) explains the terms. A path is a `str` or a `Path`, and
[media may be in memory](usage.md#media-in-memory). Where a function takes several paths or texts,
it also takes one. An argument written `name=` is given by keyword.
Names that are not on this page may change.
"""
# Each section's module, and its public names.
SECTIONS = {
    "The engine": ("reelvec", "Engine read_frames"),
    "Results": (
        "reelvec",
        "IndexReport Hit Item Scene Embeddings Classifications results.Classification "
        "results.LabelScore "
        "Captions results.Caption Frames Failure",
    ),
    "Errors": ("reelvec", "ReelvecError InputError UnknownItem MediaError ModelError StoreError"),
    "Store maintenance": (
        "reelvec.maintenance",
        "compact repair Repair remove merge export_vectors import_vectors",
    ),
    "The video suite": ("reelvec.evals.video", "evaluate Suite"),
    "Extraction": ("reelvec.extract", "read_products extract Settings Model Report same_value"),
    "Scoring attributes": ("reelvec.evals.attributes", "evaluate Scoring"),
}


class UnexplainedError(Exception):
    """Public names, arguments or fields that no docstring explains."""


def render() -> str:
    """Return the page. Raises `UnexplainedError` if it would have a gap."""
    package = griffe.load("reelvec", search_paths=[ROOT / "engine"], docstring_parser="google")
    gaps: list[str] = []
    blocks = [INTRODUCTION.rstrip()]
    for title, (module, names) in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            path = f"{module}.{name}"
            blocks += _describe(package[path.removeprefix("reelvec.")], path, gaps)
    if gaps:
        raise UnexplainedError(", ".join(gaps))
    return "\n\n".join(blocks) + "\n"


def _describe(member: griffe.Object, path: str, gaps: list[str], level: int = 3) -> Iterator[str]:
    """Yield the Markdown blocks of a function, a property, or a class with its public methods."""
    yield f"{'#' * level} `{path}`"
    if not member.docstring:
        gaps.append(path)
        return
    meanings = {}
    for section in member.docstring.parsed:
        if section.kind == "text":
            yield section.value
        elif section.kind in ("parameters", "attributes"):
            meanings |= {entry.name: entry.description for entry in section.value}
        elif section.kind in ("returns", "raises"):
            for entry in section.value:
                subject = f" `{entry.annotation}`" if section.kind == "raises" else ""
                yield f"{section.kind.value.capitalize()}{subject}: {_one_line(entry.description)}"

    arguments = _arguments(member)
    gaps += [f"{path}({each.name})" for each in arguments if each.name not in meanings]
    if arguments:
        rows = [_table_row(each, meanings.get(each.name, "")) for each in arguments]
        yield "\n".join(["| Name | Type | Default | Meaning |", "|---|---|---|---|", *rows])
    if member.is_function and str(member.returns) != "None":
        yield f"It returns `{member.returns}`."
    if member.name == "Engine":
        for name, method in member.members.items():
            is_callable = method.is_function or "property" in method.labels
            if is_callable and not name.startswith("_"):
                yield from _describe(method, f"Engine.{name}", gaps, level + 1)


def _arguments(member: griffe.Object) -> list[griffe.Parameter]:
    """Return a function's or constructor's parameters, or a named tuple's fields."""
    if member.is_attribute or member.name.endswith("Error"):
        return []
    if member.is_class and "__init__" not in member.all_members:
        fields = member.attributes.values()
        return [griffe.Parameter(field.name, annotation=field.annotation) for field in fields]
    return [parameter for parameter in member.parameters if parameter.name != "self"]


def _table_row(argument: griffe.Parameter, meaning: str) -> str:
    name = f"`{argument.name}`"
    if argument.kind == griffe.ParameterKind.keyword_only:
        name = f"`{argument.name}=`"
    default = "" if argument.default is None else f"`{argument.default}`"
    cells = [name, f"`{argument.annotation}`", default, _one_line(meaning)]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
