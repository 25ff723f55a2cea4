"""The HTTP server: embeddings, search, classification and a search page.

A request passes through the modules in this order:

1. `server` accepts its connection, and holds the application.
2. `middleware` measures it, and checks its host, key and size.
3. A route in one of the `*_routes` modules reads its fields, with the help of `protocol`.
4. `service` runs its work on the engine, through the queues of `batching`. A change to the store
   is applied by `writes`.

This module holds only the settings and limits. The command line reads them whenever it starts, so
it imports no web library.
"""

import ipaddress
import os
import re
from dataclasses import dataclass, field

from reelvec.errors import InputError

MAX_TEXTS = 2048  # in one request, as at OpenAI
MAX_TEXT_CHARACTERS = 10_000
MAX_FILES = 16  # images and videos in one request
MAX_K = 1000  # results, counting those that an offset skips
KEY_VARIABLE = "REELVEC_API_KEY"
READ_KEY_VARIABLE = "REELVEC_READ_KEY"
_ORIGIN = re.compile(r"https?://(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(:\d{1,5})?")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Where the server listens, who may call it, and how much work may wait.

    Attributes:
        host: The address to listen on. Any but loopback needs `api_key`.
        port: The port to listen on, or 0 for a free one.
        api_key: The secret that clients must send as a bearer token, if any.
        read_key: A second secret, which allows all but writing. It needs `api_key`.
        writable: Whether clients may add, change and remove uploads.
        allowed_origins: The sites whose pages may read, such as "https://app.example".
        allowed_hosts: Further names that a request's Host may have, such as a proxy's. Any but
            loopback needs `api_key`.
        max_body_mb: The largest request body, in MiB.
        text_queue: How many texts may wait before further requests get 429. As many search
            queries may wait besides.
        file_queue: How many uploaded files may wait before further requests get 429. As many
            writes may wait besides.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    read_key: str | None = field(default=None, repr=False)
    writable: bool = False
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    max_body_mb: int = 128
    text_queue: int = 256
    file_queue: int = 32

    def __post_init__(self) -> None:
        if not all(key.isascii() and key.isprintable() for key in self.keys):
            raise InputError("an API key must be printable ASCII")
        if self.read_key and (not self.api_key or self.api_key == self.read_key):
            raise InputError(f"a read-only key needs a different key in {KEY_VARIABLE} beside it")
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise InputError(
                    f"{origin[:80]!r} is not an origin: give one as a browser sends it, in lower "
                    "case and with no path, such as https://app.example or http://localhost:3000"
                )
        is_public = not all(map(is_loopback, (self.host, *self.allowed_hosts)))
        if is_public and not self.api_key:
            raise InputError(
                f"beyond loopback, anyone could read the files: set {KEY_VARIABLE} to a secret"
            )

    @property
    def keys(self) -> list[str]:
        """The keys that allow reading. The first is the one that allows least."""
        return [key for key in (self.read_key, self.api_key) if key]

    @staticmethod
    def key_from(variable: str | None, default: str = KEY_VARIABLE) -> str | None:
        """Return the key in an environment variable. Only the default variable may be empty."""
        key = os.environ.get(variable or default, "").strip()
        if variable and not key:
            raise InputError("the variable that --api-key-env or --read-key-env names holds no key")
        return key or None


def is_loopback(host: str) -> bool:
    """Say whether a host name or address is reachable only from this machine."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
