"""What the two HTTP APIs share: which key goes where, and what a status means.

The vendors' clients do the retrying: on connection errors, 408, 409, 429 and 5xx, with a growing
pause or the server's Retry-After.
"""

import asyncio
import json
import os
import re
from collections.abc import Awaitable
from typing import Any, TypeVar

import httpx2

from reelvec.errors import InputError, first_line
from reelvec.extract.chat import ChatStopped, Refused, Unanswered
from reelvec.extract.settings import Model, Settings

OPENAI_HOST, ANTHROPIC_HOST = "api.openai.com", "api.anthropic.com"
T = TypeVar("T")
_VENDOR_KEYS = {OPENAI_HOST: "OPENAI_API_KEY", ANTHROPIC_HOST: "ANTHROPIC_API_KEY"}
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length"}
_PLAIN_HEADERS |= {"connection", "user-agent", "anthropic-version"}
_NO_CREDIT = re.compile(
    "insufficient_quota|billing_not_active|credit balance|spend_limit|API usage limits"
)
# A 400 that every request would get, such as for more --max-tokens than the model has.
_BAD_OPTION = re.compile(
    "unsupported_(parameter|value)|cannot be greater than max_|maximum allowed number of output"
    "|unknown_parameter|Unrecognized request argument|(max|completion)_tokens is too large"
)
_HUB_ID = re.compile(r"[\w-]+/[\w.-]+")
_LONGEST_PAUSE_SECONDS = 120


class Server:
    """A named server. Requests go to it alone: no redirect is followed."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.url = parse_url(model.url or "")
        self.is_vendor = self.url.host in _VENDOR_KEYS and self.url.scheme == "https"
        self.place = f"{self.url.scheme}://{self.url.netloc.decode()}"
        self._address = self.place + re.sub(r"(/v1(/chat/completions)?)?/*$", "", self.url.path)
        self._key = self._find_key(model.api_key_env)
        self._key_header = ("authorization", f"Bearer {self._key}")
        self._settings = settings

    def identity(self, name: str) -> str:
        """A hub id is the same model wherever it is served. "default" or "/model" may be any."""
        return name if self.is_vendor or _HUB_ID.fullmatch(name) else f"{name} at {self._address}"

    def client_options(
        self, key_header: str | None = None, kind: type[httpx2.AsyncClient] = httpx2.AsyncClient
    ) -> dict[str, Any]:
        if key_header:
            self._key_header = (key_header, self._key)
        slots = self._settings.concurrency
        client = kind(
            follow_redirects=False,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=slots),
            trust_env=self.url.scheme == "https",  # or a proxy could read the images
            event_hooks={"request": [self._strip_headers], "response": [_judge_response]},
        )
        waiting = self._settings.timeout_seconds
        return {
            "api_key": self._key or "none",  # or the client would take its vendor's key
            "http_client": client,
            "max_retries": self._settings.retries,
            "timeout": httpx2.Timeout(waiting, connect=min(waiting, 10)),
        }

    async def call(self, request: Awaitable[T], errors: type[Exception]) -> T:
        """`errors` is the base of the client's own."""
        tries, waiting = self._settings.retries + 1, self._settings.timeout_seconds
        try:
            # The client's timeout is for each read, and a server may trickle.
            async with asyncio.timeout(tries * waiting + (tries - 1) * _LONGEST_PAUSE_SECONDS):
                return await request
        except TimeoutError:
            raise Unanswered(f"{self.place} did not finish its reply in time") from None
        except errors as error:
            raise self._explain(error) from None

    def redact(self, text: str) -> str:
        """Servers repeat a key that they refuse. A key such as "EMPTY" is no secret."""
        return text.replace(self._key, "[key]") if len(self._key) > 5 else text

    def _explain(self, error: Exception) -> Unanswered:
        if (response := getattr(error, "response", None)) is None:
            cause = self.redact(first_line(error.__cause__ or error))
            return Unanswered(f"{self.place} did not answer: {cause}")
        status, body = response.status_code, " ".join(self.redact(response.text).split())
        if status == 401:  # the body may quote a part of the key
            advice = "it refuses the key" if self._key else "name a key with --api-key-env"
            return ChatStopped(f"{self.place} answered 401: {advice}")
        message = f"{self.place} answered {status}: {body[:300]}"
        if status in (402, 403, 404, 405) or status < 400 or _NO_CREDIT.search(body):
            return ChatStopped(message + (" (redirects are not followed)" if status < 400 else ""))
        if status == 400 and _BAD_OPTION.search(body):
            return ChatStopped(f"{message} (see --max-tokens, --thinking and --no-constrain)")
        return (Unanswered if status in (408, 409, 429) or status >= 500 else Refused)(message)

    def _find_key(self, variable: str | None) -> str:
        own = _VENDOR_KEYS[self.url.host] if self.is_vendor else None
        variable = variable or own
        if variable is None:
            return ""
        if variable != own and variable in _VENDOR_KEYS.values():
            raise InputError(f"{variable} goes only to its vendor, and not to {self.place}")
        if not (key := os.environ.get(variable, "").strip()):
            # What was given may be the key itself.
            shown = variable if re.fullmatch("[A-Z][A-Z_]*[0-9]?", variable) else "that is named"
            raise InputError(f"the environment variable {shown} holds no key for {self.place}")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"the key in {variable} has characters that no key has")
        return key

    async def _strip_headers(self, request: httpx2.Request) -> None:
        """The clients add an organisation, tokens and other headers from the environment."""
        if not self.is_vendor:
            for name in [name for name in request.headers if name not in _PLAIN_HEADERS]:
                del request.headers[name]
            request.headers.update([self._key_header] if self._key else [])


async def _judge_response(response: httpx2.Response) -> None:
    """Correct the clients, which would retry when credit is spent, and not after a garbled 200."""
    await response.aread()
    if response.status_code == 429 and _NO_CREDIT.search(response.text):
        response.headers["x-should-retry"] = "false"
    elif response.is_success:
        try:
            body = json.loads(response.content)
        except (ValueError, RecursionError):
            body = None
        is_whole = isinstance(body, dict) and not body.get("error")
        response.status_code = response.status_code if is_whole else 502


def parse_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text)
    except (httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL()
    if url.userinfo or url.query:
        raise InputError("a server's URL may hold no password and no query: use --api-key-env")
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("a server's URL must be such as http://127.0.0.1:8000/v1")
    return url
