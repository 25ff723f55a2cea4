"""The routes that read the store: searching it, listing it, and sending its files.

A file is sent only by its id, and only while it is the very file that was indexed. JSON cannot hold
a path's bytes that are not UTF-8, so the API writes each of those as \\xNN. An upload has no file,
only thumbnails, and its id is never escaped.

A route's name and docstring are published in /openapi.json.
"""

import os
import pathlib
import re
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from reelvec.errors import MediaError
from reelvec.media.decoder import Decoder
from reelvec.media.files import Stamp, check_unchanged
from reelvec.media.requests import View
from reelvec.media.sampling import MICROSECONDS
from reelvec.results import Hit
from reelvec.search.searcher import unit_query
from reelvec.serve import MAX_K, MAX_TEXT_CHARACTERS
from reelvec.serve.protocol import (
    ApiError,
    ApiModel,
    Upload,
    openapi_body,
    read_body,
    refuse_repeated_fields,
)
from reelvec.serve.service import ScoredScene, Service, Vector
from reelvec.store import uploads
from reelvec.store.filters import (
    MAX_VALUES,
    Filter,
    ListedItem,
    check_prefix,
    list_items,
    parse_where,
)
from reelvec.store.reader import snapshot

_Prefix = Annotated[
    str | None, Field(max_length=4096, description="The start of the absolute path")
]
_Where = Annotated[list[str], Field(max_length=MAX_VALUES, description="Metadata, as KEY=VALUE")]
_FileId = Annotated[int, Path(ge=0, lt=2**63)]
_Seconds = Annotated[float, Query(ge=0, le=1e9)]
_ESCAPED_BYTE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")  # a backslash, or a byte past ASCII
_MAX_OTHER_SCENES = 20
_MAX_K_WITH_SCENES = 100  # every scene of each hit's file is read, while other searches wait
_PREVIEW_SIDE = 854
_RENDER_CACHE_BYTES = 64 << 20
_ALWAYS_REVALIDATE = {"cache-control": "private, no-cache"}
# None of these is a type that a browser would run. Any other file is sent as plain bytes.
_MEDIA_TYPES = {
    ".mp4": "video/mp4",
    ".m4v": "video/mp4",
    ".mov": "video/mp4",
    ".webm": "video/webm",
    ".mkv": "video/x-matroska",
    ".ogv": "video/ogg",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".png": "image/png",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".avif": "image/avif",
    ".bmp": "image/bmp",
}


class _SearchFields(ApiModel, extra="forbid"):  # or a mistyped filter would return everything
    """The fields that a search has both as a GET and as a POST."""

    q: str | None = Field(None, max_length=MAX_TEXT_CHARACTERS, description="Words to look for")
    like: int | None = Field(None, ge=0, lt=2**63, description="Or the id of an earlier hit")
    seconds: float = Field(0, ge=0, le=1e9, description="Which moment of `like`")
    k: int = Field(10, ge=1, le=MAX_K, description="How many hits")
    offset: int = Field(0, ge=0, lt=MAX_K, description="How many to skip")
    min_score: float | None = Field(None, ge=-1, le=1, description="The least cosine")
    prefix: _Prefix = None
    moments: bool = Field(False, description="Allow several hits in one long video")
    other_scenes: int = Field(
        0, ge=0, le=_MAX_OTHER_SCENES, description="How many more matching scenes a hit may list"
    )


class SearchUrlFields(_SearchFields):
    """The fields in the URL of GET /search."""

    where: _Where = Field([])


class SearchRequest(_SearchFields):
    """The body of POST /search."""

    where: list[str] | dict[str, Any] = Field({}, description="Metadata: values, or lists of them")
    example: str | None = Field(None, description="Or an image or video, as a data URL")
    vector: list[float] = Field([], fail_fast=True, description="Or a vector of this model")


class SceneReply(ApiModel):
    """One of a hit's other scenes. `seconds` is its best moment."""

    score: float
    seconds: float
    start_seconds: float
    end_seconds: float


class HitReply(ApiModel, title="Found"):
    """One hit in the reply of /search: a file and its scene, whose best moment is `seconds`."""

    __qualname__ = "Found"

    id: int
    path: str
    score: float
    seconds: float
    start_seconds: float
    end_seconds: float
    metadata: dict[str, Any]
    other_scenes: list[SceneReply]


