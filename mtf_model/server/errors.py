"""Errors as OpenAI's API gives them: a status, a message, a `code`, and the `param` at fault."""

from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mtf_model.errors import UsageError

# nginx's status for a client that has left. Only the metrics see it.
_CLIENT_LEFT = 499
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {
    400: "invalid_value",
    401: "invalid_api_key",
    404: "unknown_url",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    500: "internal_error",
    503: "service_unavailable",
}


class FieldError(UsageError):
    """A request that is refused for one of its fields, `param`, as the client named it."""

    def __init__(
        self, param: str | None, message: str, code: str = "invalid_value", status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


def status_and_body(error: Exception) -> tuple[int, dict[str, Any]]:
    """Returns an error as OpenAI gives one. The cause of a fault stays in the server's log."""
    status, message, param, code = 500, "The server failed. Its log has the cause.", None, None
    if isinstance(error, FieldError):
        status, message, param, code = error.status, str(error), error.param, error.code
    elif isinstance(error, UsageError):
        status, message = 400, str(error)
    elif isinstance(error, ClientDisconnect):
        status, message = _CLIENT_LEFT, "The client has left."
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    fields = {
        "message": message.encode(errors="replace").decode(),
        "type": "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error"),
        "param": param,
        "code": code or _CODES.get(status),
    }
    return status, {"error": fields}


def error_response(error: Exception) -> JSONResponse:
    status, body = status_and_body(error)
    return JSONResponse(body, status, getattr(error, "headers", None))
