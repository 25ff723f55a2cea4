"""The products to read, from a folder for each, from a table, or from the benchmark's JSON Lines.

This module only lists files, and opens no image. What is wrong with one product becomes its
`problem`, and input that belongs to no product becomes a `Failure`, so that a run can go on.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from reelvec.errors import InputError
from reelvec.extract.gold import record_id
from reelvec.extract.schema import (
    CATEGORY_HEADINGS,
    ID_HEADINGS,
    TOP_CATEGORY_HEADINGS,
    Schema,
    Schemas,
    is_image_heading,
    make_schema,
    split_list,
)
from reelvec.io.cells import is_gap
from reelvec.io.reading import JSON_SUFFIXES, json_object, numbered_lines, reading
from reelvec.io.tables import TABLE_SUFFIXES, Table, find_table, holds_pictures, read_sheets
from reelvec.media.discovery import walk_files
from reelvec.media.files import SUFFIXES, VIDEO_SUFFIXES, is_url
from reelvec.results import Failure

URLS_ARE_NOT_FETCHED = "URLs are not fetched: download the images, and list their files"
_MAX_IMAGES = 1000
_RECORD_ERRORS = (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError)
_COLUMNS = {  # all but `schema` are named as the fields of `Product`
    "id": ID_HEADINGS,
    "title": "title productname name 标题 商品标题 商品名称 产品名称 名称",
    "category": CATEGORY_HEADINGS,
    "top_category": TOP_CATEGORY_HEADINGS,
    "entity": "mainentity entity 主体",
    "variant": "variant model 型号",
    "schema": "cpvschema schema properties attributes propertynames 属性 属性列表",
}
# What a cell reads as, when Excel or WPS shows a picture in it.
_PICTURE_CELL = re.compile(r"#VALUE!|=?(_xlfn\.)?DISPIMG\(.*")
_IMAGE_SUFFIXES = (SUFFIXES - VIDEO_SUFFIXES) | {".gif", ".pdf"}
_CLUTTER = re.compile(r"\..*|~\$.*|__MACOSX|thumbs\.db|desktop\.ini|.*\.jsonl\.cache", re.I | re.S)
_END_OF_ID = re.compile(r"(?=[_ ])")  # not a hyphen: "A-1.jpg" may well show the product A-1


@dataclass(frozen=True)
class Product:
    """One product to read.

    Attributes:
        id: Its id, which is its row's `item_id`.
        images: Its image and PDF files, relative to `folder`.
        schema: The properties to read.
        folder: Where the paths of its files start.
        title: Its title in the shop. It is never evidence for a value.
        entity: What it is, in a few words, for the prompt.
        category: Its narrowest category, which may choose its schema.
        top_category: Its widest category, which chooses the schema if `category` has none.
        variant: The model or size that heads its row in a table of several.
        gold: The benchmark's values, which are copied to the row and never shown to a reader.
        single: If this record is only one image of a product, the fields that that adds to its row.
        image_records: The benchmark's record of each image.
        other_files: The files in its folder that are neither images nor PDFs.
        problem: Why it cannot be read, if it cannot.
    """

    id: str
    images: tuple[str, ...]
    schema: Schema
    folder: Path = Path()
    title: str = ""
    entity: str = ""
    category: str = ""
    top_category: str = ""
    variant: str = ""
    gold: Any = None
    single: dict[str, Any] | None = None
    image_records: tuple[dict[str, Any], ...] = ()
    other_files: tuple[str, ...] = ()
    problem: str = ""


@dataclass
class ProductList:
    """What `read_products` found.

    Attributes:
        products: The products, in the order in which they are listed.
        failed: The input that belongs to no product, such as a bad line or a stray image.
    """

    products: list[Product] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)


def read_products(
    path: str | os.PathLike[str],
    schema: str | os.PathLike[str] | None = None,
    images: str | os.PathLike[str] | None = None,
    encoding: str = "utf-8-sig",
) -> ProductList:
    """List the products to read, each with its images and properties.

    Args:
        path: A folder that has a folder for each product, a CSV or xlsx table, or the benchmark's
            JSON Lines file.
        schema: A file with the properties, for products that list none. In a folder of products,
            the default is its file `schema.*`.
        images: The folder at which a table's or a JSON file's image paths start. The default is
            the folder of that file.
        encoding: The encoding of text files, such as "gbk", or of some by name: "a.csv=gbk".

    Returns:
        The products, and the input that belongs to none.

    Raises:
        InputError: If a file cannot be read, or no product has properties to read.
    """
    source = Path(path)
    if not os.path.exists(source):
        raise InputError(f"cannot read {source}: no such file or folder")
    if images and not os.path.isdir(images):
        raise InputError(f"cannot read images from {images}: no such folder")
    if images and source.is_dir():
        raise InputError(f"--images is for a list of products, and {source} is a folder")
    if schema is None and source.is_dir():
        schema = min(source.glob("[Ss]chema.*"), default=None)
    schemas = Schemas(Path(schema) if schema else None, encoding)
    image_folder = Path(images or source.parent)

    failed: list[Failure] = []
    with reading(source):
        if source.is_dir():
            listed = _from_folders(source, schemas, failed)
        elif source.suffix.lower() in TABLE_SUFFIXES:
            listed = _from_table(source, image_folder, encoding, failed)
        elif source.suffix.lower() in JSON_SUFFIXES:
            listed = _from_json_lines(source, image_folder, encoding, failed)
        else:
            raise ValueError("give a folder, or a .jsonl, .csv or .xlsx file")
        products = _first_of_each_id(listed, source, failed)
        if not products:
            cause = f" ({failed[0].reason})" if failed else ""
            raise ValueError(f"it holds no products{cause}")

    products = [_with_schema_and_problem(product, schemas) for product in products]
    if not any(product.schema for product in products):
        cause = f"{schema} has none of its categories" if schema else "name a file with --schema"
        raise InputError(f"no product in {source} has properties to read: {cause}")
    return ProductList(products, failed)


def split_by_image(products: Iterable[Product]) -> Iterator[Product]:
    """Make a record of each image of each product, as the benchmark's single-image setting does."""
    for product in products:
        if product.single is not None or not product.images:
            yield product
            continue
        for index, image in enumerate(product.images):
            record = product.image_records[index] if product.image_records else {}
            yield replace(
                product,
                id=str(record.get("record_id") or f"{product.id}#{index}"),
                images=(image,),
                gold=None,
                single={"original_item_id": product.id, "image_source": record.get("image_source")},
                other_files=(),
            )


