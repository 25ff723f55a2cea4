"""What all routes share: how errors are answered, and how a request's body is read.

Every error has the shape of OpenAI's, so that its clients can show the message.

A POST's body is JSON, or a multipart form with uploads. FastAPI would parse only one of the two, so
`read_body` parses both and `openapi_body` describes both. A field that would be lost in silence is
refused, since a search without its filter would seem to have worked. No URL in a body is fetched.
"""

import base64
import logging
import re
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar, get_origin

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from reelvec.errors import InputError, MediaError, ReelvecError
from reelvec.serve import MAX_FILES, MAX_TEXTS
from reelvec.serve.batching import QueueFull

FieldsT = TypeVar("FieldsT", bound=BaseModel)
_BASE64_DATA_URL = re.compile(r"\s{0,9}data:[^,]{0,200};base64,", re.I)
_MEDIA_DATA_URL = re.compile(r"\s{0,9}data:(image|video)/[^,\s]{1,200},", re.I)
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.S)
_MAX_FORM_FIELDS = MAX_TEXTS + 100  # the texts, and the other fields of their form
_MAX_JSON_BYTES = 32 << 20  # parsing it holds every other request up
_MAX_JSON_PARTS = 100_000  # commas and brackets. Parsed, each takes many times its size
_UNIONS_WITH_A_LIST = ("input", "where")  # fields that may be a list, among other types


class ApiError(Exception):
    """An error to answer with: an HTTP status, and a message that the client may see.

    A `code` lets a program tell this error from others of the same status.
    """

    def __init__(
        self,
        status: int,
        message: str,
        headers: Mapping[str, str] | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.code = code

    def response(self) -> JSONResponse:
        if self.status == 429:
            kind = "rate_limit_error"
        elif self.status >= 500:
            kind = "server_error"
        else:
            kind = "invalid_request_error"
        message = str(self).encode(errors="backslashreplace").decode()
        error = {"message": message, "type": kind, "param": None, "code": self.code}
        return JSONResponse({"error": error}, self.status, self.headers)


def too_busy(what: str, wait_seconds: float) -> ApiError:
    """Return a 429 that asks the client to try again in 1 to 60 seconds."""
    wait = min(60, max(1, round(wait_seconds)))
    message = f"too many {what} are waiting; try again in {wait} s"
    return ApiError(429, message, {"Retry-After": str(wait)})


EXPECTED_ERRORS = (
    ApiError,
    QueueFull,
    ReelvecError,
    OSError,
    HTTPException,
    ClientDisconnect,
    RequestValidationError,
    ValidationError,
)


async def answer_expected_error(request: Request, error: Exception) -> JSONResponse:
    """Answer one of `EXPECTED_ERRORS`: with a 4xx if the client is at fault, or else with 503."""
    return _as_api_error(error).response()


async def answer_unexpected_error(request: Request, error: Exception) -> JSONResponse:
    """Answer a bug with 500. Starlette raises the error again afterwards, and uvicorn logs it."""
    return ApiError(500, "the server has failed; its log has the cause").response()


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, QueueFull):
        return too_busy(error.queue_name, error.wait_seconds)
    if isinstance(error, RequestValidationError | ValidationError):
        return ApiError(400, _first_problem(error))
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, error.headers)
    # Any other failure to read a file is the server's, such as a full disk or a dead decoder.
    is_bad_file = isinstance(error, MediaError) and error.lasting
    if is_bad_file or isinstance(error, InputError | ClientDisconnect):
        return ApiError(400, str(error))
    logging.getLogger("uvicorn.error").error("%s", error)
    message = "the server cannot do this now; its log has the cause"
    return ApiError(503, message, {"Retry-After": "5"})


def _first_problem(error: RequestValidationError | ValidationError) -> str:
    problem = error.errors()[0]
    if problem["type"] == "json_invalid":
        location = "the body must be JSON or a multipart form"
    else:
        location = ".".join(map(str, problem["loc"]))[:200]
    return f"{location}: {problem['msg']}" if location else problem["msg"]