class StoreReply(ApiModel, title="Summary"):
    """The reply of /store: the store's settings and counts."""

    __qualname__ = "Summary"

    model: str
    dimension: int
    frames: int
    preset: str
    files: int
    windows: int
    failed_files: int


class FilesUrlFields(ApiModel, extra="forbid"):
    """The fields in the URL of /files."""

    prefix: _Prefix = None
    where: _Where = Field([])
    limit: int = Field(100, ge=1, le=MAX_K, description="How many files")
    after: int = Field(0, ge=0, lt=2**63, description="The last id of the page before")


class FileReply(ApiModel, title="Held"):
    """One file in the reply of /files."""

    __qualname__ = "Held"

    id: int
    path: str
    metadata: dict[str, Any]


class ClockReply(ApiModel):
    """The reply of /files/ID/clock: when a video's frames start and end, by its own timestamps."""

    start_seconds: float
    end_seconds: float


def search_routes(service: Service) -> APIRouter:
    """Return /search, which searches by a text, a stored file, a vector or an upload."""
    routes = APIRouter()

    @routes.get("/search")
    async def search(
        fields: Annotated[SearchUrlFields, Query()], request: Request, response: Response
    ) -> list[HitReply]:
        """The best files, each at its best scene. A full page has a `Link` header to the next."""
        refuse_repeated_fields(SearchUrlFields, request.query_params.multi_items())
        hits = await _find_hits(service, fields, parse_where(fields.where))
        next_offset = fields.offset + fields.k
        if len(hits) == fields.k and next_offset + fields.k <= MAX_K:
            _link_to_next_page(request, response, offset=next_offset)
        return hits

    @routes.post("/search", openapi_extra=openapi_body(SearchRequest))
    async def search_by_example(request: Request) -> list[HitReply]:
        """The same, and also by a vector, or by an image or a video that is not in the store."""
        async with read_body(request, SearchRequest) as body:
            fields = body.fields
            examples = list(body.uploads)
            if fields.example is not None:
                examples.append(await body.save(fields.example, "the example"))
            where = parse_where(fields.where) if isinstance(fields.where, list) else fields.where
            return await _find_hits(service, fields, where, examples, fields.vector)

    return routes


async def _find_hits(
    service: Service,
    fields: _SearchFields,
    where: dict[str, Any],
    examples: Sequence[Upload] = (),
    given_vector: Sequence[float] = (),
) -> list[HitReply]:
    store = service.require_store()
    other_queries = [fields.q is not None, fields.like is not None, len(given_vector) > 0]
    if len(examples) + other_queries.count(True) != 1:
        raise ApiError(400, "give one of `q`, `like`, `vector` and an example")
    if fields.offset + fields.k > MAX_K:
        raise ApiError(400, f"`offset` and `k` may add up to {MAX_K} at most")
    if fields.other_scenes and fields.k > _MAX_K_WITH_SCENES:
        raise ApiError(400, f"with `other_scenes`, `k` may be {_MAX_K_WITH_SCENES} at most")

    vector: Sequence[float] | Vector = given_vector
    if fields.q is not None:
        vector = await service.embed_query(fields.q)
    elif examples:
        [embedded] = await service.examples.run(examples)
        vector = embedded.vector
    elif fields.like is not None:
        read_vector = partial(_stored_vector, store, fields.like, fields.seconds)
        vector = await service.on_search_thread(read_vector)
    search = partial(
        service.search,
        vector=vector,
        min_score=fields.min_score,
        moments=fields.moments,
        prefix=_unescape_path(fields.prefix or ""),
        where=where,
    )
    hits = await search(k=fields.k, offset=fields.offset)
    paths = await _shown_paths(service, [hit.path for hit in hits])
    if not hits or not fields.other_scenes:
        return [_hit_reply(hit, path, []) for hit, path in zip(hits, paths, strict=True)]

    leading_hits = await search(k=1) if fields.offset else []  # so that all pages judge alike
    scenes = await service.other_scenes(
        hits,
        query=unit_query(vector, service.card.dimension),
        best_score=max(hit.score for hit in leading_hits + hits),
        min_score=-1 if fields.min_score is None else fields.min_score,
        count=fields.other_scenes,
    )
    return list(map(_hit_reply, hits, paths, scenes))


