"""Every error has OpenAI's shape, so that its clients can show the message."""

from collections.abc import Mapping

from starlette.responses import JSONResponse


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers

    def response(self) -> JSONResponse:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self).encode(errors="backslashreplace").decode()
        error = {"message": message, "type": "rate_limit_error" if self.status == 429 else kind}
        body = {"error": error | {"param": None, "code": None}}
        return JSONResponse(body, self.status, self.headers)


def too_busy(what: str, seconds: float) -> Refusal:
    wait = str(min(60, max(1, round(seconds))))
    return Refusal(
        429, f"too many {what} are waiting; try again in {wait} s", {"Retry-After": wait}
    )