def _drop_description(schema: dict[str, Any]) -> None:
    schema.pop("description", None)


class ApiModel(BaseModel, json_schema_extra=_drop_description):
    """The base of the API's requests and replies. Their docstrings stay out of /openapi.json.

    Clients that are generated from that file rely on its schema names. Pydantic takes a schema's
    name from `__qualname__` and its title from `title`, so a model may set both to keep them.
    """


class Upload(NamedTuple):
    """An image or video of a request, saved as a temporary file."""

    path: str
    label: str  # what an error message calls it

    def relabel(self, error: MediaError) -> MediaError:
        """Return an error about this file that names it by its label, and not by its path."""
        return MediaError(self.label, error.reason.replace(self.path, self.label), error.lasting)


class RequestBody(Generic[FieldsT]):
    """A POST's validated fields and its files. The files are deleted when the request ends.

    `uploads` are the files of a multipart form. A route saves any data URLs itself.
    """

    def __init__(self, fields: FieldsT) -> None:
        self.fields = fields
        self.uploads: list[Upload] = []
        self._folder: TemporaryDirectory[str] | None = None
        self._file_count = 0

    async def save(self, content: str | BinaryIO, label: str) -> Upload:
        """Save a data URL's content, or a form's file, as a temporary file."""
        path = self._new_path()
        if isinstance(content, str) and not _BASE64_DATA_URL.match(content):
            raise ApiError(400, f"{label} is not a base64 data URL; other URLs are never fetched")
        try:
            await run_in_threadpool(_write_file, content, path)
        except ValueError:
            raise ApiError(400, f"{label} is not valid base64") from None
        return Upload(str(path), label)

    async def save_uploads(self, form: FormData) -> None:
        for _, part in form.multi_items():
            if isinstance(part, UploadFile):
                label = f"the file {(part.filename or '')[:200]!r}"
                self.uploads.append(await self.save(part.file, label))

    async def save_stream(self, chunks: AsyncIterator[bytes]) -> None:
        """Save a body that is itself an image or a video, as it arrives."""
        path = self._new_path()
        with path.open("wb") as file:
            async for chunk in chunks:
                await run_in_threadpool(file.write, chunk)
        self.uploads.append(Upload(str(path), "the body"))

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _new_path(self) -> Path:
        self._file_count += 1
        if self._file_count > MAX_FILES:
            raise ApiError(400, f"a request may have {MAX_FILES} images or videos")
        if self._folder is None:
            self._folder = TemporaryDirectory(prefix="reelvec-")
        return Path(self._folder.name, str(self._file_count))


def _write_file(content: str | BinaryIO, path: Path) -> None:
    with path.open("wb") as file:
        if isinstance(content, str):
            _, _, encoded = content.partition(",")
            file.write(base64.b64decode("".join(encoded.split()), validate=True))
        else:
            shutil.copyfileobj(content, file)


def is_data_url(text: str) -> bool:
    """Say whether a text is meant as a file. One that is not in base64 is refused when saved."""
    return bool(_BASE64_DATA_URL.match(text) or _MEDIA_DATA_URL.match(text))


