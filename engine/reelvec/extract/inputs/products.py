"""List products from the benchmark's JSON Lines, from a table, or from a folder for each."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.extract.inputs.gold import record_id
from reelvec.extract.inputs.headings import ID_HEADINGS
from reelvec.extract.inputs.schema import (
    CATEGORY_HEADINGS,
    Schema,
    Schemas,
    make_schema,
    split_list,
)
from reelvec.media.files import SUFFIXES, VIDEO_SUFFIXES, walk_files
from reelvec.reading import json_object, numbered_lines, reading
from reelvec.results import Failure
from reelvec.sheets import TABLE_SUFFIXES, find_table, read_sheets
from reelvec.tables import plain_name

MAX_IMAGES = 1000
_IMAGE_SUFFIXES = (SUFFIXES - VIDEO_SUFFIXES) | {".gif"}
_IMAGE_HEADING = re.compile(
    r"(main|detail|product)?(image|img|photo|picture)s?(path|file|folder|dir|url|name)?s?\d*"
    r"|(商品|产品)?(图片|主图|详情图)(路径|文件夹|目录|地址)?\d*|(folder|path|file)s?|文件夹"
)
_COLUMNS = {
    "id": ID_HEADINGS,
    "title": "title productname name 标题 商品标题 商品名称 产品名称 名称",
    "category": CATEGORY_HEADINGS,
    "top_category": "cate1name topcategory 一级类目",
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
    problem: str = ""  # why it cannot be read


@dataclass
class Catalogue:
    products: list[Product] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)  # what belongs to no product


def read_products(
    path: str | os.PathLike[str],
    schema: str | os.PathLike[str] | None = None,
    images: str | os.PathLike[str] | None = None,
    encoding: str = "utf-8-sig",
) -> Catalogue:
    """`schema` serves products that list no properties. Image paths start at `images`, if given."""
    source = Path(path)
    if not source.exists():
        raise InputError(f"cannot read {source}: no such file or folder")
    if schema is None and source.is_dir():
        schema = next(iter(sorted(source.glob("[Ss]chema.*"))), None)
    schemas = Schemas(Path(schema) if schema else None, encoding)
    folder, catalogue = Path(images or source.parent), Catalogue()
    with reading(source):
        if source.is_dir():
            found = _from_folders(source, schemas, catalogue.failed)
        elif source.suffix.lower() in TABLE_SUFFIXES:
            found = _from_table(source, folder, encoding, catalogue.failed)
        elif source.suffix.lower() in (".jsonl", ".ndjson", ".json"):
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
            yield replace(product, id=name, images=(image,), gold=None, single=single)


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
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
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
    """A product may have several rows. With no column of images, its id names its folder."""
    if not (table := find_table(read_sheets(path, encoding), _COLUMNS)):
        raise ValueError("it has no header with `item_id` or `sku`")
    columns = [at for at, h in enumerate(table.header) if _IMAGE_HEADING.fullmatch(plain_name(h))]
    fields: dict[str, dict[str, str]] = {}
    named: dict[str, list[str]] = {}
    for record, row in zip(table.records(), table.rows, strict=True):
        if not (name := record["id"]):
            failed.append(Failure(str(path), f"the row {row} has no id"))
            continue
        own = fields.setdefault(name, {})
        for key, text in record.items():
            if key == "schema" and text:
                own[key] = json.dumps([*split_list(own.get(key, "")), *split_list(text)] or [""])
            elif text and own.setdefault(key, text) != text and key in ("variant", "category"):
                cause = f"the rows of {name!r} differ in their {key}; {own[key]!r} is taken"
                failed.append(Failure(str(path), cause))
        for cell in filter(None, (row[at] for at in columns)):
            whole = os.path.exists(folder / cell)  # its name may hold a comma
            named.setdefault(name, []).extend([cell] if whole else split_list(cell))
    for name, given in fields.items():
        places = named.get(name, [] if columns else [name])
        images = [image for place in places for image in _expand(folder, place, failed)]
        schema = make_schema(given.pop("schema", ""))
        texts: dict[str, Any] = given
        yield Product(images=tuple(dict.fromkeys(images)), schema=schema, folder=folder, **texts)


def _expand(folder: Path, place: str, failed: list[Failure]) -> list[str]:
    if not os.path.exists(folder / place):
        place = place.replace("\\", "/")  # typed on Windows
    if not os.path.isdir(folder / place):
        return [place]
    return [os.path.join(place, image) for image in _images_in(folder / place, failed)]


def _from_folders(root: Path, schemas: Schemas, failed: list[Failure]) -> Iterator[Product]:
    """A folder named for one of the schema's categories holds products, as its neighbours do."""
    loose, folders = _children(root)
    if not folders and loose:
        yield Product(root.resolve().name, tuple(loose), (), root)
        return
    by_category = any(map(schemas.has, folders))
    for name in folders:
        try:
            stray, inner = _children(root / name)
        except OSError as error:
            yield Product(
                name, (), (), root, problem=f"its folder cannot be read: {error.strerror}"
            )
            continue
        is_category = schemas.has(name) or (by_category and bool(inner) and not stray)
        if not (stray or inner) and any((root / name).glob("*.jsonl.cache")):
            continue  # an earlier run's output
        inner = inner if is_category else []
        loose += [f"{name}/{image}" for image in stray if inner]
        for place in [f"{name}/{own}" for own in inner] or [name]:
            images = tuple(_expand(root, place, failed))
            category = name if is_category else ""
            yield Product(os.path.basename(place), images, (), root, category=category)
    failed += [Failure(str(root / image), "it is in no product's folder") for image in loose]


def _children(folder: Path) -> tuple[list[str], list[str]]:
    """Return the images and the folders that lie right in a folder."""
    names = [name for name in os.listdir(folder) if not name.startswith((".", "__MACOSX"))]
    names = sorted((name for name in names if not name.endswith(".jsonl.cache")), key=_in_order)
    folders = [name for name in names if (folder / name).is_dir()]
    return [name for name in names if _is_image(name)], folders


def _images_in(folder: Path, failed: list[Failure]) -> list[str]:
    paths = [entry.path for entry in walk_files(str(folder), failed) if _is_image(entry.name)]
    return sorted((os.path.relpath(path, folder) for path in paths), key=_in_order)


def _is_image(name: str) -> bool:
    return not name.startswith(".") and os.path.splitext(name)[1].lower() in _IMAGE_SUFFIXES


def _in_order(name: str) -> tuple[bool, str]:
    """A main image comes first, and 2 before 10."""
    is_main = "main" in name.lower() or "主图" in name
    return not is_main, re.sub(r"\d+", lambda number: number[0].zfill(20), name.casefold())
