"""/v1/embeddings, in OpenAI's shape, and /classify."""

import asyncio
import base64
from collections import OrderedDict
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, field_validator
from pydantic_core import to_json

from reelvec.runtimes.prompts import DEFAULT_TEMPLATE, label_prompts
from reelvec.serve import MAX_K, MAX_TEXT_CHARACTERS, MAX_TEXTS
from reelvec.serve.bodies import Body, has_uploads, is_data_url, openapi_body, read_body
from reelvec.serve.errors import Refusal
from reelvec.serve.service import Embedded, Service, Upload, Vector
from reelvec_kernels import unit_length

_KEPT_PROMPTS = 8192


class Item(BaseModel, extra="forbid"):
    """One of the three. `image` and `video` are data URLs."""

    text: str | None = None
    image: str | None = None
    video: str | None = None


class Inputs(BaseModel):
    input: str | Item | Annotated[list[str | Item], Field(max_length=MAX_TEXTS)] = Field(
        default=[], description="Texts, base64 data URLs, or objects with text, image or video"
    )

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_tokens(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("send texts: token ids are another model's")
        if isinstance(given, list) and len(given) > MAX_TEXTS:
            raise ValueError(f"a request may have {MAX_TEXTS:,} inputs")
        for item in given if isinstance(given, list) else [given]:
            if not isinstance(item, str | dict) or (
                type(item) is dict and item.keys() - Item.model_fields
            ):
                raise ValueError("each must be a text, or an object with text, image or video")
        return given


class EmbeddingsRequest(Inputs):
    model: str | None = Field(None, description="The server's model, or `any`")
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = Field(None, description="If given, it must be the model's own")


class ClassifyRequest(Inputs, extra="forbid"):
    labels: list[Annotated[str, Field(max_length=1000)]] = Field(min_length=1, max_length=MAX_TEXTS)
    templates: list[Annotated[str, Field(max_length=1000)]] = Field(
        [DEFAULT_TEMPLATE], max_length=80
    )
    k: int = Field(5, ge=1, le=MAX_K)


def vector_routes(service: Service) -> APIRouter:
    routes = APIRouter()
    known_prompts: OrderedDict[str, Vector] = OrderedDict()

    @routes.post("/v1/embeddings", openapi_extra=openapi_body(EmbeddingsRequest))
    async def embeddings(request: Request) -> Response:
        """Unit vectors for texts, images and videos, in their order. A form's files come last."""
        if has_uploads(request):
            service.files.check_room()
        async with read_body(request, EmbeddingsRequest) as body:
            asked, width = body.fields, service.card.dimension
            # Its vectors would be mixed with those of the model that was asked for.
            if asked.model not in (None, "any", service.model_name, service.card.name):
                raise Refusal(
                    404, f"`model` must be this server's, {service.model_name!r}, or 'any'"
                )
            if asked.dimensions not in (None, width):
                raise Refusal(
                    400, f"this model's vectors have {width} dimensions, and cannot be cut"
                )
            results = await _embed(service, await _inputs(body))
        as_base64, tokens = asked.encoding_format == "base64", sum(own.tokens for own in results)

        def encoded(vector: Vector) -> Any:
            return (
                base64.b64encode(vector.astype("<f4").data).decode()
                if as_base64
                else vector.tolist()
            )

        data = [
            {"object": "embedding", "index": index, "embedding": encoded(result.vector)}
            for index, result in enumerate(results)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        reply = {"object": "list", "data": data, "model": service.model_name, "usage": usage}
        return Response(to_json(reply), media_type="application/json")

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The one model that is served."""
        model = {"id": service.model_name, "object": "model", "created": 0, "owned_by": "reelvec"}
        return {"object": "list", "data": [model]}

    @routes.post("/classify", openapi_extra=openapi_body(ClassifyRequest))
    async def classify(request: Request) -> list[dict[str, Any]]:
        """The best labels for each image or video, with their cosines."""
        service.files.check_room()
        async with read_body(request, ClassifyRequest) as body:
            labels, templates = list(dict.fromkeys(body.fields.labels)), body.fields.templates
            if len(labels) * len(templates) > MAX_TEXTS:
                raise Refusal(400, f"labels times templates may be {MAX_TEXTS} at most")
            if any(template.count("{}") > 4 for template in templates):
                raise Refusal(400, "a template may have {} four times at most")
            prompts, inputs = label_prompts(labels, templates), await _inputs(body)
            if any(isinstance(given, str) for given in inputs):
                raise Refusal(400, "only uploads and data URLs are classified; no URL is fetched")
            vectors = await prompt_vectors(prompts)
            files = await service.files.run(inputs)
        classes = unit_length(vectors.reshape(len(labels), len(templates), -1).mean(axis=1))
        ranked = []
        for index, file in enumerate(files):
            scores = classes @ file.vector
            best = np.argsort(-scores, kind="stable")[: body.fields.k]
            own = [{"label": labels[row], "score": float(scores[row])} for row in best]
            ranked.append({"index": index, "labels": own})
        return ranked

    async def prompt_vectors(prompts: list[str]) -> Vector:
        """Callers send the same labels every time."""
        found = {
            text: known_prompts.pop(text)
            for text in dict.fromkeys(prompts)
            if text in known_prompts
        }
        known_prompts.update(found)
        missing = [text for text in dict.fromkeys(prompts) if text not in found]
        results = await service.texts.run(missing)
        found |= {text: own.vector.copy() for text, own in zip(missing, results, strict=True)}
        known_prompts.update(found)
        while len(known_prompts) > _KEPT_PROMPTS:
            known_prompts.popitem(last=False)
        return np.stack([found[text] for text in prompts])

    return routes


async def _inputs(body: Body[Any]) -> list[str | Upload]:
    given = body.fields.input
    inputs: list[str | Upload] = []
    for index, item in enumerate(given if isinstance(given, list) else [given]):
        label = f"input {index}"
        if isinstance(item, str):
            item = Item(image=item) if is_data_url(item) else Item(text=item)
        if len(item.model_dump(exclude_none=True)) != 1:
            raise Refusal(400, f"{label} must have one of text, image and video")
        if item.text is None:
            inputs.append(await body.save(item.image or item.video or "", label))
        elif not item.text or len(item.text) > MAX_TEXT_CHARACTERS:
            raise Refusal(400, f"{label} must have 1 to {MAX_TEXT_CHARACTERS:,} characters")
        else:
            inputs.append(item.text)
    if not inputs and not body.uploads:
        raise Refusal(400, "there is no input")
    return [*inputs, *body.uploads]


async def _embed(service: Service, inputs: Sequence[str | Upload]) -> list[Embedded]:
    texts = [own for own in inputs if isinstance(own, str)]
    uploads = [own for own in inputs if not isinstance(own, str)]
    if not uploads:
        return await service.texts.run(texts)
    service.files.check_room()
    if texts:
        service.texts.check_room()
    both = await asyncio.gather(
        service.texts.run(texts), service.files.run(uploads), return_exceptions=True
    )
    results = []
    for own in both:
        if isinstance(own, BaseException):
            raise own
        results.append(iter(own))
    return [next(results[not isinstance(own, str)]) for own in inputs]
