"""The two layers around every route: `MetricsMiddleware` outside, and `RequestGuard` inside it."""

import asyncio
import hmac
import re
import time
from dataclasses import dataclass
from urllib.parse import unquote

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reelvec.serve import ServerSettings, is_loopback
from reelvec.serve.protocol import ApiError, too_busy

SESSION_COOKIE = "reelvec_session"
_LATENCY_BUCKETS_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 64, 256)
_PROBE_PATHS = ("/healthz", "/livez")
_PUBLIC_PATH = re.compile(r"/(healthz|livez|page/[\w.]+)?")  # these hold nothing of the store
_HOST_AND_PORT = re.compile(r"(?P<name>\[[0-9a-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?")
_READING_METHODS = ("GET", "HEAD")
_WRITING_METHODS = ("PUT", "PATCH", "DELETE")
_LARGEST_BODIES_AT_ONCE = 4
_SMALL_BODY_BYTES = 64 << 10  # such a body is taken however much the others hold
_BODY_STALL_SECONDS = 30
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' blob:; media-src 'self' blob:; connect-src 'self'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class ServerMetrics:
    """The server's Prometheus metrics. Their label "lane" holds a queue's name."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "reelvec_requests", "Requests", ["route", "status"], registry=self.registry
        )
        self.request_seconds = Histogram(
            "reelvec_request_seconds",
            "Time to the last byte",
            ["route"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=self.registry,
        )
        self.queue_depth = Gauge(
            "reelvec_queue_depth", "Items that wait", ["lane"], registry=self.registry
        )
        self._batch_size = Histogram(
            "reelvec_batch_size",
            "Items in a batch",
            ["lane"],
            buckets=_BATCH_SIZE_BUCKETS,
            registry=self.registry,
        )

    def count_batch(self, queue_name: str, size: int) -> None:
        self._batch_size.labels(queue_name).observe(size)


class MetricsMiddleware:
    """Counts and times every request, by its route's pattern, so that no client can add labels."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        status = 500  # unless an answer is sent

        async def note_status_and_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status_and_send)
        finally:
            if scope["type"] == "http":
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, status).inc()
                self._metrics.request_seconds.labels(route).observe(time.perf_counter() - start)


def session_token(api_key: str) -> str:
    """Return the value of the session cookie, which stands for the key but does not reveal it.

    The search page needs a cookie, because its images and videos cannot send a header.
    """
    return hmac.new(api_key.encode(), b"session", "sha256").hexdigest()


class RequestGuard:
    """Refuses a request with the wrong host, origin, key or size, before any route sees it.

    It also adds security headers to the answer, and cancels the work of a client that has left.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings
        self._allowed_hosts = {host.lower() for host in settings.allowed_hosts}
        self._listens_beyond_loopback = not is_loopback(settings.host)
        self._body_limits = _BodyLimits(settings.max_body_mb)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = _GuardedRequest(scope, receive, send, self._body_limits)
        try:
            self._check_head(scope)
        except ApiError as error:
            await error.response()(scope, receive, request.send)
        else:
            await request.run(self._app)

    def _check_head(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        path = scope["path"]
        self._check_host(headers, path)
        is_public = _PUBLIC_PATH.fullmatch(path) and scope["method"] in _READING_METHODS
        if not is_public:
            if path != "/docs":  # another site may link to it
                self._check_origin(headers)
            self._check_key(scope, headers)
        if scope["method"] in _WRITING_METHODS:
            self._check_may_write(headers, path)
        _check_url_encoding(scope["raw_path"], scope["query_string"])
        self._body_limits.check_size(int(headers.get("content-length", 0)))

    def _check_host(self, headers: Headers, path: str) -> None:
        """Refuse an unknown Host, since a web page can point its own name at 127.0.0.1."""
        # Beyond loopback there is always a key, which such a page cannot know.
        if self._listens_beyond_loopback and (not self._allowed_hosts or path in _PROBE_PATHS):
            return
        name = _host_name(headers.get("host", ""))
        if not is_loopback(name) and name not in self._allowed_hosts:
            raise ApiError(400, "this Host is not allowed: name it with --allow-host")

    def _check_origin(self, headers: Headers) -> None:
        """Refuse a request that a browser makes for another site's page, unless it is allowed."""
        if headers.get("origin") in self._settings.allowed_origins:
            return
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if "origin" in headers:
            _, _, origin = headers["origin"].lower().partition("//")
            is_this_host = origin == headers.get("host", "").lower()
            if not is_this_host and _host_name(origin) not in self._allowed_hosts:
                is_foreign = True
        if is_foreign:
            raise ApiError(403, "other sites' pages may not call this server: see --allow-origin")

    def _check_key(self, scope: Scope, headers: Headers) -> None:
        """If the server has a key, require it as a bearer token or as the session cookie."""
        keys = self._settings.keys
        if not keys or any(_bears_key(headers, key) for key in keys):
            return
        cookie = HTTPConnection(scope).cookies.get(SESSION_COOKIE, "")
        if _matches_secret(cookie, session_token(keys[0])):
            return
        challenge = {"WWW-Authenticate": "Bearer"}
        code = "session_lapsed" if cookie else None
        raise ApiError(401, "send the API key as `Authorization: Bearer KEY`", challenge, code)

    def _check_may_write(self, headers: Headers, path: str) -> None:
        """Refuse a write by any web page, or by a caller who has only the read key or a cookie."""
        if not self._settings.writable:
            if path.startswith("/items/"):
                message = "this server is read-only: start it with --writable"
                raise ApiError(405, message, {"Allow": "GET"})
            return  # no route takes the method
        if "origin" in headers:  # a browser sends it with every write
            raise ApiError(403, "web pages may not write: send this from your own server")
        api_key = self._settings.api_key
        if api_key and not _bears_key(headers, api_key):
            raise ApiError(403, "this key or cookie may only read", code="read_only")


