"""The three files that a person gets beside a run's rows.

- The table has a row for each product and a column for each property, as a catalogue keeps them.
- The sheet has a line for each value, the doubtful ones first. `corrections` reads its marks back.
- The page shows each product's values beside its images, with their boxes drawn.

In both workbooks every cell is text, so that 0402, 1/2 and =A1 stay as they are.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import DEFAULT_FONT, Font, NamedStyle, PatternFill
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation

from reelvec.extract.cache import open_cache, work_folder
from reelvec.extract.claims import OTHER_VARIANT
from reelvec.extract.output import Row
from reelvec.io.cache import ResultCache
from reelvec.io.writing import atomic_write, file_sha256, load_template

# The states of a value, with the most doubtful first, and then those of a property that has none.
_STATES = (
    "held", "conflict", "unconfirmed", "confirmed", "known", "other variant",
    "not read", "not shown",
)  # fmt: skip
_WHY_UNCONFIRMED = {
    "relabelled": "it is printed under another name",
    "elsewhere": "it is printed, but not under the property's name",
    "other_row": "OCR finds it in another row or column",
    "not_found": "OCR does not find it on the image",
    "unchecked": "it was not checked",
}

# Excel's limits.
_MAX_COLUMNS = 16_384
_MAX_LINES = 1_048_575  # under the header
_MAX_LINKS = 65_000  # in a sheet; Excel takes more for damage
_MAX_CELL_CHARS = 32_767
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

_TEXT_FORMAT = "@"
# A cell takes a style by its name many times faster than it takes a font or a fill.
_STYLES: dict[str, dict[str, Any]] = {
    "heading": {"font": Font(bold=True), "fill": PatternFill("solid", fgColor="E8EAED")},
    "link": {"font": Font(color="0563C1", underline="single")},
    "highlight": {"font": DEFAULT_FONT, "fill": PatternFill("solid", fgColor="FFE699")},
}


class _SheetColumn(NamedTuple):
    """A worksheet column's heading and layout."""

    heading: str
    width: int = 9
    choices: str = ""  # for a drop-down list, joined by commas
    is_hidden: bool = False


class _SheetCell(NamedTuple):
    """A worksheet cell. It is always written as text."""

    text: str
    link: str = ""
    is_highlighted: bool = False


_SheetLine = Mapping[int, _SheetCell]  # by column, from 0; empty cells may be left out

_TABLE_COLUMNS = (
    _SheetColumn("item_id", 18),
    _SheetColumn("title", 32),
    _SheetColumn("category", 16),
)
_VALUE_COLUMNS = (
    _SheetColumn("item_id", 18),
    _SheetColumn("property", 18),
    _SheetColumn("value", 24),
    _SheetColumn("verdict", 9, choices="right,wrong"),
    _SheetColumn("correction", 20),
    _SheetColumn("state", 13),
    _SheetColumn("why", 44),
    _SheetColumn("printed", 32),
    _SheetColumn("variant", 16),
    _SheetColumn("image", 30),
    _SheetColumn("catalogue", 13),
    _SheetColumn("extracted", is_hidden=True),  # it shows whether `value` was typed over
)
_OUTCOME_COLUMNS = (
    _SheetColumn("item_id", 18),
    _SheetColumn("title", 40),
    _SheetColumn("outcome", 10),
    _SheetColumn("reported", 10),
    _SheetColumn("problems", 80),
    _SheetColumn("skipped", 80),
)


class _ReviewedValue(NamedTuple):
    """A value of a row, with its state: how much it needs a person's eye, and `why`."""

    name: str
    value: str
    state: str
    why: str
    catalogue: str
    evidence: list[Row]

    @property
    def variants(self) -> str:
        variants = dict.fromkeys(entry["variant"] for entry in self.evidence)
        return ", ".join(filter(None, variants))


