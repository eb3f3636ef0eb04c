"""Each dialect's shape for an error."""

import json

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from sayso import errors
from sayso.server.observe import exchange

_OPENAI_CODES = {
    "rate_limit_error": "rate_limit_exceeded",
    "max_tokens_exceeded": "context_length_exceeded",
    "authentication_error": "invalid_api_key",
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}, 529: {"retry-after": "1"}}


class ErrorDetail(BaseModel):
    error_type: str
    message: str


class ErrorBody(BaseModel):
    detail: ErrorDetail


class SchemaProblem(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class SchemaErrorBody(BaseModel):
    detail: list[SchemaProblem]


class DecideErrorBody(BaseModel):
    detail: str


class OpenAIError(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIErrorBody(BaseModel):
    error: OpenAIError


async def respond(request: Request, error: Exception) -> Response:
    status, error_type, message = classify(error)
    this, path = exchange(request.scope), getattr(request.scope.get("route"), "path", None)
    this.error = error_type
    problems = error.problems if isinstance(error, errors.InvalidRequestError) else []
    body: dict[str, object]
    if path in ("/v1/decide", "/v1/decide/info", "/v1/warm"):
        status = 400 if problems else status
        body = {"detail": message}
    elif path == "/v1/decisions" and not this.is_system_one:
        status = 400 if problems else status
        kind = "invalid_request_error" if status < 500 else "server_error"
        param = ".".join(map(str, problems[0]["loc"])) if problems else ""
        code = _OPENAI_CODES.get(error_type, error_type)
        body = {"error": {"message": message, "type": kind, "param": param or None, "code": code}}
    elif problems:
        body = {"detail": [{**problem, "loc": ["body", *problem["loc"]]} for problem in problems]}
    else:
        body = {"detail": {"error_type": error_type, "message": message}}
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    if isinstance(error, errors.RateLimitError):
        headers = {"retry-after": str(error.retry_after)}
    # The JSON is ASCII, because a quoted name may not be valid Unicode.
    return Response(json.dumps(body), status, headers, "application/json")


def classify(error: Exception) -> tuple[int, str, str]:
    """Returns the error's HTTP status, its type and its message."""
    if isinstance(error, errors.InvalidRequestError):
        return 422, "invalid_request", str(error)
    if isinstance(error, HTTPException):
        return error.status_code, "api_usage_error", f"{error.detail}. The routes are listed at /docs."
    if isinstance(error, ClientDisconnect):
        return 400, "api_usage_error", "The connection closed before the body ended."
    for kind, (status, error_type) in errors.STATUSES.items():
        if isinstance(error, kind):
            return status, error_type, str(error)
    return 500, "internal_error", "The server failed; its log has the cause."
