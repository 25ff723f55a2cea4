"""The HTTP server: embeddings, search, classification and a search page."""

import ipaddress
import os
from dataclasses import dataclass, field

from reelvec.errors import InputError

# MERGED: Where the server listens, who may call it, and its limits.

KEY_VARIABLE = "REELVEC_API_KEY"
MAX_TEXTS = 2048  # in a request, as at OpenAI
MAX_TEXT_CHARACTERS = 10_000
MAX_FILES = 16
MAX_K = 1000  # with the offset


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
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
                f"beyond loopback, anyone could read the files: set {KEY_VARIABLE} to a secret"
            )

    @staticmethod
    def key_from(variable: str | None) -> str | None:
        key = os.environ.get(variable or KEY_VARIABLE, "").strip()
        if variable and not key:
            raise InputError("the environment variable that --api-key-env names holds no key")
        return key or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
