"""A chat server on loopback that answers as it is told to, in OpenAI's and Anthropic's shapes."""

import base64
import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


@dataclass
class Request:
    path: str
    headers: dict[str, str]
    body: dict[str, Any]
    start: float
    end: float = 0.0
    response: "Response | None" = None

    @property
    def parts(self) -> list[Any]:
        return list(self.body["messages"][0]["content"])

    @property
    def text(self) -> str:
        return "\n".join(part["text"] for part in self.parts if part["type"] == "text")

    @property
    def images(self) -> list[bytes]:
        found = (p.get("source") or p.get("image_url") for p in self.parts if p["type"] != "text")
        return [
            base64.b64decode(image.get("data") or image["url"].split(",")[1]) for image in found
        ]


@dataclass
class Response:
    """With a `raw` body, or a status that is not 200, `text` is not wrapped as a completion."""

    text: str = '{"attributes": []}'
    status: int = 200
    cut_off: bool = False
    seconds: float = 0.0
    raw: bool = False
    headers: dict[str, str] = field(default_factory=dict)


class MockServer(ThreadingHTTPServer):
    request_queue_size = 1024
    daemon_threads = True

    def __init__(self, answer: Callable[[Request], Response]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.models = ["mock"]
        self.requests: list[Request] = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: MockServer

    def handle(self) -> None:
        with suppress(ConnectionError, json.JSONDecodeError):  # a client gave up, or was killed
            super().handle()

    def do_GET(self) -> None:
        listing = {"data": [{"id": name} for name in self.server.models]}
        self._send(Response(), json.dumps(listing))

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, body, time.perf_counter())
        self.server.requests.append(request)
        request.response = response = self.server.answer(request)
        time.sleep(response.seconds)
        is_wrapped = response.status == 200 and not response.raw
        request.end = time.perf_counter()
        self._send(response, _wrap(request, response) if is_wrapped else response.text)

    def _send(self, response: Response, text: str) -> None:
        self.send_response(response.status)
        data = text.encode()
        fixed = {"content-type": "application/json", "content-length": str(len(data))}
        for name, value in (fixed | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: Any) -> None:
        pass


def _wrap(request: Request, response: Response) -> str:
    answer: dict[str, Any]
    if request.path.endswith("/messages"):
        answer = {"type": "message", "content": [{"type": "text", "text": response.text}]}
        answer["stop_reason"] = "max_tokens" if response.cut_off else "end_turn"
        answer["usage"] = {"input_tokens": 100, "output_tokens": 20}
    else:
        reason = "length" if response.cut_off else "stop"
        answer = {"choices": [{"message": {"content": response.text}, "finish_reason": reason}]}
        answer["usage"] = {"prompt_tokens": 100, "completion_tokens": 20}
    return json.dumps(answer)
