"""A bare HTTP client. A full one would take a tenth of the server's cores on a small machine."""

import asyncio
import base64
import json
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import numpy as np


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: Any

    @property
    def vector(self) -> Any:
        return np.frombuffer(base64.b64decode(self.body["data"][0]["embedding"]), "<f4")


class Connection:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)

    async def __aenter__(self) -> Self:
        address = self._address
        self._reader, self._writer = await asyncio.open_connection(address.hostname, address.port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()

    async def embed(self, text: str) -> Answer:
        return await self.post("/v1/embeddings", {"input": text, "encoding_format": "base64"})

    async def post(self, path: str, fields: object) -> Answer:
        body = json.dumps(fields)
        head = (
            f"POST {path} HTTP/1.1\r\nhost: {self._address.netloc}\r\ncontent-length: {len(body)}"
        )
        self._writer.write(f"{head}\r\ncontent-type: application/json\r\n\r\n{body}".encode())
        first, *rest = (await self._reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {
            name.lower(): value for name, _, value in (line.partition(": ") for line in rest)
        }
        data = await self._reader.readexactly(int(headers["content-length"]))
        return Answer(int(first.split()[1]), headers, json.loads(data))