def is_multipart(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


@asynccontextmanager
async def read_body(request: Request, model: type[FieldsT]) -> AsyncIterator[RequestBody[FieldsT]]:
    """Read a POST's JSON or form into `model`. Its files last until the context ends."""
    if request.query_params:
        raise ApiError(
            400, f"this {request.method} takes its fields in the body, and none in the URL"
        )
    with ExitStack() as cleanup:
        if is_multipart(request):
            async with _parsed_form(request) as form:
                body = RequestBody(model.model_validate(_form_fields(model, form)))
                cleanup.callback(body.close)
                await body.save_uploads(form)
        else:
            body = RequestBody(model.model_validate_json(await _read_json_bytes(request)))
            cleanup.callback(body.close)
        yield body


def refuse_repeated_fields(model: type[BaseModel], pairs: Iterable[tuple[str, str]]) -> None:
    """Raise if a URL or a form repeats a field that is no list, which would keep only the last."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1 and name in model.model_fields and not _takes_a_list(model, name):
            raise ApiError(400, f"`{name}` may be given only once")


def openapi_body(model: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI description of a body that `read_body` reads, as JSON and as a form."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})
    json_schema = _inline_references(schema, definitions)
    file_field = {"type": "string", "format": "binary", "description": "An image or a video"}
    form_schema = json_schema | {"properties": json_schema["properties"] | {"file": file_field}}
    content = {
        "application/json": {"schema": json_schema},
        "multipart/form-data": {"schema": form_schema},
    }
    return {"requestBody": {"required": True, "content": content}}


def _inline_references(node: Any, definitions: dict[str, Any]) -> Any:
    """Return a part of a JSON schema with each `$ref` replaced by what it refers to."""
    if isinstance(node, list):
        return [_inline_references(child, definitions) for child in node]
    if not isinstance(node, dict):
        return node
    if isinstance(node.get("$ref"), str):
        name = node["$ref"].removeprefix("#/$defs/")
        return _inline_references(definitions[name], definitions)
    return {key: _inline_references(child, definitions) for key, child in node.items()}


async def _read_json_bytes(request: Request) -> bytearray:
    """Return a JSON body, unless parsing it would take too much time or memory."""
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > _MAX_JSON_BYTES:
            advice = "send a larger file as a multipart upload"
            raise ApiError(413, f"JSON is limited to {_MAX_JSON_BYTES >> 20} MiB: {advice}")
    if _has_too_many_parts(data):
        # The commas and brackets inside texts cost nothing, so count again without those.
        without_strings = _JSON_STRING.sub(b"", data, count=4 * MAX_TEXTS)
        if _has_too_many_parts(without_strings):
            raise ApiError(413, "the body has too many parts")
    return data


def _has_too_many_parts(json: bytes | bytearray) -> bool:
    return json.count(b",") + json.count(b"[") + json.count(b"{") > _MAX_JSON_PARTS


def _form_fields(model: type[BaseModel], form: FormData) -> dict[str, Any]:
    """Return a form's text parts by name, with those of a list field gathered in a list."""
    texts = [(name, part) for name, part in form.multi_items() if isinstance(part, str)]
    refuse_repeated_fields(model, texts)
    fields: dict[str, Any] = {}
    for name, text in texts:
        if name == "file":
            raise ApiError(400, "`file` must be an upload: in curl, write file=@NAME")
        if _takes_a_list(model, name):
            fields.setdefault(name, []).append(text)
        else:
            fields[name] = text
    return fields


def _takes_a_list(model: type[BaseModel], name: str) -> bool:
    field = model.model_fields.get(name)
    if field is None:
        return False
    return get_origin(field.annotation) is list or name in _UNIONS_WITH_A_LIST


@asynccontextmanager
async def _parsed_form(request: Request) -> AsyncIterator[FormData]:
    parser = _StrictFormParser(
        request.headers, request.stream(), max_files=MAX_FILES, max_fields=_MAX_FORM_FIELDS
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise ApiError(400, error.message) from None
    try:
        if not parser.saw_closing_boundary:
            raise ApiError(400, "the form is cut short: it lacks its closing boundary")
        yield form
    finally:
        await form.close()


class _StrictFormParser(MultiPartParser):
    """Starlette's parser of forms, made to notice two faults that it would hide.

    It would drop the last part of a form that is cut short. And it would read a field that is not
    UTF-8 as Latin-1, which shows in that the text takes more bytes in UTF-8 than were sent.
    """

    saw_closing_boundary = False

    def on_end(self) -> None:
        self.saw_closing_boundary = True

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
