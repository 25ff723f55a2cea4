"""List products from the benchmark's JSON Lines, from a table, or from a folder for each."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.extract import schema as headings
from reelvec.extract.gold import record_id
from reelvec.extract.schema import Schema, Schemas, make_schema, split_list
from reelvec.io.cells import is_gap
from reelvec.io.reading import JSON_SUFFIXES, json_object, numbered_lines, reading
from reelvec.io.tables import TABLE_SUFFIXES, find_table, holds_pictures, read_sheets
from reelvec.media.discovery import walk_files
from reelvec.media.files import SUFFIXES, VIDEO_SUFFIXES, is_url
from reelvec.results import Failure

MAX_IMAGES = 1000
_BAD_RECORD = (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError)
_NO_PLACE = "no column is headed `images`, and {} has no folder or file of its name (see --images)"
_PICTURES_ARE_NOT_READ = "pictures inside a workbook are not read: save them, and list their files"
_COLUMNS = {
    "id": headings.ID_HEADINGS,
    "title": "title productname name 标题 商品标题 商品名称 产品名称 名称",
    "category": headings.CATEGORY_HEADINGS,
    "top_category": headings.TOP_CATEGORY_HEADINGS,
    "entity": "mainentity entity 主体",
    "variant": "variant model 型号",
    "schema": "cpvschema schema properties attributes propertynames 属性 属性列表",
}


@dataclass(frozen=True)
class Product:
    """`images` are relative to `folder`. `variant` names this product's row in a size table."""

    id: str
    images: tuple[str, ...]
    schema: Schema
    folder: Path = Path()
    title: str = ""
    entity: str = ""
    category: str = ""
    top_category: str = ""
    variant: str = ""
    gold: Any = None  # as the benchmark gives it; it is copied out and never shown to a reader
    single: dict[str, Any] | None = None  # what a single-image record adds to its row
    image_records: tuple[dict[str, Any], ...] = ()  # the benchmark's, one for each image
    other_files: tuple[str, ...] = ()  # in its folder, and neither images nor PDFs
    problem: str = ""  # why it cannot be read


@dataclass
class ProductList:
    products: list[Product] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)  # what belongs to no product


def read_products(
    path: str | os.PathLike[str],
    schema: str | os.PathLike[str] | None = None,
    images: str | os.PathLike[str] | None = None,
    encoding: str = "utf-8-sig",
) -> ProductList:
    """`schema` serves products that list no properties. Image paths start at `images`, if given."""
    source = Path(path)
    if not os.path.exists(source):
        raise InputError(f"cannot read {source}: no such file or folder")
    if images and not os.path.isdir(images):
        raise InputError(f"cannot read images from {images}: no such folder")
    if images and source.is_dir():
        raise InputError(f"--images is for a list of products, and {source} is a folder")
    if schema is None and source.is_dir():
        schema = next(iter(sorted(source.glob("[Ss]chema.*"))), None)
    schemas = Schemas(Path(schema) if schema else None, encoding)
    folder, catalogue = Path(images or source.parent), ProductList()
    with reading(source):
        if source.is_dir():
            found = _from_folders(source, schemas, catalogue.failed)
        elif source.suffix.lower() in TABLE_SUFFIXES:
            found = _from_table(source, folder, encoding, catalogue.failed)
        elif source.suffix.lower() in JSON_SUFFIXES:
            found = _from_lines(source, folder, encoding, catalogue.failed)
        else:
            raise ValueError("give a folder, or a .jsonl, .csv or .xlsx file")
        by_id: dict[str, Product] = {}
        for product in found:
            if by_id.setdefault(product.id, product) != product:
                cause = f"the id {product.id!r} is used twice; the first product is read"
                catalogue.failed.append(Failure(str(source), cause))
        if not by_id:
            cause = f" ({catalogue.failed[0].reason})" if catalogue.failed else ""
            raise ValueError(f"it holds no products{cause}")
    catalogue.products = [_completed(product, schemas) for product in by_id.values()]
    if not any(product.schema for product in catalogue.products):
        cause = f"{schema} has none of its categories" if schema else "name a file with --schema"
        raise InputError(f"no product in {source} has properties to read: {cause}")
    return catalogue