def write_review(out: Path, rows: Callable[[], Iterable[Row]]) -> dict[str, str]:
    """Write the three files beside `out`, and return their paths. `rows` gives the rows afresh."""
    return {
        "table": _save_beside(out, "table.xlsx", _write_table, rows()),
        "sheet": _save_beside(out, "review.xlsx", _write_sheet, rows()),
        "page": _save_beside(out, "review.html", _write_page, rows()),
    }


def _save_beside(
    out: Path, name: str, write: Callable[[BinaryIO, Iterable[Row]], None], rows: Iterable[Row]
) -> str:
    """Write a file as OUT.review.xlsx, or as OUT.review-2.xlsx and so on to spare someone's edits.

    The cache keeps the hash of each file that a run wrote, which shows that nobody has edited it.
    """
    draft = work_folder(out) / name
    with atomic_write(draft) as file:
        write(file, rows)
    with open_cache(work_folder(out)) as cache:
        path = out.with_name(f"{out.stem}.{name}")
        numbers = count(2)
        while not _may_write_over(path, cache):
            path = out.with_name(f"{out.stem}.{draft.stem}-{next(numbers)}{draft.suffix}")
        cache.put(True, "wrote", file_sha256(draft))
    return str(draft.replace(path))


def _may_write_over(path: Path, cache: ResultCache) -> bool:
    # Excel and LibreOffice leave these beside a file that is open, perhaps with unsaved edits.
    lock_names = (f"~${path.name}", f".~lock.{path.name}#")
    if any(path.with_name(name).exists() for name in lock_names):
        return False
    if not os.path.lexists(path):
        return True
    return path.is_file() and bool(cache.get("wrote", file_sha256(path)))


def _values_of(row: Row) -> Iterator[_ReviewedValue]:
    """Yield the reported values of a row, and then the held ones."""
    for value in (*row["prediction_cpv_results"], *row["held"]):
        state, why = _state_and_why(value)
        yield _ReviewedValue(
            name=value["property_name"],
            value=value["property_value"],
            state=state,
            why=why,
            catalogue=value.get("catalogue", ""),
            evidence=value["evidence"],
        )


def _state_and_why(value: Row) -> tuple[str, str]:
    if reason := value.get("reason"):
        return ("other variant" if reason == OTHER_VARIANT else "held"), reason
    if value.get("conflict"):
        return "conflict", "another image or reader gives another value"
    if value.get("catalogue") in ("confirmed", "unseen"):
        return "known", ""
    if why := _WHY_UNCONFIRMED.get(value["evidence"][0]["check"]):
        return "unconfirmed", why
    return "confirmed", ""


def image_link(row: Row, image: str) -> str:
    """Return the URL of one of a row's images, relative to the folder of the rows' file."""
    path = row.get("pdf_pages", {}).get(image) or os.path.join(row["image_folder"], image)
    scheme = "file://" if os.path.isabs(path) else ""
    # Quoting keeps a name such as "javascript:..." a name.
    return scheme + quote(os.fsencode(path.replace(os.sep, "/")))


# The table


def _write_table(file: BinaryIO, rows: Iterable[Row]) -> None:
    """Write the workbook that has a row for each product and a column for each property.

    Properties that do not fit in one sheet go on to further ones, beside the ids again.
    """
    properties_per_sheet = _MAX_COLUMNS - len(_TABLE_COLUMNS)
    property_indices: dict[str, int] = {}
    lines_by_sheet: dict[int, list[_SheetLine]] = defaultdict(list)
    for row in rows:
        first_cells = {
            0: _SheetCell(row["item_id"], is_highlighted=row["outcome"] != "done"),
            1: _SheetCell(row["title"]),
            2: _SheetCell(row["cate_name"]),
        }
        product_lines = {0: dict(first_cells)}  # by sheet
        for name, cell in _property_cells(row).items():
            index = property_indices.setdefault(name, len(property_indices))
            sheet_index, offset = divmod(index, properties_per_sheet)
            line = product_lines.setdefault(sheet_index, dict(first_cells))
            line[len(_TABLE_COLUMNS) + offset] = cell
        for sheet_index, line in product_lines.items():
            lines_by_sheet[sheet_index].append(line)

    book = _new_workbook()
    property_columns = [_SheetColumn(name, 18) for name in property_indices]
    for sheet_index, lines in sorted(lines_by_sheet.items()):
        title = f"more properties {sheet_index}" if sheet_index else "products"
        start = sheet_index * properties_per_sheet
        columns = [*_TABLE_COLUMNS, *property_columns[start : start + properties_per_sheet]]
        _add_sheets(book, title, columns, lines)
    book.save(file)


