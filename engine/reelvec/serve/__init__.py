"""The HTTP server: embeddings, search, classification and a search page.

A request passes through the modules in this order:

1. `server` accepts its connection, and holds the application.
2. `middleware` measures it, and checks its host, key and size.
3. A route in `embedding_routes` or `store_routes` reads its fields, with the help of `protocol`.
4. `service` runs its work on the engine, through the queues of `batching`.

This module holds only the settings and limits. The command line reads them whenever it starts, so
it imports no web library.
"""

import ipaddress
import os
from dataclasses import dataclass, field

from reelvec.errors import InputError

MAX_TEXTS = 2048  # in one request, as at OpenAI
MAX_TEXT_CHARACTERS = 10_000
MAX_FILES = 16  # images and videos in one request
MAX_K = 1000  # results, counting those that an offset skips
_KEY_VARIABLE = "REELVEC_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Where the server listens, who may call it, and how much work may wait.

    Attributes:
        host: The address to listen on. Any but loopback needs `api_key`.
        port: The port to listen on, or 0 for a free one.
        api_key: The secret that clients must send as a bearer token, if any.
        allowed_hosts: Further names that a request's Host may have, such as a proxy's. Any but
            loopback needs `api_key`.
        max_body_mb: The largest request body, in MiB.
        text_queue: How many texts may wait before further requests get 429. As many search
            queries may wait besides.
        file_queue: How many uploaded files may wait before further requests get 429.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    max_body_mb: int = 128
    text_queue: int = 256
    file_queue: int = 32

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise InputError("an API key must be printable ASCII")
        is_public = not all(map(is_loopback, (self.host, *self.allowed_hosts)))
        if is_public and not self.api_key:
            raise InputError(
                f"beyond loopback, anyone could read the files: set {_KEY_VARIABLE} to a secret"
            )

    @staticmethod
    def key_from(variable: str | None) -> str | None:
        """Return the key in an environment variable. Only the default variable may be empty."""
        key = os.environ.get(variable or _KEY_VARIABLE, "").strip()
        if variable and not key:
            raise InputError("the environment variable that --api-key-env names holds no key")
        return key or None


def is_loopback(host: str) -> bool:
    """Say whether a host name or address is reachable only from this machine."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
