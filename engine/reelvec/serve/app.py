"""The application: its routes, and how each kind of error is answered."""

import json
import logging
from importlib.resources import files
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from reelvec import __version__
from reelvec.errors import InputError, MediaError, ReelvecError
from reelvec.io.writing import load_template
from reelvec.media.files import SUFFIXES, VIDEO_SUFFIXES
from reelvec.serve import ServerSettings
from reelvec.serve.errors import Refusal
from reelvec.serve.files import file_routes
from reelvec.serve.guard import COOKIE, Guard, session_token
from reelvec.serve.holdings import holding_routes
from reelvec.serve.metrics import Measured, Metrics
from reelvec.serve.searching import search_routes
from reelvec.serve.service import Service
from reelvec.serve.vectors import vector_routes
from reelvec.store.reader import snapshot

_PAGE = files(__package__) / "page"
_ASSETS = {"app.js": "text/javascript", "style.css": "text/css"}
_REFUSED = "An `error` with a `message`: 400 bad input, 401 no bearer key, 413 too large, 429 busy"
_ERRORS = (Refusal, ReelvecError, OSError, HTTPException, ClientDisconnect)


def make_app(service: Service, settings: ServerSettings, metrics: Metrics) -> FastAPI:
    app = FastAPI(
        title="reelvec",
        version=__version__,
        docs_url=None,  # FastAPI's own pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        responses={
            "4XX": {"description": _REFUSED},
            "503": {"description": "The store, the disk or a decoder has failed"},
        },
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for routes in (vector_routes, search_routes, holding_routes, file_routes):
        app.include_router(routes(service))
    app.add_middleware(Guard, settings=settings)
    app.add_middleware(Measured, metrics=metrics)
    for kind in (*_ERRORS, RequestValidationError, ValidationError):
        app.add_exception_handler(kind, _answer_error)
    app.add_exception_handler(Exception, _answer_fault)

    @app.get("/healthz")
    def health() -> dict[str, str]:
        """200 while the store can be read. It needs no key."""
        if service.engine.store:
            with snapshot(service.engine.store):
                _ = service.engine.card  # it raises if the store is now another model's
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """Requests, latencies, queue depths and batch sizes."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse((_PAGE / "index.html").read_bytes())

    @app.get("/page/suffixes.js", include_in_schema=False)
    async def suffixes() -> Response:
        """The page shows these files as pictures, and plays any other."""
        stills = json.dumps(sorted(SUFFIXES - VIDEO_SUFFIXES))
        return Response(f"export const STILL_SUFFIXES = {stills};", media_type="text/javascript")

    @app.get("/page/{name}", include_in_schema=False)
    async def asset(name: Literal["app.js", "style.css"]) -> Response:
        return Response((_PAGE / name).read_bytes(), media_type=_ASSETS[name])

    @app.post("/session", include_in_schema=False, status_code=204)
    async def session(request: Request, response: Response) -> None:
        """The guard has checked the key."""
        if settings.api_key:
            is_secure = request.url.scheme == "https"
            token = session_token(settings.api_key)
            response.set_cookie(COOKIE, token, httponly=True, samesite="strict", secure=is_secure)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        return HTMLResponse(load_template("serve/page/docs.html").render(api=app.openapi()))

    return app


async def _answer_error(request: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError | ValidationError):
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:200]
        if first["type"] == "json_invalid":
            where = "the body must be JSON or a multipart form"
        error = Refusal(400, f"{where}: {first['msg']}" if where else first["msg"])
    elif isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail, error.headers)
    elif isinstance(error, InputError | ClientDisconnect) or _is_bad_file(error):
        error = Refusal(400, str(error))
    elif not isinstance(error, Refusal):  # the store, the model, a decoder or the disk
        logging.getLogger("uvicorn.error").error("%s", error)
        error = Refusal(
            503, "the server cannot do this now; its log has the cause", {"Retry-After": "5"}
        )
    response: Response = error.response()
    return response


def _is_bad_file(error: Exception) -> bool:
    """Any other failure to read a file is the server's, such as a full disk or a dead decoder."""
    return isinstance(error, MediaError) and error.lasting


async def _answer_fault(request: Request, error: Exception) -> Response:
    """Starlette raises it again afterwards, and uvicorn logs it."""
    return Refusal(500, "the server has failed; its log has the cause").response()