def _property_cells(row: Row) -> dict[str, _SheetCell]:
    """Return a cell for each property. It is highlighted if a value conflicts or is held."""
    texts: dict[str, list[str]] = {name: [] for name in row["cpv_schema"]}
    for reported in row["prediction_cpv_results"]:
        texts.setdefault(reported["property_name"], []).append(reported["property_value"])
    doubted = {
        value.name
        for value in _values_of(row)
        if value.state in ("held", "conflict") and value.catalogue != "contradicted"
    }
    return {
        name: _SheetCell("; ".join(values), is_highlighted=name in doubted)
        for name, values in texts.items()
    }


# The sheet


def _write_sheet(file: BinaryIO, rows: Iterable[Row]) -> None:
    """Write the review workbook: a sheet of values by state, and one of products, done last."""
    lines_by_state: dict[str, list[_SheetLine]] = {state: [] for state in _STATES}
    troubled_products = []
    done_products = []
    for row in rows:
        for value in _values_of(row):
            lines_by_state[value.state].append(_value_line(row, value))
        # A property with no value gets a line to fill in.
        for state, key in (("not read", "not_read"), ("not shown", "not_shown")):
            for name in row.get(key, ()):
                line = _line(_VALUE_COLUMNS, item_id=row["item_id"], property=name, state=state)
                lines_by_state[state].append(line)
        if row["outcome"] == "done":
            done_products.append(_outcome_line(row))
        else:
            troubled_products.append(_outcome_line(row))

    book = _new_workbook()
    value_lines = [line for lines in lines_by_state.values() for line in lines]
    _add_sheets(book, "values", _VALUE_COLUMNS, value_lines)
    _add_sheets(book, "products", _OUTCOME_COLUMNS, troubled_products + done_products)
    book.save(file)


def _value_line(row: Row, value: _ReviewedValue) -> _SheetLine:
    best_evidence = value.evidence[0] if value.evidence else {}
    image = best_evidence.get("image")
    return _line(
        _VALUE_COLUMNS,
        item_id=row["item_id"],
        property=value.name,
        value=value.value,
        state=value.state,
        why=value.why,
        printed=best_evidence.get("printed", ""),
        variant=value.variants,
        image=_SheetCell(image, image_link(row, image)) if image else "",
        catalogue=value.catalogue,
        extracted=value.value,
    )


def _outcome_line(row: Row) -> _SheetLine:
    return _line(
        _OUTCOME_COLUMNS,
        item_id=row["item_id"],
        title=row["title"],
        outcome=row["outcome"],
        reported=str(len(row["prediction_cpv_results"])),
        problems="; ".join(problem["cause"] for problem in row["problems"]),
        skipped="; ".join(f"{name}: {why}" for name, why in row["skipped_images"].items()),
    )


def _line(columns: Sequence[_SheetColumn], **cells_by_heading: str | _SheetCell) -> _SheetLine:
    line = {}
    for index, column in enumerate(columns):
        if cell := cells_by_heading.get(column.heading):
            line[index] = _SheetCell(cell) if isinstance(cell, str) else cell
    return line


# The page


def _write_page(file: BinaryIO, rows: Iterable[Row]) -> None:
    """Write the HTML page. It stays small, since images are linked and load as they come up."""
    products = (_page_section(index, row) for index, row in enumerate(rows))
    parts = load_template("extract/review.html").generate(products=products)
    file.writelines(part.encode(errors="replace") for part in parts)