@dataclass
class _BodyLimits:
    """The limits on one request's body, and on the bodies of all requests in progress."""

    max_body_mb: int
    total_bytes: int = 0

    def check_size(self, body_bytes: int) -> None:
        if body_bytes > self.max_body_mb << 20:
            raise ApiError(413, f"the body is past the limit of {self.max_body_mb} MiB")

    def check_total(self, body_bytes: int) -> None:
        max_total_bytes = _LARGEST_BODIES_AT_ONCE * (self.max_body_mb << 20)
        if body_bytes > _SMALL_BODY_BYTES and self.total_bytes > max_total_bytes:
            raise too_busy("uploads", wait_seconds=2)


class _GuardedRequest:
    """One request in progress. It stands between the application and the client's messages.

    From the end of the request's body to the start of its answer, a task listens for the client to
    leave, and then cancels the application's work.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: _BodyLimits) -> None:
        self._scope = scope
        self._receive_from_client = receive
        self._send_to_client = send
        self._limits = limits
        self._body_bytes = 0
        self._expects_more_body = scope["method"] not in _READING_METHODS
        self._deadline = asyncio.timeout(None)  # none, until the client leaves
        self._disconnect_watcher: asyncio.Task[None] | None = None

    async def run(self, app: ASGIApp) -> None:
        try:
            async with self._deadline:
                if not self._expects_more_body:
                    self._start_watching()
                await app(self._scope, self.receive, self.send)
        except TimeoutError:
            if not self._deadline.expired():
                raise
            response = ApiError(499, "the client has left").response()  # for the metrics to count
            await response(self._scope, self._receive_from_client, self._send_to_client)
        finally:
            self._stop_watching()
            self._limits.total_bytes -= self._body_bytes

    async def receive(self) -> Message:
        """Return the client's next message. Raise `ApiError` if the body stalls or is too large."""
        try:
            async with asyncio.timeout(_BODY_STALL_SECONDS if self._expects_more_body else None):
                message = await self._receive_from_client()
        except TimeoutError:
            raise ApiError(408, "the body stopped coming") from None
        self._expects_more_body = message.get("more_body", False)
        size = len(message.get("body", b""))
        self._body_bytes += size
        self._limits.total_bytes += size
        self._limits.check_size(self._body_bytes)
        self._limits.check_total(self._body_bytes)
        if not self._expects_more_body:
            self._start_watching()
        return message

    async def send(self, message: Message) -> None:
        """Send a message to the client, with the security headers if it starts the answer."""
        if message["type"] == "http.response.start":
            self._stop_watching()
            headers = MutableHeaders(scope=message)
            for name, value in _SECURITY_HEADERS.items():
                headers.setdefault(name, value)
        await self._send_to_client(message)

    def _start_watching(self) -> None:
        if self._disconnect_watcher is None:
            self._disconnect_watcher = asyncio.create_task(self._cancel_work_on_disconnect())

    def _stop_watching(self) -> None:
        if self._disconnect_watcher:
            self._disconnect_watcher.cancel()

    async def _cancel_work_on_disconnect(self) -> None:
        while (await self._receive_from_client())["type"] != "http.disconnect":
            pass  # the body of a GET, which no route reads
        self._deadline.reschedule(0)


def _check_url_encoding(path: bytes, query: bytes) -> None:
    """Refuse a URL that is not UTF-8. It would be garbled into another query, or another id."""
    try:
        unquote((path + b"?" + query).decode("ascii"), errors="strict")
    except UnicodeError:
        raise ApiError(400, "the URL must be percent-encoded UTF-8") from None


def _host_name(host: str) -> str:
    """Return the NAME of "NAME:PORT" in lower case, or "" if the text is malformed."""
    match = _HOST_AND_PORT.fullmatch(host)
    return match["name"].lower() if match else ""


def _bears_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and _matches_secret(token.strip(), key)


def _matches_secret(given: str, secret: str) -> bool:
    """Compare in constant time."""
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