def _hit_reply(hit: Hit, shown_path: str, other_scenes: list[ScoredScene]) -> HitReply:
    fields = vars(hit) | {
        "path": shown_path,
        "other_scenes": [scene._asdict() for scene in other_scenes],
    }
    return HitReply.model_validate(fields)


def _stored_vector(store: pathlib.Path, file_id: int, seconds: float) -> Vector:
    """Return the vector of a stored file's scene that holds a moment."""
    with snapshot(store) as reader:
        windows = sorted(reader.item_windows(file_id), key=lambda window: window.start_us)
    if not windows:
        raise _no_such_item(file_id)
    starts_us = [window.start_us for window in windows]
    last_started = bisect_right(starts_us, round(seconds * MICROSECONDS)) - 1
    return windows[max(0, last_started)].vector


def _no_such_item(file_id: int) -> ApiError:
    return ApiError(404, f"there is no item {file_id}", code="file_gone")


def listing_routes(service: Service) -> APIRouter:
    """Return /store and /files. Both may read much of a large store, so they have low priority."""
    routes = APIRouter()

    @routes.get("/store")
    async def store() -> StoreReply:
        """The store's model, and how many files it holds."""

        def summarise() -> StoreReply:
            with snapshot(service.require_store()) as reader:
                return StoreReply.model_validate(reader.info() | {"model": service.model_name})

        return await service.in_background(summarise)

    @routes.get("/files")
    async def files(
        fields: Annotated[FilesUrlFields, Query()], request: Request, response: Response
    ) -> list[FileReply]:
        """The files that a search can find, by id. A full page has a `Link` header to the next."""
        refuse_repeated_fields(FilesUrlFields, request.query_params.multi_items())
        file_filter = Filter.make(_unescape_path(fields.prefix or ""), parse_where(fields.where))

        def read_page() -> list[ListedItem]:
            with snapshot(service.require_store()) as reader:
                check_prefix(reader, file_filter.prefix)
                return list_items(reader, file_filter, fields.after, fields.limit)

        page = await service.in_background(read_page)
        if len(page) == fields.limit:
            _link_to_next_page(request, response, after=page[-1].id)
        paths = await _shown_paths(service, [item.path for item in page])
        return [
            FileReply(id=item.id, path=path, metadata=item.metadata)
            for item, path in zip(page, paths, strict=True)
        ]

    return routes


def file_routes(service: Service) -> APIRouter:
    """Return the routes that send a stored file, its thumbnail, its preview or its clock."""
    routes = APIRouter()
    renders = _RenderCache(service)

    @routes.get("/files/{id}", response_class=Response)
    async def file(id: _FileId) -> Response:
        """The file itself. Ranges work, so a player can seek."""
        path = (await _locate_file(service, id)).path
        _, suffix = os.path.splitext(path)
        return FileResponse(
            path,
            media_type=_MEDIA_TYPES.get(suffix.lower(), "application/octet-stream"),
            headers=_ALWAYS_REVALIDATE,
            filename=_escape_path(os.path.basename(path)),
            content_disposition_type="inline",
        )

    @routes.get("/files/{id}/thumbnail", response_class=Response)
    async def thumbnail(
        id: _FileId, seconds: _Seconds = 0, side: Annotated[int, Query(ge=16, le=2048)] = 480
    ) -> Response:
        """A JPEG of one moment. For an upload, it is the small one that is kept of that scene."""

        def read_kept() -> bytes | None:
            with snapshot(service.require_store()) as reader:
                return uploads.thumbnail(reader, id, round(seconds * MICROSECONDS))

        kept = await service.on_search_thread(read_kept)
        jpeg = kept or await renders.get(id, View(seconds, side))
        return Response(jpeg, headers=_ALWAYS_REVALIDATE, media_type="image/jpeg")

    @routes.get("/files/{id}/preview", response_class=Response)
    async def preview(id: _FileId, seconds: _Seconds = 0) -> Response:
        """Ten silent seconds as H.264, for a codec that the browser cannot play."""
        mp4 = await renders.get(id, View(seconds, _PREVIEW_SIDE, moving=True))
        return Response(mp4, headers=_ALWAYS_REVALIDATE, media_type="video/mp4")

    @routes.get("/files/{id}/clock")
    async def clock(id: _FileId) -> ClockReply:
        """When its frames start and end by the file's own timestamps. A hit's times start at 0."""
        path, stamp, _ = await _locate_file(service, id)

        def read_clock(decoder: Decoder) -> ClockReply:
            with snapshot(service.require_store()) as reader:
                length_us = max((window.end_us for window in reader.item_windows(id)), default=0)
            start = decoder.first_frame_seconds(path, stamp)
            return ClockReply(start_seconds=start, end_seconds=start + length_us / MICROSECONDS)

        return await service.with_decoder(read_clock)

    return routes