def _first_of_each_id(
    products: Iterable[Product], source: Path, failed: list[Failure]
) -> list[Product]:
    by_id: dict[str, Product] = {}
    for product in products:
        first = by_id.setdefault(product.id, product)
        if first != product:
            cause = f"the id {product.id!r} is used twice; the first product is read"
            failed.append(Failure(str(source), cause))
    return list(by_id.values())


def _with_schema_and_problem(product: Product, schemas: Schemas) -> Product:
    """Return a product with its final schema, and with the reason if it cannot be read.

    A product that lists its own properties keeps them, each with the unit, aliases and limits that
    its category's schema gives. Any other product gets that whole schema.
    """
    category_schema = schemas.of(product.category, product.top_category)
    details = {item.name: item for item in category_schema}
    schema = tuple(details.get(item.name, item) for item in product.schema) or category_schema
    problem = product.problem
    if not schema:
        problem = f"there is no schema for its category {product.category!r}"
    elif len(product.images) > _MAX_IMAGES:
        problem = f"its {len(product.images):,} images are past the limit of {_MAX_IMAGES:,}"
    elif not product.images:
        problem = problem or "it has no images"
    return replace(product, schema=schema, problem=problem)


# The benchmark's JSON Lines


def _from_json_lines(
    path: Path, folder: Path, encoding: str, failed: list[Failure]
) -> Iterator[Product]:
    for number, line in numbered_lines(path, encoding):
        try:
            yield _from_json_row(json_object(line), folder)
        except _RECORD_ERRORS as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            failed.append(Failure(str(path), f"line {number}: {cause}"))


