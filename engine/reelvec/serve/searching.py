"""/search: by text, by a stored item, by a vector, or by an upload."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from reelvec.media.sampling import MICROSECONDS
from reelvec.serve import MAX_K, MAX_TEXT_CHARACTERS
from reelvec.serve.bodies import check_single, openapi_body, read_body
from reelvec.serve.errors import Refusal
from reelvec.serve.names import real_path, shown_path
from reelvec.serve.service import Service, Upload, Vector
from reelvec.store.filters import MAX_VALUES, parse_where
from reelvec.store.reader import snapshot

Prefix = Annotated[str | None, Field(max_length=4096, description="The start of the absolute path")]
Where = Annotated[list[str], Field(max_length=MAX_VALUES, description="Metadata, as KEY=VALUE")]


class Search(BaseModel, extra="forbid"):  # or a mistyped filter would return everything
    q: str | None = Field(None, max_length=MAX_TEXT_CHARACTERS, description="Words to look for")
    like: int | None = Field(None, ge=0, lt=2**63, description="Or the id of an earlier hit")
    seconds: float = Field(0, ge=0, le=1e9, description="Which moment of `like`")
    k: int = Field(10, ge=1, le=MAX_K, description="How many hits")
    offset: int = Field(0, ge=0, lt=MAX_K, description="How many to skip")
    min_score: float | None = Field(None, ge=-1, le=1, description="The least cosine")
    prefix: Prefix = None
    moments: bool = Field(False, description="Allow several hits in one long video")


class SearchQuery(Search):
    where: Where = []


class SearchRequest(Search):
    where: list[str] | dict[str, Any] = Field({}, description="Metadata: values, or lists of them")
    example: str | None = Field(None, description="Or an image or video, as a data URL")
    vector: list[float] = Field([], fail_fast=True, description="Or a vector of this model")


class Found(BaseModel):
    id: int
    path: str
    score: float
    seconds: float
    metadata: dict[str, Any]


def search_routes(service: Service) -> APIRouter:
    routes, engine = APIRouter(), service.engine

    @routes.get("/search")
    async def search(
        asked: Annotated[SearchQuery, Query()], request: Request, response: Response
    ) -> list[Found]:
        """The best files, each at its best moment. A full page has a `Link` header to the next."""
        check_single(SearchQuery, request.query_params.multi_items())
        hits = await find(asked, parse_where(asked.where))
        if len(hits) == asked.k and asked.offset + 2 * asked.k <= MAX_K:
            link_next(request, response, offset=asked.offset + asked.k)
        return hits

    @routes.post("/search", openapi_extra=openapi_body(SearchRequest))
    async def search_by_example(request: Request) -> list[Found]:
        """The same, and also by a vector, or by an image or a video that is not in the store."""
        async with read_body(request, SearchRequest) as body:
            asked, uploads = body.fields, body.uploads
            if asked.example is not None:
                uploads.append(await body.save(asked.example, "the example"))
            where = parse_where(asked.where) if isinstance(asked.where, list) else asked.where
            return await find(asked, where, uploads, asked.vector)

    async def find(
        asked: Search,
        where: dict[str, Any],
        uploads: Sequence[Upload] = (),
        vector: Sequence[float] | Vector = (),
    ) -> list[Found]:
        service.need_store()
        if len(uploads) + (asked.q is not None) + (asked.like is not None) + bool(len(vector)) != 1:
            raise Refusal(400, "give one of `q`, `like`, `vector` and an example")
        if asked.offset + asked.k > MAX_K:
            raise Refusal(400, f"`offset` and `k` may add up to {MAX_K} at most")
        if asked.q is not None:
            engine.loader.latest().check_query(asked.q)
            vector = (await service.texts.run([asked.q], urgent=True))[0].vector
        elif uploads:
            vector = (await service.examples.run(uploads))[0].vector
        elif asked.like is not None:
            vector = await service.with_store(partial(stored_vector, asked))
        options = asked.model_dump(include={"k", "offset", "min_score", "moments"})
        options |= {"prefix": real_path(asked.prefix or ""), "where": where}
        hits = await service.with_store(partial(engine.search, vector=vector, **options))
        return [Found.model_validate(vars(hit) | {"path": shown_path(hit.path)}) for hit in hits]

    def stored_vector(asked: Search) -> Vector:
        with snapshot(service.need_store()) as reader:
            windows = sorted(reader.item_windows(asked.like), key=lambda window: window.start_us)
        if not windows:
            raise Refusal(404, f"there is no item {asked.like}")
        starts = [window.start_us for window in windows]
        place = np.searchsorted(starts, round(asked.seconds * MICROSECONDS), side="right") - 1
        return windows[max(0, int(place))].vector

    return routes


def link_next(request: Request, response: Response, **fields: int) -> None:
    following = request.url.include_query_params(**fields)
    response.headers["Link"] = f'<{following.path}?{following.query}>; rel="next"'