def one_for_each_image(products: Iterable[Product]) -> Iterator[Product]:
    """The benchmark's single-image setting: each image is a record of its own."""
    for product in products:
        if product.single is not None or not product.images:
            yield product
            continue
        for place, image in enumerate(product.images):
            given = product.image_records[place] if product.image_records else {}
            single = {"original_item_id": product.id, "image_source": given.get("image_source")}
            name = str(given.get("record_id") or f"{product.id}#{place}")
            yield replace(
                product, id=name, images=(image,), gold=None, single=single, other_files=()
            )


def _completed(product: Product, schemas: Schemas) -> Product:
    general = schemas.of(product.category, product.top_category)
    details = {item.name: item for item in general}
    schema = tuple(details.get(item.name, item) for item in product.schema) or general
    problem = product.problem
    if not schema:
        problem = f"there is no schema for its category {product.category!r}"
    elif len(product.images) > MAX_IMAGES:
        problem = f"its {len(product.images):,} images are past the limit of {MAX_IMAGES:,}"
    elif not product.images:
        problem = problem or "it has no images"
    return replace(product, schema=schema, problem=problem)


def _from_lines(
    path: Path, folder: Path, encoding: str, failed: list[Failure]
) -> Iterator[Product]:
    for number, line in numbered_lines(path, encoding):
        try:
            yield _from_record(json_object(line), folder)
        except _BAD_RECORD as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            failed.append(Failure(str(path), f"line {number}: {cause}"))


def _from_record(row: dict[str, Any], folder: Path) -> Product:
    single = None
    listed = row.get("images") or row.get("image_paths") or []
    if "image_path" in row and not listed:
        listed = [row["image_path"]]
        single = {"original_item_id": row.get("item_id"), "image_source": row.get("image_source")}
    records = [
        item if isinstance(item, dict) else {"image_path": item}
        for item in ([listed] if isinstance(listed, str) else listed)
    ]
    records.sort(
        key=lambda r: (r.get("image_source") != "main_image", int(r.get("image_index") or 0))
    )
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


def _from_table(
    path: Path, folder: Path, encoding: str, failed: list[Failure]
) -> Iterator[Product]:
    """A product may have several rows. With no column of images, its id names them."""
    if not (table := find_table(read_sheets(path, encoding), _COLUMNS)):
        raise ValueError("it has no header with `item_id` or `sku`")
    table = table.only_item_rows("id", headings.ID_HEADINGS)
    columns = [at for at, heading in enumerate(table.header) if headings.heads_images(heading)]
    fields: dict[str, dict[str, Any]] = {}
    properties: dict[str, list[str]] = {}
    places: dict[str, list[str]] = {}
    with_urls = set()
    for record, row in zip(table.records(), table.rows, strict=True):
        if is_gap(name := record["id"]) or not name.strip("./"):
            failed.append(Failure(str(path), f"the row {row} has no id"))
            continue
        own = fields.setdefault(name, {})
        properties.setdefault(name, []).extend(split_list(record.pop("schema", "")))
        for key, text in record.items():
            if text and own.setdefault(key, text) != text and key in ("variant", "category"):
                cause = f"the rows of {name!r} differ in their {key}; {own[key]!r} is taken"
                failed.append(Failure(str(path), cause))
        if any(map(is_url, row)):
            with_urls.add(name)
        for cell in (row[at] for at in columns if not headings.PICTURE_CELL.fullmatch(row[at])):
            listed = [cell] if os.path.exists(folder / cell) else split_list(cell)  # "a, b.png"
            places.setdefault(name, []).extend(p for p in listed if not is_gap(p))
    places = places if columns else places_by_id(folder, fields)
    why_none = ["its row names no images" if columns else _NO_PLACE.format(folder)]
    why_none += [_PICTURES_ARE_NOT_READ] if holds_pictures(path) else []
    for name, given in fields.items():
        if not places.get(name):
            urls = [URLS_ARE_NOT_FETCHED] if name in with_urls else []
            given["problem"] = "; ".join(why_none + urls)
        images, others = files_at(folder, places.get(name, ()), failed)
        schema = make_schema(properties[name])
        yield Product(images=images, schema=schema, folder=folder, other_files=others, **given)