def _from_json_row(row: dict[str, Any], folder: Path) -> Product:
    single = None
    images = row.get("images") or row.get("image_paths") or []
    if "image_path" in row and not images:
        images = [row["image_path"]]
        single = {"original_item_id": row.get("item_id"), "image_source": row.get("image_source")}
    elif isinstance(images, str):
        images = [images]
    records = [image if isinstance(image, dict) else {"image_path": image} for image in images]
    records.sort(key=_main_image_first)
    return Product(
        id=record_id(row),
        images=tuple(os.fspath(record["image_path"]) for record in records),
        schema=make_schema(row.get("cpv_schema") or ()),
        folder=folder,
        title=str(row.get("title") or ""),
        entity=str(row.get("main_entity") or ""),
        category=str(row.get("cate_name") or ""),
        top_category=str(row.get("cate1_name") or ""),
        variant=str(row.get("variant") or ""),
        gold=row.get("cpv_results"),
        single=single,
        image_records=tuple(records),
    )


def _main_image_first(record: dict[str, Any]) -> tuple[bool, int]:
    return record.get("image_source") != "main_image", int(record.get("image_index") or 0)


# Tables


@dataclass
class _TableProduct:
    """What the rows of one product say, gathered from a table in which it may have several."""

    fields: dict[str, Any] = field(default_factory=dict)  # of its `Product`
    property_names: list[str] = field(default_factory=list)
    locations: list[str] = field(default_factory=list)  # files and folders
    has_urls: bool = False


def _from_table(
    path: Path, folder: Path, encoding: str, failed: list[Failure]
) -> Iterator[Product]:
    """Read a table of products. With no column of images, a product's id names its files."""
    table = find_table(read_sheets(path, encoding), _COLUMNS)
    if not table:
        raise ValueError("it has no header with `item_id` or `sku`")
    table = table.only_item_rows("id", ID_HEADINGS)
    products = _group_rows(table, path, folder, failed)

    if any(map(is_image_heading, table.header)):
        causes = ["its row names no images"]
    else:
        for product_id, locations in _locations_by_id(folder, products).items():
            products[product_id].locations = locations
        causes = [
            f"no column is headed `images`, and {folder} has no folder or file of its name "
            "(see --images)"
        ]
    if holds_pictures(path):
        causes.append("pictures inside a workbook are not read: save them, and list their files")

    for product in products.values():
        problem = ""
        if not product.locations:
            problem = "; ".join([*causes, URLS_ARE_NOT_FETCHED] if product.has_urls else causes)
        files = _files_at(folder, product.locations, failed)
        yield Product(
            images=files.images,
            other_files=files.others,
            schema=make_schema(product.property_names),
            folder=folder,
            problem=problem,
            **product.fields,
        )


def _group_rows(
    table: Table, path: Path, folder: Path, failed: list[Failure]
) -> dict[str, _TableProduct]:
    """Gather a table's rows by product id. Of a field that differs, the first is taken."""
    image_columns = [index for index, text in enumerate(table.header) if is_image_heading(text)]
    products: dict[str, _TableProduct] = {}
    for record, row in zip(table.records(), table.rows, strict=True):
        product_id = record["id"]
        if is_gap(product_id) or not product_id.strip("./"):
            failed.append(Failure(str(path), f"the row {row} has no id"))
            continue
        product = products.setdefault(product_id, _TableProduct())
        product.property_names += split_list(record.pop("schema", ""))
        for name, text in record.items():
            if not text:
                continue
            first = product.fields.setdefault(name, text)
            if first != text and name in ("variant", "category"):
                cause = f"the rows of {product_id!r} differ in their {name}; {first!r} is taken"
                failed.append(Failure(str(path), cause))
        product.has_urls |= any(map(is_url, row))
        for index in image_columns:
            product.locations += _locations_in_cell(row[index], folder)
    return products


def _locations_in_cell(cell: str, folder: Path) -> list[str]:
    if _PICTURE_CELL.fullmatch(cell):
        return []
    is_one_path = os.path.exists(folder / cell)  # even with a comma, as in "a, b.png"
    locations = [cell] if is_one_path else split_list(cell)
    return [location for location in locations if not is_gap(location)]


