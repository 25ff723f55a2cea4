"""What the store holds: /store counts it, and /files lists it."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from reelvec.serve import MAX_K
from reelvec.serve.bodies import check_single
from reelvec.serve.names import real_path, shown_path
from reelvec.serve.searching import Prefix, Where, link_next
from reelvec.serve.service import Service
from reelvec.store.filters import Filter, check_prefix, list_items, parse_where
from reelvec.store.reader import snapshot


class Summary(BaseModel):
    model: str
    dimension: int
    frames: int
    preset: str
    files: int
    windows: int
    failed_files: int


class Listing(BaseModel, extra="forbid"):
    prefix: Prefix = None
    where: Where = []
    limit: int = Field(100, ge=1, le=MAX_K, description="How many files")
    after: int = Field(0, ge=0, lt=2**63, description="The last id of the page before")


class Held(BaseModel):
    id: int
    path: str
    metadata: dict[str, Any]


def holding_routes(service: Service) -> APIRouter:
    """Both may read much of a large store, so they stay out of the searches' way."""
    routes = APIRouter()

    @routes.get("/store")
    async def store() -> Summary:
        """The store's model, and how many files it holds."""

        def count() -> Summary:
            with snapshot(service.need_store()) as reader:
                return Summary.model_validate(reader.info() | {"model": service.model_name})

        return await service.in_background(count)

    @routes.get("/files")
    async def files(
        asked: Annotated[Listing, Query()], request: Request, response: Response
    ) -> list[Held]:
        """The files that a search can find, by id. A full page has a `Link` header to the next."""
        check_single(Listing, request.query_params.multi_items())
        only = Filter.make(real_path(asked.prefix or ""), parse_where(asked.where))

        def read() -> list[Held]:
            with snapshot(service.need_store()) as reader:
                check_prefix(reader, only.prefix)
                items = list_items(reader, only, asked.after, asked.limit)
            return [Held(id=n.id, path=shown_path(n.path), metadata=n.metadata) for n in items]

        held = await service.in_background(read)
        if len(held) == asked.limit:
            link_next(request, response, after=held[-1].id)
        return held

    return routes