def _from_folders(root: Path, schemas: Schemas, failed: list[Failure]) -> Iterator[Product]:
    """A folder named for one of the schema's categories holds products, as its neighbours do."""
    loose, folders = children(root)
    if not folders and loose:
        yield Product(id_of(root.resolve().name), tuple(loose), (), root)
        return
    by_category = any(map(schemas.has, folders))
    for name in folders:
        try:
            stray, inner = children(root / name)
        except OSError as error:
            cause = f"its folder cannot be read: {error.strerror}"
            yield Product(id_of(name), (), (), root, problem=cause)
            continue
        is_category = schemas.has(name) or (by_category and bool(inner) and not stray)
        if not (stray or inner) and any((root / name).glob("*.jsonl.cache")):
            continue  # an earlier run's output
        inner = inner if is_category else []
        loose += [f"{name}/{image}" for image in stray if inner]
        for place in [f"{name}/{own}" for own in inner] or [name]:
            images, others = files_at(root, [place], failed)
            item, category = id_of(os.path.basename(place)), name if is_category else ""
            yield Product(item, images, (), root, category=category, other_files=others)
    failed += [Failure(str(root / image), "it is in no product's folder") for image in loose]


# MERGED: Find a product's files: in a folder of its own, or by their names.

URLS_ARE_NOT_FETCHED = "URLs are not fetched: download the images, and list their files"
_READ_SUFFIXES = (SUFFIXES - VIDEO_SUFFIXES) | {".gif", ".pdf"}
_LITTER = re.compile(r"\..*|~\$.*|__MACOSX|thumbs\.db|desktop\.ini|.*\.jsonl\.cache", re.I | re.S)
_ID_END = re.compile(r"(?=[_ ])")  # not a hyphen: "A-1.jpg" may well show the product A-1


def is_readable(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _READ_SUFFIXES


def children(folder: Path) -> tuple[list[str], list[str]]:
    """Return the images and the folders that lie right in a folder."""
    names = sorted((n for n in os.listdir(folder) if not _LITTER.fullmatch(n)), key=_in_order)
    folders = {name: None for name in names if os.path.isdir(folder / name)}
    return [name for name in names if is_readable(name) and name not in folders], list(folders)


def files_at(
    folder: Path, places: Iterable[str], failed: list[Failure]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the files to read, and the others. A file that is named is read, whatever its name."""
    read, others = list[str](), list[str]()
    for place in places:
        if not os.path.exists(folder / place):
            place = place.replace("\\", "/")  # typed on Windows
        if not os.path.isdir(folder / place):
            read.append(place)
            continue
        entries = walk_files(str(folder / place), failed)
        paths = (entry.path for entry in entries if not _LITTER.fullmatch(entry.name))
        for name in sorted((os.path.relpath(p, folder / place) for p in paths), key=_in_order):
            (read if is_readable(name) else others).append(os.path.join(place, name))
    return tuple(dict.fromkeys(read)), tuple(dict.fromkeys(others))


def places_by_id(folder: Path, ids: Iterable[str]) -> dict[str, list[str]]:
    """An id names a folder, and files such as ID.jpg and ID_2.jpg. The longest id has a file."""
    places = {item: [item] if os.path.exists(folder / item) else [] for item in ids}
    for name in children(folder)[0]:
        stem = os.path.splitext(name)[0]
        ends = [*(end.start() for end in _ID_END.finditer(stem)), len(stem)]
        if owner := next((stem[:end] for end in reversed(ends) if stem[:end] in places), None):
            places[owner].append(name)
    return places


def id_of(folder_name: str) -> str:
    """Bytes that are not UTF-8 are spelt out, so that the id comes back whole from a sheet."""
    return os.fsencode(folder_name).decode(errors="backslashreplace")


def _in_order(name: str) -> tuple[bool, str]:
    """A main image comes first, and 2 before 10."""
    is_main = "main" in name.lower() or "主图" in name
    return not is_main, re.sub(r"\d+", lambda number: number[0].zfill(20), name.casefold())


# MERGED: Products, schemas and known values, from the files that a catalogue team has.
