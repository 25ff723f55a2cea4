"""The routes that need no store: /v1/embeddings and /v1/models in OpenAI's shape, and /classify.

A route's name and docstring are published in /openapi.json.
"""

import asyncio
import base64
from collections import OrderedDict
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, field_validator
from pydantic_core import to_json

from reelvec.results import Scene
from reelvec.runtimes.prompts import DEFAULT_TEMPLATE, label_prompts
from reelvec.serve import MAX_K, MAX_TEXT_CHARACTERS, MAX_TEXTS
from reelvec.serve.batching import BatchingQueue
from reelvec.serve.protocol import (
    ApiError,
    ApiModel,
    RequestBody,
    Upload,
    is_data_url,
    is_multipart,
    openapi_body,
    read_body,
)
from reelvec.serve.service import EmbeddedInput, Service, Vector
from reelvec_kernels import unit_length

T = TypeVar("T")
_ShortText = Annotated[str, Field(max_length=1000)]
_CACHED_PROMPTS = 8192


class InputObject(ApiModel, extra="forbid"):
    """An input that says what kind it is. It must have exactly one of its fields."""

    model_config = ConfigDict(
        title="Item",
        json_schema_extra={"description": "One of the three. `image` and `video` are data URLs."},
    )

    text: str | None = None
    image: str | None = None
    video: str | None = None


_InputList = Annotated[list[str | InputObject], Field(max_length=MAX_TEXTS)]


class _RequestWithInputs(ApiModel):
    """A request whose `input` is one text, image or video, or a list of them."""

    input: str | InputObject | _InputList = Field(
        default=[], description="Texts, base64 data URLs, or objects with text, image or video"
    )

    @field_validator("input", mode="before")
    @classmethod
    def _explain_wrong_inputs(cls, given: Any) -> Any:
        """Name the usual mistakes. Pydantic would say only that the input is not a string."""
        inputs = given if isinstance(given, list) else [given]
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("send texts: token ids are another model's")
        if len(inputs) > MAX_TEXTS:
            raise ValueError(f"a request may have {MAX_TEXTS:,} inputs")
        for value in inputs:
            is_object = isinstance(value, dict) and value.keys() <= InputObject.model_fields.keys()
            if not is_object and not isinstance(value, str):
                raise ValueError("each must be a text, or an object with text, image or video")
        return given


class EmbeddingsRequest(_RequestWithInputs):
    """The body of /v1/embeddings. Any other field that an OpenAI client sends is ignored."""

    model: str | None = Field(None, description="The server's model, or `any`")
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = Field(None, description="If given, it must be the model's own")
    scenes: bool = Field(False, description="Give an entry for each scene of a video, with times")


class ClassifyRequest(_RequestWithInputs, extra="forbid"):
    """The body of /classify. Its inputs must be images or videos."""

    labels: list[_ShortText] = Field(min_length=1, max_length=MAX_TEXTS)
    templates: list[_ShortText] = Field([DEFAULT_TEMPLATE], max_length=80)
    k: int = Field(5, ge=1, le=MAX_K)


