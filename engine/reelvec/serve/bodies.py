"""A request's body, as JSON or as a form with uploads. No URL in it is ever fetched."""

import base64
import re
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, Generic, TypeVar, get_origin

from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from reelvec.serve import MAX_FILES, MAX_TEXTS
from reelvec.serve.errors import Refusal
from reelvec.serve.service import Upload

M = TypeVar("M", bound=BaseModel)
_DATA_URL = re.compile(r"\s{0,9}data:[^,]{0,200};base64,", re.I)
_OTHER_DATA_URL = re.compile(r"\s{0,9}data:(image|video)/[^,\s]{1,200},", re.I)
_MAX_FIELDS = MAX_TEXTS + 100  # the texts, and the other fields of their form
_MAX_JSON_BYTES = 32 << 20  # parsing it holds every other request up
_MAX_JSON_MARKS = 100_000  # commas and brackets. Parsed, each takes many times its size
_JSON_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.S)


@dataclass
class Body(Generic[M]):
    """`uploads` are a form's files. All files go when the request ends."""

    fields: M
    uploads: list[Upload] = field(default_factory=list)
    _folder: TemporaryDirectory[str] | None = None
    _count: int = 0

    async def save(self, content: str | BinaryIO, label: str) -> Upload:
        """`content` is a data URL, or an upload."""
        self._count += 1
        if self._count > MAX_FILES:
            raise Refusal(400, f"a request may have {MAX_FILES} images or videos")
        if isinstance(content, str) and not _DATA_URL.match(content):
            raise Refusal(400, f"{label} is not a base64 data URL; other URLs are never fetched")
        self._folder = self._folder or TemporaryDirectory(prefix="reelvec-")
        path = Path(self._folder.name, str(self._count))
        try:
            await run_in_threadpool(_write, content, path)
        except ValueError:
            raise Refusal(400, f"{label} is not valid base64") from None
        return Upload(str(path), label)

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


def is_data_url(text: str) -> bool:
    return bool(_DATA_URL.match(text) or _OTHER_DATA_URL.match(text))


def has_uploads(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


@asynccontextmanager
async def read_body(request: Request, model: type[M]) -> AsyncIterator[Body[M]]:
    """A field that is given in the wrong place is refused, or a filter could be lost."""
    if request.query_params:
        raise Refusal(400, "a POST takes its fields in the body, and none in the URL")
    body = None
    try:
        if has_uploads(request):
            async with _form(request) as form:
                parts = form.multi_items()
                texts = [(name, part) for name, part in parts if isinstance(part, str)]
                body = Body(model.model_validate(_form_fields(model, texts)))
                for _, part in parts:
                    if isinstance(part, UploadFile):
                        label = f"the file {(part.filename or '')[:200]!r}"
                        body.uploads.append(await body.save(part.file, label))
        else:
            body = Body(model.model_validate_json(await _json_bytes(request)))
        yield body
    finally:
        if body:
            body.close()


def check_single(model: type[BaseModel], pairs: Iterable[tuple[str, str]]) -> None:
    """Of a field that comes twice in a URL or a form, the first would be lost."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1 and name in model.model_fields and not _is_list(model, name):
            raise Refusal(400, f"`{name}` may be given only once")


def openapi_body(model: type[BaseModel]) -> dict[str, Any]:
    """Describe both forms. FastAPI would parse only one."""
    schema = model.model_json_schema()
    inner = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, dict):
            named = (
                node.get("$ref", "").rpartition("/")[2] if isinstance(node.get("$ref"), str) else ""
            )
            return (
                inlined(inner[named]) if named else {key: inlined(own) for key, own in node.items()}
            )
        return list(map(inlined, node)) if isinstance(node, list) else node

    schema = inlined(schema)
    file = {"type": "string", "format": "binary", "description": "An image or a video"}
    form = schema | {"properties": schema["properties"] | {"file": file}}
    content = {"application/json": {"schema": schema}, "multipart/form-data": {"schema": form}}
    return {"requestBody": {"required": True, "content": content}}


class _FormParser(MultiPartParser):
    """Starlette would read a field that is not UTF-8 as Latin-1, which is longer when encoded.

    It would also drop the last part of a form that is cut short.
    """

    is_whole = False

    def on_end(self) -> None:
        self.is_whole = True

    def on_part_begin(self) -> None:
        super().on_part_begin()
        self._part_bytes = 0

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        super().on_part_data(data, start, end)
        self._part_bytes += end - start

    def on_part_end(self) -> None:
        super().on_part_end()
        name, part = self.items[-1]
        if isinstance(part, str) and len(part.encode()) != self._part_bytes:
            raise MultiPartException(f"`{name[:80]}` is not UTF-8")


@asynccontextmanager
async def _form(request: Request) -> AsyncIterator[FormData]:
    parser = _FormParser(
        request.headers, request.stream(), max_files=MAX_FILES, max_fields=_MAX_FIELDS
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise Refusal(400, error.message) from None
    try:
        if not parser.is_whole:
            raise Refusal(400, "the form is cut short: it lacks its closing boundary")
        yield form
    finally:
        await form.close()


async def _json_bytes(request: Request) -> bytearray:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > _MAX_JSON_BYTES:
            advice = "send a larger file as a multipart upload"
            raise Refusal(413, f"JSON is limited to {_MAX_JSON_BYTES >> 20} MiB: {advice}")

    def has_many_parts(text: bytes | bytearray) -> bool:
        return sum(map(text.count, (b",", b"[", b"{"))) > _MAX_JSON_MARKS

    if has_many_parts(data) and has_many_parts(_JSON_TEXT.sub(b"", data, 4 * MAX_TEXTS)):
        raise Refusal(413, "the body has too many parts")
    return data


def _form_fields(model: type[BaseModel], texts: list[tuple[str, str]]) -> dict[str, Any]:
    check_single(model, texts)
    fields: dict[str, Any] = {}
    for name, text in texts:
        if name == "file":
            raise Refusal(400, "`file` must be an upload: in curl, write file=@NAME")
        if _is_list(model, name):
            fields.setdefault(name, []).append(text)
        else:
            fields[name] = text
    return fields


def _is_list(model: type[BaseModel], name: str) -> bool:
    about = model.model_fields.get(name)
    return bool(about and (get_origin(about.annotation) is list or name in ("input", "where")))


def _write(content: str | BinaryIO, path: Path) -> None:
    with path.open("wb") as file:
        if isinstance(content, str):
            file.write(base64.b64decode("".join(content.partition(",")[2].split()), validate=True))
        else:
            shutil.copyfileobj(content, file)