def _page_section(product_index: int, row: Row) -> dict[str, Any]:
    """Return what the template shows of a product: numbered values, and images with their boxes."""
    values = sorted(_values_of(row), key=lambda value: _STATES.index(value.state))
    images: dict[str, dict[str, Any]] = {}
    lines = []
    for number, value in enumerate(values, 1):
        boxes = []
        for evidence in value.evidence:
            name = evidence["image"]
            if not name:
                continue
            if name not in images:
                link = image_link(row, name)
                images[name] = {"link": link, "size": evidence["image_size"], "boxes": []}
            if evidence["box"]:
                box = _box_in_percent(evidence["box"], images[name]["size"])
                box |= {"item": value, "number": number}
                images[name]["boxes"].append(box)
                boxes.append(box)
        line = {"item": value, "number": number}
        if boxes:  # the value's number links to its first box
            line["anchor"] = boxes[0]["anchor"] = f"v{product_index}-{number}"
        lines.append(line)
    return {"row": row, "lines": lines, "images": images}


def _box_in_percent(box: Sequence[int], image_size: Sequence[int]) -> dict[str, Any]:
    left, top, right, bottom = box
    width, height = image_size
    shares = {
        "left": left / width,
        "top": top / height,
        "width": (right - left) / width,
        "height": (bottom - top) / height,
    }
    return {name: round(100 * share, 2) for name, share in shares.items()}


# Workbooks


def _new_workbook() -> Workbook:
    book = Workbook(write_only=True)
    for name, parts in _STYLES.items():
        book.add_named_style(NamedStyle(name, number_format=_TEXT_FORMAT, **parts))
    return book


def _add_sheets(
    book: Workbook, title: str, columns: Sequence[_SheetColumn], lines: list[_SheetLine]
) -> None:
    """Add a sheet with a header. Lines that do not fit go on to further sheets."""
    starts = range(0, max(1, len(lines)), _MAX_LINES)
    for number, start in enumerate(starts, 1):
        sheet = book.create_sheet(title if number == 1 else f"{title} {number}")
        sheet_lines = lines[start : start + _MAX_LINES]
        _set_up_columns(sheet, columns, len(sheet_lines))
        sheet.append([_text_cell(sheet, column.heading, "heading") for column in columns])
        for index, line in enumerate(sheet_lines):
            sheet.append(_excel_row(sheet, line, index))


def _set_up_columns(sheet: Any, columns: Sequence[_SheetColumn], line_count: int) -> None:
    for number, column in enumerate(columns, 1):
        letter = get_column_letter(number)
        dimension = sheet.column_dimensions[letter]
        dimension.width = column.width
        dimension.hidden = column.is_hidden
        dimension.number_format = _TEXT_FORMAT
        if column.choices:
            last_row = min(line_count + 1, _MAX_LINES) + 1  # with one more line, for a new value
            cells = f"{letter}2:{letter}{last_row}"
            sheet.data_validations.append(
                DataValidation("list", f'"{column.choices}"', sqref=cells)
            )
    sheet.freeze_panes = "B2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{line_count + 1}"


def _excel_row(sheet: Any, line: _SheetLine, line_index: int) -> list[Any]:
    cells: list[Any] = [None] * (max(line) + 1)
    for column_index, (text, link, is_highlighted) in line.items():
        if link and line_index < _MAX_LINKS:
            cell = _text_cell(sheet, text, "link")
            # A link records where its cell is, so the cell must know that first.
            cell.row = line_index + 2
            cell.column = column_index + 1
            cell.hyperlink = link
            cells[column_index] = cell
        elif is_highlighted:
            cells[column_index] = _text_cell(sheet, text, "highlight")
        elif text:
            cells[column_index] = _text_cell(sheet, text)
    return cells


def _text_cell(sheet: Any, text: str, style: str = "") -> Any:
    text = _NOT_IN_XML.sub("\ufffd", text)[:_MAX_CELL_CHARS]
    cell: Any = WriteOnlyCell(sheet, text or None)
    cell.data_type = "s"  # or "=A1" would be a formula
    if style:
        cell.style = style
    else:
        cell.number_format = _TEXT_FORMAT
    return cell
