"""What a request must pass before any route sees it."""

import asyncio
import hmac
import re
from urllib.parse import unquote

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reelvec.serve import ServerSettings, is_loopback
from reelvec.serve.errors import Refusal, too_busy

COOKIE = "reelvec_session"
_OPEN = re.compile(r"/(healthz|page/[\w.]+)?")  # they hold nothing of the store
_HOST = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?")
_BODIES_AT_ONCE = 4  # of the largest size
_STALL_SECONDS = 30
_SMALL_BODY = 64 << 10
_SAFETY = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' blob:; media-src 'self' blob:; connect-src 'self'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def session_token(key: str) -> str:
    """A page's images and videos cannot send a header, so they have a cookie. It is not the key."""
    return hmac.new(key.encode(), b"session", "sha256").hexdigest()


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._settings = app, settings
        self._max_body = settings.max_body_mb << 20
        self._held_bytes = 0  # of the requests in progress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        held = 0
        has_body = scope["method"] not in ("GET", "HEAD")
        watcher = None
        work = asyncio.timeout(None)

        def check_size(size: int) -> None:
            if size > self._max_body:
                raise Refusal(
                    413, f"the body is past the limit of {self._settings.max_body_mb} MiB"
                )

        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass  # the body of a GET, which no route reads
            work.reschedule(0)

        async def receive_within_limits() -> Message:
            nonlocal held, has_body, watcher
            try:
                async with asyncio.timeout(_STALL_SECONDS if has_body else None):
                    message = await receive()
            except TimeoutError:
                raise Refusal(408, "the body stopped coming") from None
            has_body, size = message.get("more_body", False), len(message.get("body", b""))
            held, self._held_bytes = held + size, self._held_bytes + size
            check_size(held)
            if held > _SMALL_BODY and self._held_bytes > _BODIES_AT_ONCE * self._max_body:
                raise too_busy("uploads", 2)
            if not has_body:
                watcher = watcher or asyncio.create_task(watch_client())
            return message

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                if watcher:
                    watcher.cancel()
                headers = MutableHeaders(scope=message)
                headers.raw.extend(
                    (n.encode(), v.encode()) for n, v in _SAFETY.items() if n not in headers
                )
            await send(message)

        try:
            headers = Headers(scope=scope)
            self._admit(scope, headers)
            _check_query(scope["query_string"])
            check_size(int(headers.get("content-length", 0)))
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send_safely)
        try:
            async with work:
                if not has_body:
                    watcher = asyncio.create_task(watch_client())
                await self._app(scope, receive_within_limits, send_safely)
        except TimeoutError:
            if not work.expired():
                raise
            await Refusal(499, "the client has left").response()(scope, receive, send)
        finally:
            if watcher:
                watcher.cancel()
            self._held_bytes -= held

    def _admit(self, scope: Scope, headers: Headers) -> None:
        settings, host, path = self._settings, headers.get("host", ""), scope["path"]
        allowed, name = [own.lower() for own in settings.allowed_hosts], _name_of(host)
        # A web page can point its own name at 127.0.0.1. It cannot know the key.
        is_any = not is_loopback(settings.host) and (not allowed or path == "/healthz")
        if not (is_any or is_loopback(name) or name in allowed):
            raise Refusal(400, "this Host is not allowed: name it with --allow-host")
        is_open = _OPEN.fullmatch(path) and scope["method"] in ("GET", "HEAD")
        origin = headers.get("origin", f"//{host}").partition("//")[2].lower()
        is_own = origin == host.lower() or _name_of(origin) in allowed
        is_foreign = not is_own or headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_foreign and not is_open and path != "/docs":
            raise Refusal(403, "other sites' pages may not call this server")
        if settings.api_key and not is_open:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            cookie = HTTPConnection(scope).cookies.get(COOKIE, "")
            has_key = scheme.lower() == "bearer" and _same(given.strip(), settings.api_key)
            if not (has_key or _same(cookie, session_token(settings.api_key))):
                challenge = {"WWW-Authenticate": "Bearer"}
                raise Refusal(401, "send the API key as `Authorization: Bearer KEY`", challenge)


def _check_query(query: bytes) -> None:
    """Starlette would garble any other bytes in silence, and the search would be for that."""
    try:
        unquote(query.decode("ascii"), errors="strict")
    except UnicodeError:
        raise Refusal(400, "the URL must be percent-encoded UTF-8") from None


def _name_of(host: str) -> str:
    return found[1].lower() if (found := _HOST.fullmatch(host)) else ""


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
