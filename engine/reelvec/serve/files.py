"""A store's files, by id alone, and only while each is the very file that was indexed."""

import os
from collections import OrderedDict
from typing import Annotated

from fastapi import APIRouter, Path, Query, Response
from fastapi.responses import FileResponse
from starlette.concurrency import run_in_threadpool

from reelvec.errors import MediaError
from reelvec.media.files import Stamp, check_unchanged
from reelvec.media.requests import View
from reelvec.serve.errors import Refusal
from reelvec.serve.names import shown_path
from reelvec.serve.service import Service
from reelvec.store.reader import snapshot

Id = Annotated[int, Path(ge=0, lt=2**63)]
Seconds = Annotated[float, Query(ge=0, le=1e9)]
_KEPT_BYTES = 64 << 20
_PREVIEW_SIDE = 854
# No type that a browser would run. Any other file is sent as plain bytes.
_TYPES = {"mp4": "video/mp4", "m4v": "video/mp4", "mov": "video/mp4", "webm": "video/webm"}
_TYPES |= {"mkv": "video/x-matroska", "ogv": "video/ogg", "jpg": "image/jpeg", "jpeg": "image/jpeg"}
_TYPES |= {name: f"image/{name}" for name in ("png", "gif", "webp", "avif", "bmp")}
_FRESH = {"cache-control": "private, no-cache"}


def file_routes(service: Service) -> APIRouter:
    routes = APIRouter()
    rendered: OrderedDict[tuple[str, int, View], bytes] = OrderedDict()
    kept_bytes = 0

    @routes.get("/files/{id}", response_class=Response)
    async def file(id: Id) -> Response:
        """The file itself. Ranges work, so a player can seek."""
        path, *_ = await locate(id)
        kind = _TYPES.get(os.path.splitext(path)[1][1:].lower(), "application/octet-stream")
        name = shown_path(os.path.basename(path))
        return FileResponse(
            path, media_type=kind, headers=_FRESH, filename=name, content_disposition_type="inline"
        )

    @routes.get("/files/{id}/thumbnail", response_class=Response)
    async def thumbnail(
        id: Id, seconds: Seconds = 0, side: Annotated[int, Query(ge=16, le=2048)] = 480
    ) -> Response:
        """A JPEG of one moment."""
        return Response(
            await render(id, View(seconds, side)), headers=_FRESH, media_type="image/jpeg"
        )

    @routes.get("/files/{id}/preview", response_class=Response)
    async def preview(id: Id, seconds: Seconds = 0) -> Response:
        """Ten silent seconds as H.264, for a codec that the browser cannot play."""
        data = await render(id, View(seconds, _PREVIEW_SIDE, moving=True))
        return Response(data, headers=_FRESH, media_type="video/mp4")

    async def locate(item: int) -> tuple[str, Stamp, int]:
        def look_up() -> tuple[str, Stamp] | None:
            with snapshot(service.need_store()) as reader:
                return reader.file_of(item)

        found = await service.with_store(look_up)
        if not found or not os.path.isabs(found[0]):  # a URL is never fetched
            raise Refusal(404, f"item {item} has no file on this machine")
        try:
            return *found, await run_in_threadpool(_change_time, *found)  # its disk may be slow
        except (MediaError, FileNotFoundError, NotADirectoryError):
            raise Refusal(404, f"the file of item {item} has changed or gone") from None

    async def render(item: int, view: View) -> bytes:
        nonlocal kept_bytes
        path, stamp, changed_ns = await locate(item)
        key = path, changed_ns, view
        if (data := rendered.get(key)) is None:
            data = await service.with_decoder(lambda decoder: decoder.render(path, stamp, view))
        kept_bytes += len(data) - len(rendered.pop(key, b""))
        rendered[key] = data
        while kept_bytes > _KEPT_BYTES:
            kept_bytes -= len(rendered.popitem(last=False)[1])
        return data

    return routes


def _change_time(path: str, stamp: Stamp) -> int:
    """It tells an edit that kept the size and put the modification time back."""
    changed_ns = os.stat(path).st_ctime_ns  # first, so that a failing disk is an `OSError`
    check_unchanged(path, stamp)
    return changed_ns