def embedding_routes(service: Service) -> APIRouter:
    routes = APIRouter()
    prompt_cache = _PromptVectorCache(service)

    @routes.post("/v1/embeddings", openapi_extra=openapi_body(EmbeddingsRequest))
    async def embeddings(request: Request) -> Response:
        """Unit vectors for texts, images and videos, in their order. A form's files come last."""
        if is_multipart(request):
            service.files.check_room()  # before the upload is read
        async with read_body(request, EmbeddingsRequest) as body:
            _check_model(service, body.fields)
            inputs = await _texts_and_uploads(body)
            embedded: Sequence[EmbeddedInput | list[Scene]]
            if body.fields.scenes:
                embedded = await _embed_in_order(service, inputs, service.scenes)
            else:
                embedded = await _embed_in_order(service, inputs, service.files)
        as_base64 = body.fields.encoding_format == "base64"
        reply = _embeddings_reply(embedded, service.model_name, as_base64)
        return Response(to_json(reply), media_type="application/json")

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The one model that is served."""
        model = {"id": service.model_name, "object": "model", "created": 0, "owned_by": "reelvec"}
        return {"object": "list", "data": [model]}

    @routes.post("/classify", openapi_extra=openapi_body(ClassifyRequest))
    async def classify(request: Request) -> list[dict[str, Any]]:
        """The best labels for each image or video, with their cosines."""
        service.files.check_room()  # before the upload is read
        async with read_body(request, ClassifyRequest) as body:
            labels = list(dict.fromkeys(body.fields.labels))
            templates = body.fields.templates
            prompts = _checked_prompts(labels, templates)
            uploads = _only_uploads(await _texts_and_uploads(body))
            prompt_vectors = await prompt_cache.vectors(prompts)
            files = await service.files.run(uploads)
        by_label = prompt_vectors.reshape(len(labels), len(templates), -1)
        label_vectors = unit_length(by_label.mean(axis=1))
        return [
            {"index": index, "labels": _best(labels, label_vectors @ file.vector, body.fields.k)}
            for index, file in enumerate(files)
        ]

    return routes


async def _texts_and_uploads(body: RequestBody[Any]) -> list[str | Upload]:
    """Return a request's inputs in order, with its data URLs saved. A form's files come last."""
    given = body.fields.input
    if not isinstance(given, list):
        given = [given]
    inputs: list[str | Upload] = []
    for index, value in enumerate(given):
        label = f"input {index}"
        if isinstance(value, str):
            value = InputObject(image=value) if is_data_url(value) else InputObject(text=value)
        if len(value.model_dump(exclude_none=True)) != 1:
            raise ApiError(400, f"{label} must have one of text, image and video")
        if value.text is None:
            inputs.append(await body.save(value.image or value.video or "", label))
        elif 1 <= len(value.text) <= MAX_TEXT_CHARACTERS:
            inputs.append(value.text)
        else:
            raise ApiError(400, f"{label} must have 1 to {MAX_TEXT_CHARACTERS:,} characters")
    inputs += body.uploads
    if not inputs:
        raise ApiError(400, "there is no input")
    return inputs


def _check_model(service: Service, request: EmbeddingsRequest) -> None:
    """Refuse a request for another model, whose vectors the caller would mix with ours."""
    if request.model not in (None, "any", service.model_name, service.card.name):
        raise ApiError(404, f"`model` must be this server's, {service.model_name!r}, or 'any'")
    width = service.card.dimension
    if request.dimensions not in (None, width):
        raise ApiError(400, f"this model's vectors have {width} dimensions, and cannot be cut")


async def _embed_in_order(
    service: Service, inputs: Sequence[str | Upload], upload_queue: BatchingQueue[Upload, T]
) -> Sequence[EmbeddedInput | T]:
    """Embed the texts and the uploads side by side, each in their queue."""
    texts = [value for value in inputs if isinstance(value, str)]
    uploads = [value for value in inputs if isinstance(value, Upload)]
    if not uploads:
        return await service.texts.run(texts)
    # Start neither half unless both have room.
    upload_queue.check_room()
    if texts:
        service.texts.check_room()
    # Even after an error, wait for both: the uploads must not be deleted while they are read.
    text_results, upload_results = await asyncio.gather(
        service.texts.run(texts), upload_queue.run(uploads), return_exceptions=True
    )
    if isinstance(text_results, BaseException):
        raise text_results
    if isinstance(upload_results, BaseException):
        raise upload_results
    embedded_texts = iter(text_results)
    embedded_uploads = iter(upload_results)
    return [next(embedded_texts) if isinstance(v, str) else next(embedded_uploads) for v in inputs]


def _embeddings_reply(
    embedded: Sequence[EmbeddedInput | list[Scene]], model_name: str, as_base64: bool
) -> dict[str, Any]:
    def entry(index: int, vector: Vector) -> dict[str, Any]:
        embedding = _base64_floats(vector) if as_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    data = []
    tokens = 0
    for index, result in enumerate(embedded):
        if isinstance(result, EmbeddedInput):
            data.append(entry(index, result.vector))
            tokens += result.tokens
        else:
            for scene in result:
                times = {"start_seconds": scene.start_seconds, "end_seconds": scene.end_seconds}
                data.append(entry(index, scene.vector) | times)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": model_name, "usage": usage}


def _base64_floats(vector: Vector) -> str:
    """Encode a vector as OpenAI does: as little-endian float32."""
    return base64.b64encode(vector.astype("<f4").data).decode()


def _checked_prompts(labels: list[str], templates: list[str]) -> list[str]:
    """Return each label in each template, unless that would be too much text."""
    if len(labels) * len(templates) > MAX_TEXTS:
        raise ApiError(400, f"labels times templates may be {MAX_TEXTS} at most")
    if any(template.count("{}") > 4 for template in templates):
        raise ApiError(400, "a template may have {} four times at most")
    return label_prompts(labels, templates)


def _only_uploads(inputs: list[str | Upload]) -> list[Upload]:
    """Return the inputs, or raise if any is a text."""
    uploads = [value for value in inputs if isinstance(value, Upload)]
    if len(uploads) < len(inputs):
        raise ApiError(400, "only uploads and data URLs are classified; no URL is fetched")
    return uploads


def _best(labels: list[str], scores: NDArray[np.float32], k: int) -> list[dict[str, Any]]:
    """Return the `k` labels with the highest scores, best first."""
    rows = np.argsort(-scores, kind="stable")[:k]
    return [{"label": labels[row], "score": float(scores[row])} for row in rows]


class _PromptVectorCache:
    """The vectors of the label prompts that were used last. Callers send the same ones often."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._vectors: OrderedDict[str, Vector] = OrderedDict()  # the least recently used first

    async def vectors(self, prompts: list[str]) -> NDArray[np.float32]:
        """Return unit vectors [prompts, D], embedding only the prompts that are not cached."""
        found = {}  # apart from the cache, from which other requests may evict them meanwhile
        missing = []
        for prompt in dict.fromkeys(prompts):
            if prompt in self._vectors:
                self._vectors.move_to_end(prompt)
                found[prompt] = self._vectors[prompt]
            else:
                missing.append(prompt)
        for prompt, embedded in zip(missing, await self._service.texts.run(missing), strict=True):
            found[prompt] = embedded.vector.copy()  # a view would keep its whole batch alive
        self._vectors.update(found)
        while len(self._vectors) > _CACHED_PROMPTS:
            self._vectors.popitem(last=False)
        return np.stack([found[prompt] for prompt in prompts])
