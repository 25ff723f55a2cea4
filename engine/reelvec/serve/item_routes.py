"""The routes of /items/ID: uploads that are kept under the caller's own ids.

`RequestGuard` decides who may write, and `writes` applies what is asked here.

A route's name and docstring are published in /openapi.json.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from pydantic import BeforeValidator, Field
from pydantic_core import from_json
from starlette.convertors import PathConvertor, register_url_convertor

from reelvec.errors import UnknownItem
from reelvec.results import Item
from reelvec.serve.protocol import (
    ApiError,
    ApiModel,
    RequestBody,
    is_multipart,
    read_body,
    refuse_repeated_fields,
)
from reelvec.serve.service import Service
from reelvec.serve.writes import DeleteWrite, PatchWrite, PutWrite, Written


class _AnyText(PathConvertor):
    """The rest of a URL's path. Starlette's own `path` would drop a newline at its end."""

    regex = r"[\s\S]+"


def _parse_if_text(given: Any) -> Any:
    """Parse metadata that came in a form or a URL, where it is JSON in a text."""
    return from_json(given) if isinstance(given, str) else given


register_url_convertor("any_text", _AnyText())
_ITEM_PATH = "/items/{id:any_text}"
_ItemId = Annotated[str, Path(description="Any text of up to 1,024 bytes, percent-encoded")]
_Metadata = Annotated[dict[str, Any], BeforeValidator(_parse_if_text)]
_METADATA_FIELD = {"type": "string", "description": "A JSON object"}
_MEDIA_FIELD = {"type": "string", "format": "binary", "description": "An image or a video"}
_PUT_FORM = {
    "type": "object",
    "properties": {"file": _MEDIA_FIELD, "metadata": _METADATA_FIELD},
    "required": ["file"],
}
_PUT_DESCRIPTION = {
    "parameters": [{"name": "metadata", "in": "query", "schema": _METADATA_FIELD}],
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {"schema": _PUT_FORM},
            "application/octet-stream": {"schema": _MEDIA_FIELD},
        },
    },
}


class PutFields(ApiModel, extra="forbid"):  # or mistyped metadata would be lost in silence
    """What a PUT has beside its media: in its form or, if the media is its body, in its URL."""

    metadata: _Metadata = Field(default_factory=dict)


class PatchRequest(ApiModel, extra="forbid"):
    """The body of a PATCH."""

    metadata: _Metadata = Field(description="The keys to set. A null deletes its key")


class ItemReply(ApiModel):
    """An upload. `number` is the `id` of its hits, and of /files/ID/thumbnail."""

    id: str
    number: int
    metadata: dict[str, Any]
    scenes: int


def item_reading_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.get(_ITEM_PATH)
    async def get_item(id: _ItemId) -> ItemReply:
        """An upload's metadata, and how many scenes it has."""
        return _item_reply(await service.item(id))

    return routes


def item_writing_routes(service: Service) -> APIRouter:
    """Return PUT, PATCH and DELETE. Each answers only once its change is on the disk."""
    routes = APIRouter()
    patch_schema = {"schema": PatchRequest.model_json_schema()}
    patch_content = {"application/json": patch_schema, "multipart/form-data": patch_schema}
    patch_description = {"requestBody": {"required": True, "content": patch_content}}

    @routes.put(_ITEM_PATH, openapi_extra=_PUT_DESCRIPTION, responses={201: {"model": ItemReply}})
    async def put_item(id: _ItemId, request: Request, response: Response) -> ItemReply:
        """Add an image or a video under an id (201), or replace it and its metadata (200)."""
        service.writes.check_room()  # before the upload is read
        async with _read_put(request) as body:
            if len(body.uploads) != 1:
                raise ApiError(400, "the form must have one upload, as `file`")
            [written] = await service.writes.run(
                [PutWrite(id, body.uploads[0], body.fields.metadata)]
            )
        if written.is_new:
            response.status_code = 201
        return _item_reply(written.item)

    @routes.patch(_ITEM_PATH, openapi_extra=patch_description)
    async def patch_item(id: _ItemId, request: Request) -> ItemReply:
        """Change some keys of an upload's metadata. The others stay."""
        async with read_body(request, PatchRequest) as body:
            if body.uploads:
                raise ApiError(400, "a PATCH changes only metadata: replace the media with a PUT")
        try:
            [written] = await service.writes.run([PatchWrite(id, body.fields.metadata)])
        except UnknownItem:
            written = Written(None)
        return _item_reply(written.item)

    @routes.delete(_ITEM_PATH, status_code=204)
    async def delete_item(id: _ItemId, request: Request) -> None:
        """Remove an upload. An id that is not there gives 204 too, so that a retry succeeds."""
        if request.query_params:  # such as an id's own "?", which would name another item
            raise ApiError(400, "a DELETE takes no fields: write a `?` in an id as %3F")
        await service.writes.run([DeleteWrite(id)])

    return routes


@asynccontextmanager
async def _read_put(request: Request) -> AsyncIterator[RequestBody[PutFields]]:
    """Read a PUT's form, or else take its whole body as the upload."""
    if is_multipart(request):
        async with read_body(request, PutFields) as body:
            yield body
        return
    refuse_repeated_fields(PutFields, request.query_params.multi_items())
    with closing(RequestBody(PutFields.model_validate(dict(request.query_params)))) as body:
        await body.save_stream(request.stream())
        yield body


def _item_reply(item: Item | None) -> ItemReply:
    if item is None or not item.is_upload:
        raise ApiError(404, "no upload has this id", code="unknown_item")
    return ItemReply.model_validate(item, from_attributes=True)