class _ServedFile(NamedTuple):
    """A stored file that is on this machine, with the size and time that were indexed."""

    path: str
    stamp: Stamp
    change_time_ns: int  # it shows an edit that kept the size and put the modification time back


async def _locate_file(service: Service, file_id: int) -> _ServedFile:
    """Return the file with an id, or raise a 404 if it is elsewhere, has changed or has gone."""

    def look_up() -> tuple[str, Stamp] | None:
        with snapshot(service.require_store()) as reader:
            if next(reader.item_windows(file_id), None) is None:
                raise _no_such_item(file_id)
            return reader.file_of(file_id)

    no_local_file = ApiError(404, f"item {file_id} has no file on this machine")
    stored = await service.on_search_thread(look_up)
    if stored is None:
        raise no_local_file
    path, stamp = stored
    if not os.path.isabs(path):  # a URL is never fetched
        raise no_local_file
    try:
        return await run_in_threadpool(_checked_file, path, stamp)  # its disk may be slow
    except (MediaError, FileNotFoundError, NotADirectoryError):
        message = f"the file of item {file_id} has changed or gone"
        raise ApiError(404, message, code="file_gone") from None


def _checked_file(path: str, stamp: Stamp) -> _ServedFile:
    change_time_ns = os.stat(path).st_ctime_ns  # first, so that a failing disk is an `OSError`
    check_unchanged(path, stamp)
    return _ServedFile(path, stamp, change_time_ns)


class _RenderCache:
    """The thumbnails and previews that were asked for last, in memory."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._renders: OrderedDict[tuple[str, int, View], bytes] = OrderedDict()  # oldest first
        self._total_bytes = 0

    async def get(self, file_id: int, view: View) -> bytes:
        """Return a view of a file, which a decoder renders if it is not cached."""
        path, stamp, change_time_ns = await _locate_file(self._service, file_id)
        key = path, change_time_ns, view
        data = self._renders.get(key)
        if data is None:
            data = await self._service.with_decoder(
                lambda decoder: decoder.render(path, stamp, view)
            )
        # Put it last. Another request may have rendered the same view meanwhile.
        self._total_bytes -= len(self._renders.pop(key, b""))
        self._renders[key] = data
        self._total_bytes += len(data)
        while self._total_bytes > _RENDER_CACHE_BYTES:
            _, oldest = self._renders.popitem(last=False)
            self._total_bytes -= len(oldest)
        return data


def _link_to_next_page(request: Request, response: Response, **changed_fields: int) -> None:
    url = request.url.include_query_params(**changed_fields)
    response.headers["Link"] = f'<{url.path}?{url.query}>; rel="next"'


async def _shown_paths(service: Service, paths: list[str]) -> list[str]:
    """Return paths as the API shows them. Few need an escape, so the store is seldom asked."""
    escaped = list(map(_escape_path, paths))
    if escaped == paths:
        return paths

    def find_uploads() -> set[str]:
        with snapshot(service.require_store()) as reader:
            return {path for path in paths if (item := reader.item(path)) and item.is_upload}

    ids = await service.on_search_thread(find_uploads)
    return [path if path in ids else shown for path, shown in zip(paths, escaped, strict=True)]


def _escape_path(path: str) -> str:
    """Return a path as the API shows it. A backslash is escaped only if it would start \\xNN."""
    unambiguous = _ESCAPED_BYTE.sub(rb"\\x5cx\1", os.fsencode(path))
    return unambiguous.decode(errors="backslashreplace")


def _unescape_path(escaped: str) -> str:
    """Return the path that `_escape_path` would show like this."""
    path = _ESCAPED_BYTE.sub(lambda escape: bytes([int(escape[1], 16)]), escaped.encode())
    return os.fsdecode(path)