def _locations_by_id(folder: Path, product_ids: Iterable[str]) -> dict[str, list[str]]:
    """Return what each id names in `folder`: a folder, and files such as ID.jpg and ID_2.jpg.

    A file that several ids would fit goes to the longest.
    """
    locations = {name: [name] if os.path.exists(folder / name) else [] for name in product_ids}
    for image in _list_folder(folder).images:
        stem = os.path.splitext(image)[0]
        prefixes = [stem[: end.start()] for end in _END_OF_ID.finditer(stem)]
        fitting_ids = [prefix for prefix in (*prefixes, stem) if prefix in locations]
        if fitting_ids:
            locations[fitting_ids[-1]].append(image)
    return locations


# Folders


class _FolderContents(NamedTuple):
    """The images and the subfolders that lie directly in one folder."""

    images: list[str]
    folders: list[str]


class _ProductFiles(NamedTuple):
    """A product's files: the images that are read, and those of other kinds."""

    images: tuple[str, ...]
    others: tuple[str, ...]


def _from_folders(root: Path, schemas: Schemas, failed: list[Failure]) -> Iterator[Product]:
    """Read a folder that holds a folder for each product, or that is itself one product.

    A folder that is named for one of the schema's categories holds products instead. Its
    neighbours that hold only folders are then categories too.
    """
    stray_images, folders = _list_folder(root)
    if stray_images and not folders:
        yield Product(_folder_id(root.resolve().name), tuple(stray_images), (), root)
        return
    has_categories = any(map(schemas.has, folders))
    for name in folders:
        try:
            images, subfolders = _list_folder(root / name)
        except OSError as error:
            problem = f"its folder cannot be read: {error.strerror}"
            yield Product(_folder_id(name), (), (), root, problem=problem)
            continue
        if not images and not subfolders and any((root / name).glob("*.jsonl.cache")):
            continue  # it holds an earlier run's output
        is_category = schemas.has(name) or (has_categories and subfolders and not images)
        if is_category and subfolders:
            stray_images += [f"{name}/{image}" for image in images]
            for subfolder in subfolders:
                yield _folder_product(root, f"{name}/{subfolder}", name, failed)
        else:
            yield _folder_product(root, name, name if is_category else "", failed)
    failed += [Failure(str(root / image), "it is in no product's folder") for image in stray_images]


def _folder_product(root: Path, location: str, category: str, failed: list[Failure]) -> Product:
    files = _files_at(root, [location], failed)
    product_id = _folder_id(os.path.basename(location))
    return Product(product_id, files.images, (), root, category=category, other_files=files.others)


def _folder_id(folder_name: str) -> str:
    """Spell out any bytes that are not UTF-8, so that the id comes back whole from a sheet."""
    return os.fsencode(folder_name).decode(errors="backslashreplace")


def _list_folder(folder: Path) -> _FolderContents:
    """Return the names of the images and the folders that lie directly in a folder."""
    contents = _FolderContents([], [])
    names = [name for name in os.listdir(folder) if not _CLUTTER.fullmatch(name)]
    for name in sorted(names, key=_reading_order):
        if os.path.isdir(folder / name):
            contents.folders.append(name)
        elif _is_image_or_pdf(name):
            contents.images.append(name)
    return contents


def _files_at(folder: Path, locations: Iterable[str], failed: list[Failure]) -> _ProductFiles:
    """Return the files at or under each location. A named file is read, whatever its suffix."""
    images = []
    others = []
    for location in locations:
        if not os.path.exists(folder / location):
            location = location.replace("\\", "/")  # it may have been typed on Windows
        if not os.path.isdir(folder / location):
            images.append(location)
            continue
        entries = walk_files(str(folder / location), failed)
        paths = [entry.path for entry in entries if not _CLUTTER.fullmatch(entry.name)]
        names = [os.path.relpath(path, folder / location) for path in paths]
        for name in sorted(names, key=_reading_order):
            if _is_image_or_pdf(name):
                images.append(os.path.join(location, name))
            else:
                others.append(os.path.join(location, name))
    return _ProductFiles(tuple(dict.fromkeys(images)), tuple(dict.fromkeys(others)))


def _is_image_or_pdf(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _IMAGE_SUFFIXES


def _reading_order(name: str) -> tuple[bool, str]:
    """A sort key under which a main image comes first, and 2 before 10."""
    is_main = "main" in name.lower() or "主图" in name
    return not is_main, re.sub(r"\d+", lambda number: number[0].zfill(20), name.casefold())
